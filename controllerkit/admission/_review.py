"""Answers AdmissionReviews. Any exception in a hook denies the request."""

import asyncio
import inspect
from typing import Annotated, Any, Literal

import anyio.to_thread
import msgspec

from controllerkit._log import log
from controllerkit._masking import mask, mask_value, masking
from controllerkit._tasks import call
from controllerkit.admission._confinement import Scope
from controllerkit.admission._finalizers import OwnRemovals
from controllerkit.admission._hooks import Deny, Hook, Mutator, Request, User
from controllerkit.errors import DecodeError
from controllerkit.manager import Manager, call_to_its_end
from controllerkit.objects import GVK, Key, decoder, json_patch, keep_unknown, to_dict

THREADS = 40

_NULL = msgspec.Raw(b"null")


class _Kind(msgspec.Struct):
    version: str
    kind: str
    group: str = ""


class _User(msgspec.Struct):
    username: str = ""
    uid: str = ""
    groups: list[str] | None = None
    extra: dict[str, list[str]] | None = None


class _Options(msgspec.Struct, rename="camel"):
    field_manager: str = ""


class AdmissionRequest(msgspec.Struct, rename="camel"):
    """The `request` of an AdmissionReview, with its objects still undecoded."""

    uid: Annotated[str, msgspec.Meta(min_length=1)]
    kind: _Kind
    operation: Literal["CREATE", "UPDATE", "DELETE"]
    name: str = ""
    namespace: str = ""
    sub_resource: str = ""
    user_info: _User = msgspec.field(default_factory=_User)
    dry_run: bool | None = None
    options: _Options | None = None
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL


class _Review(msgspec.Struct, rename="camel"):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: AdmissionRequest


class _Names(msgspec.Struct):
    name: str = ""
    namespace: str = ""


class _Named(msgspec.Struct):
    metadata: _Names = msgspec.field(default_factory=_Names)


class Admission:
    """The endpoint of one hook. It has threads of its own, so a slow hook holds up no other."""

    def __init__(self, hook: Hook, manager: Manager | None) -> None:
        self.path = hook.path
        self.timeout = hook.timeout
        self._hook = hook
        self._manager = manager
        self._own_removals = manager and OwnRemovals(manager)
        self._scope = manager and Scope(manager, hook.path)
        self._threads = anyio.CapacityLimiter(THREADS)

    def parse(self, body: bytes) -> AdmissionRequest:
        """Read a review that is meant for this hook, or raise `DecodeError`."""
        return _parse(self._hook, body)

    async def answer(self, asked: AdmissionRequest) -> bytes:
        """Run the hook and return the AdmissionReview that holds its verdict."""
        with masking():
            return await self._answer(asked)

    async def _answer(self, asked: AdmissionRequest) -> bytes:
        user = asked.user_info
        request = Request(
            operation=asked.operation,
            key=_key(asked),
            user=User(user.username, tuple(user.groups or ()), user.uid, user.extra or {}),
            dry_run=bool(asked.dry_run),
            subresource=asked.sub_resource or None,
            uid=asked.uid,
            _manager=self._manager,
        )
        verdict: dict[str, Any]
        try:
            patch = await call_to_its_end(self._run, asked, request)
            verdict = {"allowed": True}
            if patch:
                # msgspec writes bytes as base64, which is how the server wants the patch.
                verdict |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
        except Deny as denial:
            verdict = _denied(denial.code, str(denial))
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            log.failure(
                "webhook failed", error, path=self.path, key=str(request.key), uid=request.uid
            )
            verdict = _denied(500, f"the webhook failed; its log has the cause under {request.uid}")
        response = {"uid": asked.uid, "warnings": mask_value(request.warnings), **verdict}
        review = {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }
        return msgspec.json.encode(review)

    async def _run(self, asked: AdmissionRequest, request: Request) -> list[dict[str, Any]]:
        hook, old, new = self._hook, None, None
        if self._scope and not await self._scope.includes(request.key.namespace):
            return []
        if await self._is_own_removal(asked):
            return []
        if asked.operation != "CREATE":
            old = _decode(hook, asked.old_object, "the stored object")
        if asked.operation != "DELETE":
            new = _decode(hook, asked.object, "the object")
        if not isinstance(hook, Mutator):
            await self._call(old, new, request)
            return []
        before = to_dict(new)
        await self._call(old, new, request)
        sent = msgspec.json.decode(bytes(asked.object))
        after = to_dict(new)
        if isinstance(hook.kind, type):
            before, after = (keep_unknown(hook.kind, sent, form) for form in (before, after))
        return list(json_patch(sent, before, after))

    async def _is_own_removal(self, asked: AdmissionRequest) -> bool:
        if not (self._own_removals and asked.operation == "UPDATE" and asked.options):
            return False
        return await self._own_removals.include(
            asked.user_info.username,
            asked.options.field_manager,
            bytes(asked.old_object),
            bytes(asked.object),
        )

    async def _call(self, old: Any, new: Any, request: Request) -> None:
        if inspect.iscoroutinefunction(self._hook.fn):
            result = await self._hook.fn(old, new, request)
        else:
            made = await anyio.to_thread.run_sync(
                self._hook.fn, old, new, request, limiter=self._threads, abandon_on_cancel=True
            )
            result = await call(lambda: made)  # A lambda or a wrapper may hand back a coroutine.
        # `return False`, or a returned copy, would otherwise let the request through unchanged.
        if result is not None and result is not new:
            raise TypeError(
                f"the hook returned a {type(result).__name__}; "
                "return nothing, raise Deny to refuse, and edit the object in place to change it"
            )


