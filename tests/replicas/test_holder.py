"""The arithmetic of holding a Lease, against a stand-in for the server and on virtual time."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.manager.replicas import holder as holder_module
from tests.support import virtual_time


class SlowLeases:
    """Each write takes 3 s, and the first renewal meets a conflict."""

    settings, namespace = ck.Lease("op"), "default"

    def __init__(self):
        self.now, self.writes = asyncio.get_running_loop().time, []

    def get(self, name):
        return None

    def is_mine(self, record):
        return True

    async def wait(self, until):
        await asyncio.sleep(until - self.now())

    async def read(self, name):
        return "a record"

    async def claim(self, name, over, labels):
        self.writes.append(self.now())
        await asyncio.sleep(3)
        if len(self.writes) == 2:
            raise ck.Conflict("it has changed", status=409)
        return "a record"


@virtual_time
async def test_a_renewal_counts_from_the_write_that_succeeded(monkeypatch):
    leases, losses = SlowLeases(), []
    monkeypatch.setattr(holder_module, "clock", leases.now)
    monkeypatch.setattr(holder_module, "back_up", lambda *_: asyncio.sleep(0))
    holder = holder_module.LeaseHolder(leases, "op", {}, losses.append, None)
    await holder.win()
    await asyncio.sleep(7)
    renewed_at = holder.renewed_at
    await holder.stop()
    assert renewed_at == pytest.approx(leases.writes[2])
    assert not losses
