"""Running a command in a container, and what that shares with reading its log.

A command counts as a write: it is fenced, and tried again only if it cannot have started. It
travels over a WebSocket whose messages begin with the number of their channel.
"""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlencode

from controllerkit._checks import check_positive
from controllerkit._tasks import Supervisor, deadline
from controllerkit._text import printable
from controllerkit.client import limits
from controllerkit.client.api_resource import ApiResource, Write, path_of
from controllerkit.client.http import Reply, Request, WebSocket
from controllerkit.client.raw import RawClient
from controllerkit.client.refusals import api_error, parse_status, refusal
from controllerkit.errors import ApiError, DecodeError, Forbidden, Unreachable, WaitTimeout
from controllerkit.objects import GVK, Key, as_key, gvk_of, kind_of

PODS = ApiResource(GVK("", "v1", "Pod"), "pods", namespaced=True)
_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_V4, _V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
_STDIN_STEP = 2**15
_CLOSING_SECONDS = 1
ACCEPT = (("Accept", "application/json, */*"),)


@dataclass(frozen=True)
class ExecResult:
    """How a command ended, and what it wrote. The output is left out of `repr`, and so of logs."""

    exit_code: int = 0
    stdout: bytes = field(default=b"", repr=False)
    stderr: bytes = field(default=b"", repr=False)


async def run_command(
    raw: RawClient,
    pod: Any,
    argv: Sequence[str],
    container: str | None,
    stdin: bytes | str | None,
    timeout: float | None,
) -> ExecResult:
    """The implementation of `Client.exec`."""
    _check_argv(argv)
    check_positive("timeout", timeout, optional=True)
    if not isinstance(stdin, bytes | str | None):
        raise TypeError(f"stdin must be bytes or text, not {type(stdin).__name__}")
    key, data = key_of(raw, pod), stdin.encode() if isinstance(stdin, str) else stdin
    query = {"command": argv, "stdout": "true", "stderr": "true", **container_query(container)}
    if data:
        query["stdin"] = "true"
    request = Request(
        "GET",
        f"{path_of(PODS, *key, 'exec')}?{urlencode(query, doseq=True)}",
        # Only version 5 can end the input. Without that, a command such as `cat` would never exit.
        (("Sec-WebSocket-Protocol", _V5 if data else f"{_V5}, {_V4}"),),
        upgrade=True,
    )
    if raw.hooks is not None:
        request.before = partial(raw.hooks.before_write, Write("create", PODS, key, None, "exec"))
    doing = f'run a command in the Pod "{key}"'
    overdue = f"cannot {doing}: it has not ended after {timeout} s, and may still be running"
    async with deadline(timeout, lambda: WaitTimeout(printable(overdue))):
        reply = await raw.send(request)
        if reply.socket is None:
            reply = await _with_cause(raw, request, reply)
            raise refused(doing, reply, "exec", '"get", "create"')
        return await _exchange(reply.socket, data, doing)


async def _exchange(socket: WebSocket, stdin: bytes | None, doing: str) -> ExecResult:
    # Standard input is sent from its own task. A command may write a lot before it reads more, and
    # would block if we were not reading its output.
    tasks: Supervisor[str] = Supervisor()
    try:
        if stdin:
            tasks.spawn("stdin", _send_stdin(socket, stdin))
        return await _read_output(socket, doing)
    except Unreachable as error:
        cause = f"cannot {doing}: {error}; it may have run, or still be running"
        raise Unreachable(printable(cause)) from None
    finally:
        try:
            await tasks.close()
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await socket.aclose()


async def _send_stdin(socket: WebSocket, data: bytes) -> None:
    # A command may exit without reading. If the connection was cut, `_read_output` reports it.
    with suppress(Unreachable):
        for start in range(0, len(data), _STDIN_STEP):
            await socket.send(bytes([_STDIN]) + data[start : start + _STDIN_STEP])
            await asyncio.sleep(0)
        await socket.send(bytes([_CLOSE, _STDIN]))


async def _read_output(socket: WebSocket, doing: str) -> ExecResult:
    stdout, stderr = bytearray(), bytearray()
    while (message := await socket.receive()) is not None:
        if len(message) < 2:
            continue  # The server starts with an empty message.
        if message[0] == _STATUS:
            return ExecResult(_exit_code(message[1:], doing), bytes(stdout), bytes(stderr))
        if message[0] in (_STDOUT, _STDERR):
            (stdout if message[0] == _STDOUT else stderr).extend(message[1:])
        if len(stdout) + len(stderr) > (limit := limits.MAX_OUTPUT_BYTES):
            problem = f"its output is larger than the limit of {limit:,} bytes"
            raise DecodeError(printable(f"cannot {doing}: {problem}"))
    raise Unreachable("the connection ended before the exit code came")


def _exit_code(message: bytes, doing: str) -> int:
    """The exit code in a Status message. Raises `ApiError` if the command could not start."""
    with suppress(ValueError, RecursionError):
        match json.loads(message):
            case {"status": "Success"}:
                return 0
            case {"reason": "NonZeroExitCode", "details": {"causes": [{"message": str(code)}, *_]}}:
                return int(code)
    status = parse_status(message)
    status.code = status.code or 500
    raise api_error(doing, status)


async def _with_cause(raw: RawClient, request: Request, first: Reply) -> Reply:
    """A refused handshake comes without its body, so ask again without the upgrade.

    The server then makes the same checks, and never runs the command.
    """
    if first.status in (400, 403, 404):
        with suppress(Unreachable):
            again = await raw.send(Request("GET", request.target, ACCEPT, retry=False))
            if again.status == first.status and b"Upgrade request required" not in again.body:
                return again
    return first


def refused(doing: str, reply: Reply, subresource: str, verbs: str) -> ApiError:
    """The error for a refusal. A 403 names the rule to add, since generated RBAC lacks it."""
    error = refusal(doing, reply)
    # An admission policy can also answer 403, and then an RBAC rule would not help.
    may_be_rbac = not reply.body or error.search(f'resource "pods/{subresource}"')
    if isinstance(error, Forbidden) and may_be_rbac:
        rule = f'{{"apiGroups": [""], "resources": ["pods/{subresource}"], "verbs": [{verbs}]}}'
        error.args = (f"{error}; a controller declares this as rbac=[{rule}]",)
    return error


def key_of(raw: RawClient, pod: Any) -> Key:
    if not isinstance(pod, Key | str):
        key = Key.of(pod)
        has_no_kind = isinstance(pod, dict) and "kind" not in pod
        if not has_no_kind and (gvk := gvk_of(kind_of(pod))) != PODS.gvk:
            raise TypeError(f"expected a Pod, its Key or its name, not a {gvk}")
        pod = key
    default = raw.session.config.namespace
    namespace, name = as_key(pod, default)
    return Key(namespace or default, name)


def container_query(container: str | None) -> dict[str, str]:
    if not isinstance(container, str | None):
        raise TypeError(f"container must be a container's name, not {type(container).__name__}")
    return {} if container is None else {"container": container}


def _check_argv(argv: Sequence[str]) -> None:
    """Check `argv` without quoting it in any error, since an argument may be a password."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise TypeError('argv is a list, such as ["ls", "-l"]; for a shell, ["sh", "-c", script]')
    for place, word in enumerate(argv):
        if not isinstance(word, str):
            raise TypeError(f"argv[{place}] must be text, not {type(word).__name__}")
        if "\0" in word:
            raise ValueError(f"argv[{place}] holds a NUL character, which no program can be given")
    if not argv or not argv[0]:
        raise ValueError("argv must begin with the program to run")