def _parse(hook: Hook, body: bytes) -> AdmissionRequest:
    try:
        asked = msgspec.json.decode(body, type=_Review).request
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DecodeError(f"not an admission.k8s.io/v1 AdmissionReview: {error}") from None
    except RecursionError:
        raise DecodeError("the review is nested too deeply") from None
    gvk = GVK(asked.kind.group, asked.kind.version, asked.kind.kind)
    if hook.gvk not in (None, gvk):
        raise DecodeError(f"{hook.path} is for {hook.gvk}, not {gvk}")
    if asked.operation not in hook.operations:
        raise DecodeError(f"{hook.path} is not for {asked.operation} requests")
    if asked.operation != "DELETE" and not _is_object(asked.object):
        raise DecodeError(f"a {asked.operation} review needs an object")
    if asked.operation != "CREATE" and not _is_object(asked.old_object):
        raise DecodeError(f"a {asked.operation} review needs an oldObject")
    return asked


def _key(asked: AdmissionRequest) -> Key:
    """The object's key. The name and namespace in the review are not always the object's.

    For each object of a deleted collection the review has no name, and for a Namespace it gives
    the name as the namespace too.
    """
    carrier = asked.object if asked.operation == "CREATE" else asked.old_object
    try:
        names = msgspec.json.decode(carrier, type=_Named).metadata
    except (msgspec.DecodeError, UnicodeDecodeError):
        names = _Names()
    is_namespace = (asked.kind.group, asked.kind.kind) == ("", "Namespace")
    namespace = "" if is_namespace else asked.namespace or names.namespace
    return Key(namespace, asked.name or names.name)


def _decode(hook: Hook, raw: msgspec.Raw, what: str) -> Any:
    try:
        return decoder(hook.kind)(bytes(raw))
    except DecodeError as error:
        raise Deny(f"{what} cannot be read: {error}", code=422) from None


def _denied(code: int, message: str) -> dict[str, Any]:
    text = mask(message).encode(errors="replace").decode()
    return {"allowed": False, "status": {"code": code, "message": text}}


def _is_object(raw: msgspec.Raw) -> bool:
    return bytes(memoryview(raw)[:1]) == b"{"
