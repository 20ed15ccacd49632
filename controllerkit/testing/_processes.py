"""Programs, their folder and their ports, none of which outlives the process that made them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from controllerkit.errors import ConfigError


class ProcessGroup:
    """Named programs that share a private folder. A watchdog cleans up if `close` never runs."""

    def __init__(self, parent_folder: Path | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="controllerkit-", dir=parent_folder))
        self._programs: dict[str, subprocess.Popen[bytes]] = {}
        script = Path(__file__).with_name("_group_leader.py")
        # In a group of their own, the programs do not get the terminal's Ctrl-C before we do.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def spawn(
        self,
        name: str,
        argv: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        show_stderr: bool = False,
    ) -> subprocess.Popen[bytes]:
        """Start a program, with its output in `NAME.log`."""
        with (self.folder / f"{name}.log").open("ab") as log:
            try:
                self._programs[name] = subprocess.Popen(
                    argv,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=None if show_stderr else log,
                    process_group=self._watchdog.pid,
                )
            except OSError as error:
                raise ConfigError(f"cannot run {argv[0]}: {error.strerror}") from None
        return self._programs[name]

    def __contains__(self, name: str) -> bool:
        return name in self._programs

    def exited(self) -> dict[str, int]:
        """The exit codes of the programs that ended without being killed."""
        codes = {name: program.poll() for name, program in list(self._programs.items())}
        return {name: code for name, code in codes.items() if code is not None}

    def last_lines(self, name: str, count: int = 8) -> str:
        """The end of a program's output."""
        with (self.folder / f"{name}.log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 16384))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return "\n".join(line[:400] for line in lines[-count:])

    @contextlib.contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        """Hold a program still, so that its files can be copied in one state."""
        program = self._programs[name]
        program.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(program.pid, os.WUNTRACED)
            yield
        finally:
            program.send_signal(signal.SIGCONT)

    def kill(self, *names: str) -> None:
        """End those of these programs that run. A graceful stop of the API server is slow."""
        programs = [self._programs.pop(name) for name in names if name in self._programs]
        for program in programs:
            program.kill()
        for program in programs:
            program.wait()

    def close(self) -> None:
        """End every program and remove the folder."""
        self.kill(*self._programs)
        shutil.rmtree(self.folder, ignore_errors=True)
        with self._watchdog:
            # The group also has any program whose `spawn` was interrupted half-way.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.kill()


class Port:
    """A free loopback port that stays ours while its server starts, is down, or restarts.

    Linux gives a bound port to nobody who asks for a free one, yet lets a server listen on it if
    both set SO_REUSEADDR. Other systems refuse that, so there the port is only known to be free.
    """

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.number: int = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self._socket.close()

    def close(self) -> None:
        self._socket.close()
