"""Credentials from an exec plugin, which runs once for all callers when they expire or fail."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import subprocess
import time
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from controllerkit._opaque import Opaque
from controllerkit._tasks import finish
from controllerkit._text import printable
from controllerkit.client.config.credentials import Credentials, Identity, header_text
from controllerkit.client.config.kubeconfig import Cluster, Exec
from controllerkit.client.config.tls import Tls, Trust, decode_text
from controllerkit.errors import ConfigError
from controllerkit.objects import YamlError, first_document

_V1 = "client.authentication.k8s.io/v1"
_MAX_OUTPUT_BYTES = 2**20
_INTERACTIVE_SECONDS = 300
_NEVER = datetime.min.replace(tzinfo=UTC)  # Go writes this for a time that is not set.


class _Status(Opaque, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _Reply(msgspec.Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    status: _Status | None = None


class ExecCredentials(Credentials):
    """Runs the plugin at first use. It shares our standard error, where it may ask for a login."""

    def __init__(self, trust: Trust, plugin: Exec, cluster: Cluster, timeout: float) -> None:
        if not plugin.command:
            raise ConfigError("exec has no command")
        if plugin.api_version not in (_V1, f"{_V1}beta1"):
            raise ConfigError(f"exec needs apiVersion {_V1} or {_V1}beta1")
        mode = plugin.interactive_mode or ("" if plugin.api_version == _V1 else "IfAvailable")
        if mode not in ("Never", "IfAvailable", "Always"):
            raise ConfigError("exec needs interactiveMode Never, IfAvailable or Always")
        if not all(variable.name for variable in plugin.env):
            raise ConfigError("exec has an env entry without a name")
        super().__init__()
        self._trust, self._plugin, self._cluster = trust, plugin, cluster
        self._mode, self._timeout = mode, timeout
        self._pair = (b"", b"")
        self._identity = Identity(tls=Tls(trust))
        self._expires = 0.0

    async def current(self) -> Identity:
        if time.time() >= self._expires:
            await self._flights.join("exec", self._refresh)
        return self._identity

    async def renew(self, refused: Identity) -> bool:
        if self._identity is refused:
            self._expires = 0.0
        return await self.current() != refused

    async def _refresh(self) -> None:
        try:
            self._accept(await self._run())
        except ConfigError as error:
            message = f"the credential plugin {self._plugin.command} failed: {error}"
            raise ConfigError(printable(message)) from None

    def _accept(self, output: bytes) -> None:
        try:
            reply = msgspec.convert(first_document(decode_text(output)), _Reply)
        except (YamlError, msgspec.ValidationError, RecursionError) as error:
            raise ConfigError(f"it did not print an ExecCredential ({error})") from None
        if (
            reply.kind not in ("", "ExecCredential")
            or reply.api_version != self._plugin.api_version
        ):
            raise ConfigError(f"it did not print an ExecCredential of {self._plugin.api_version}")
        status = reply.status or _Status()
        pair = (
            (status.client_certificate_data or "").encode(),
            (status.client_key_data or "").encode(),
        )
        if any(pair) != all(pair) or not (status.token or all(pair)):
            raise ConfigError("it must give a token, or a certificate with its key")
        tls = self._identity.tls if pair == self._pair else Tls(self._trust, *pair)
        token = header_text(status.token or "", "its token")
        self._identity, self._pair = Identity(token and f"Bearer {token}", tls), pair
        expiry = status.expiration_timestamp
        self._expires = expiry.timestamp() if expiry and expiry != _NEVER else float("inf")

    async def _run(self) -> bytes:
        interactive = self._mode != "Never" and os.isatty(0)
        if self._mode == "Always" and not interactive:
            raise ConfigError("its interactiveMode is Always, and there is no terminal")
        # A plugin that is not given our standard input may still wait for a person: for a login
        # in a browser, or at a prompt on /dev/tty.
        on_terminal = os.isatty(0) or os.isatty(2)
        loop = asyncio.get_running_loop()
        try:
            process, output = await loop.subprocess_exec(
                _Output,
                self._plugin.command,
                *self._plugin.args,
                env=self._environment(interactive),
                stdin=None if interactive else subprocess.DEVNULL,
                stderr=None,
                # In a new session we can kill its children too, but it cannot open /dev/tty.
                start_new_session=not on_terminal,
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "its arguments or env are not valid"
            hint = " ".join(self._plugin.install_hint.split())
            raise ConfigError(f"{cause}; {hint}" if hint else cause) from None

        # client-go sets no limit, so there a plugin that hangs blocks every request for good.
        seconds = _INTERACTIVE_SECONDS if on_terminal else self._timeout
        try:
            await asyncio.wait_for(output.complete.wait(), seconds)
        except TimeoutError:
            fix = "log in first" if on_terminal else "if it is slow, raise the client's timeout"
            raise ConfigError(f"it did not finish within {seconds:g} s; {fix}") from None
        finally:
            if not (on_terminal or output.ended) and hasattr(os, "killpg"):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.get_pid(), signal.SIGKILL)
                await finish(output.exited.wait())
            process.close()
            await finish(output.exited.wait())
        if len(output.data) > _MAX_OUTPUT_BYTES:
            raise ConfigError("it printed more than 1 MiB")
        if code := process.get_returncode():
            raise ConfigError(f"it exited with status {code}")
        return bytes(output.data)

    def _environment(self, interactive: bool) -> dict[str, str]:
        spec: dict[str, Any] = {"interactive": interactive}
        if self._plugin.provide_cluster_info:
            cluster = self._cluster
            given = {
                "server": cluster.server,
                "tls-server-name": cluster.tls_server_name,
                "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
                "certificate-authority-data": base64.b64encode(
                    self._trust.authority or b""
                ).decode(),
                "proxy-url": cluster.proxy_url,
                "disable-compression": cluster.disable_compression,
            }
            extensions = {one.name: one.extension for one in cluster.extensions}
            spec["cluster"] = {name: value for name, value in given.items() if value}
            spec["cluster"]["config"] = extensions.get("client.authentication.k8s.io/exec")
        info = {"kind": "ExecCredential", "apiVersion": self._plugin.api_version, "spec": spec}
        return {
            **os.environ,
            **{variable.name: variable.value for variable in self._plugin.env},
            "KUBERNETES_EXEC_INFO": json.dumps(info, default=str),
        }


class _Output(asyncio.SubprocessProtocol):
    """Collects a bounded standard output. `complete` is set at its end, or when it is too long."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.ended = False
        self.exited = asyncio.Event()
        self.complete = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self.complete.is_set():
            self.data += data
        if len(self.data) > _MAX_OUTPUT_BYTES:
            self.complete.set()

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True
        self.complete.set()
