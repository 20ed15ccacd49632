"""Reads from a connection without allocating for more than has arrived.

For a plain protocol, asyncio allocates 256 kB at each read and then shrinks it. glibc holds on to
the small remainders, which cut the heap into pieces, so a busy process would keep growing.
"""

import asyncio
import threading


class _Space(threading.local):
    """A read is copied out before the next begins, so one buffer serves all of a thread's."""

    def __init__(self) -> None:
        # At a hang-up, asyncio's TLS reads only once more, and may hold 256 kB and one record.
        self.buffer = memoryview(bytearray(2**18 + 2**15))


_space = _Space()


class Reader(asyncio.BufferedProtocol):
    def data_received(self, data: bytes) -> None:
        raise NotImplementedError

    def get_buffer(self, sizehint: int) -> memoryview:
        return _space.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_space.buffer[:nbytes].tobytes())
