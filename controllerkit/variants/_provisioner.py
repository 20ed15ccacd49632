"""The steps from a variant file to running Deployments and back. None writes to a source."""

import asyncio
import itertools
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, BinaryIO, Self, TypeVar

from controllerkit._json import Json
from controllerkit._tasks import Supervisor, deadline
from controllerkit._text import printable, suggestion
from controllerkit.client import Client
from controllerkit.errors import WaitTimeout
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.objects import Key, ListOptions, Selector, decoder, encode
from controllerkit.variants._clone import Clone, clone
from controllerkit.variants._file import VariantFile, parse, parse_values
from controllerkit.variants._observe import Observer
from controllerkit.variants._plan import Plan, diff
from controllerkit.variants._removal import check_still_ours, remove
from controllerkit.variants._rollout import Readiness
from controllerkit.variants._survey import DEPLOYMENTS, survey
from controllerkit.variants._traffic import relabelling_changes
from controllerkit.variants._tree import MAX_BYTES
from controllerkit.variants._variant_errors import VariantError
from controllerkit.variants._variant_marks import (
    ID_LABEL,
    SOURCE_ANNOTATION,
    TARGET_ANNOTATION,
    Identity,
    annotations_of,
    is_ownership_mark,
    labels_of,
)
from controllerkit.variants._writes import (
    Attempt,
    Changes,
    Stage,
    dry_run_write,
    patch,
    patch_if_there,
)

T = TypeVar("T")
_PATH = (str, os.PathLike)


class Provisioner:
    """Provisions one variant. Make one with `from_yaml`, `from_file` or `from_dict`.

    Each step does the earlier ones that it needs. All but `cancel` find the variant by its marks
    in the cluster, so they work from any process. Steps that write run one at a time.
    """

    def __init__(self, file: VariantFile, client: Client) -> None:
        self._file = file
        self._client = client
        self._identity = Identity(file.experiment, file.variant)
        self._templates: list[Json] | None = None
        # What `read` and `clone` last returned, each with its JSON at that time.
        self._returned: dict[str, list[tuple[Deployment, bytes]]] = {}
        self._applied: list[str] = []
        self._attempt: Attempt | None = None
        self._writing = asyncio.Lock()
        self._numbers = itertools.count()
        # A step's caller awaits its task, and hears of a failure that way.
        self._in_flight = Supervisor[int](on_failure=lambda *_: None)

    @classmethod
    def from_yaml(
        cls, text: str | bytes, client: Client, allow: Iterable[str] | None = None
    ) -> Self:
        """Check a variant file without any request. `VariantError` gives the line and the cause.

        `allow` names the changes that may be made; the file's own `allow` can only narrow it.
        """
        return cls(parse(text, "<variant>", allow), client)

    @classmethod
    def from_file(
        cls,
        file: str | os.PathLike[str] | BinaryIO,
        client: Client,
        allow: Iterable[str] | None = None,
    ) -> Self:
        """As `from_yaml`, from a path or an open file. It reads no more than 1 MB and a byte."""
        name = os.fspath(file) if isinstance(file, _PATH) else getattr(file, "name", "<variant>")
        try:
            with open(file, "rb") if isinstance(file, _PATH) else nullcontext(file) as stream:
                text = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise VariantError(printable(f"cannot read {name}: {error.strerror}")) from None
        return cls(parse(text, name, allow), client)

    @classmethod
    def from_dict(
        cls, data: Mapping[str, Any], client: Client, allow: Iterable[str] | None = None
    ) -> Self:
        """As `from_yaml`, from the keys and values of a file. `None` stands for `null`."""
        return cls(parse_values(data, allow), client)

    @property
    def source(self) -> str:
        """The target: `namespace/name`, or `namespace/[selector]`."""
        return f"{self._namespace}/{self._file.target}"

    async def select(self) -> list[Key]:
        """Find the targets. It is an error if there is none, and a variant is never one."""
        return [Key.of(each) for each in await self._targets()]

    async def read(self) -> list[Deployment]:
        """Store the targets as they are now, as the templates for `clone`, and return them."""
        self._templates = await self._targets()
        return self._show("read", self._templates)

    async def clone(self) -> list[Deployment]:
        """Build a variant of each stored template. It sends no write.

        The result is for reading. Changes belong in the file, where the allowlist sees them, so
        `plan` and `apply` raise if it was edited, or the result of `read` was.
        """
        self._refuse_edits("read")
        if self._templates is None:
            self._templates = await self._targets()
        return self._show("clone", [each.body for each in await self._clones(self._templates)])

    async def plan(self) -> list[Plan]:
        """Say what `apply` would do now, as checked by a dry run. It changes nothing."""
        return [plan for plan, _, _ in await self._prepare()]

    async def apply(self) -> list[Deployment]:
        """Select, read, clone, and create or update the variant's Deployments. Return them.

        Nothing is written unless all of them pass a dry run, and nothing that is already right.
        If it fails half way, apply again to go on, or `cancel` to go back.
        """
        if self._attempt is None or self._attempt.stage is Stage.CANCELLED:
            self._attempt = Attempt(self._client, self._identity)
        return _typed(await self._abortable(self._apply(self._attempt)))

    async def annotate(self, name: str, labels: Mapping[str, str]) -> Deployment:
        """Put labels on the variant's Deployment of this name, or of this source. No Pod restarts.

        It refuses controllerkit's own labels, those by which a deployment tool would claim the
        variant, and those that would change which of the namespace's selectors match it.
        """
        if not isinstance(labels, Mapping) or not all(
            isinstance(text, str) for pair in labels.items() for text in pair
        ):
            raise TypeError("labels must map text to text")
        Selector.parse(labels)
        async with self._writing:
            check_still_ours(live := await self._named(name))
            added = {k: v for k, v in labels.items() if labels_of(live).get(k) != v}
            if not added:
                return _typed([live])[0]
            for key in filter(is_ownership_mark, added):
                raise VariantError(f"cannot set {key}: it says which tool owns the variant")
            found = await survey(self._client, self._namespace)
            for holder in (live, live["spec"]["template"]):
                for each in relabelling_changes(found, labels_of(holder), added):
                    keys = ", ".join(sorted(each.keys & added.keys()))
                    raise VariantError(
                        f"cannot set {keys}: it would change whether the selector of {each} "
                        "matches the variant"
                    )
            changes: Changes = {("metadata", "labels", k): v for k, v in added.items()}
            return _typed([await patch(self._client, live, changes)])[0]

    async def probe_readiness(self) -> Readiness:
        """Say whether the variant is ready now, and if not, why."""
        return await self._observer().probe()

    async def await_readiness(
        self,
        timeout: float | None = None,
        *,
        on_progress: Callable[[Readiness], object] | None = None,
    ) -> Readiness:
        """Watch until the variant is ready, calling `on_progress` at each change.

        It raises `RolloutFailed` if the progress deadline is missed, an image cannot be pulled, a
        quota is exceeded that Pods being replaced cannot free, or the variant does not exist.
        After `timeout` it raises `WaitTimeout`, whose `last` is the last `Readiness`.
        For a variant with no replicas it returns once that has stopped, and the result is false.
        """
        return await self._abortable(self._await_readiness(timeout, on_progress))

    async def cancel(self, timeout: float | None = None) -> list[Key]:
        """Abort `apply` and `await_readiness`, and undo the latest attempt. Return what it undid.

        What the attempt created is deleted, and what it updated is put back. An attempt lasts from
        `apply` until `await_readiness` succeeds, or until `stop`; after that, use `teardown`.
        It spares what another process has changed with `apply` since. Only the `Provisioner` that
        made an attempt can undo it: one that has made none raises if the variant exists.
        """
        # Called from `on_progress`, this runs inside a step, which must outlast the undo.
        own = [each for each in self._in_flight if self._in_flight[each] is asyncio.current_task()]
        attempt, aborted = self._attempt, [each for each in self._in_flight if each not in own]
        self._in_flight.cancel(*aborted)
        if attempt is not None:
            # An apply that comes later must start an attempt of its own.
            attempt.stage = Stage.CANCELLED
        async with self._deadline(timeout, "cancelled"), self._writing:
            await self._in_flight.wait(*aborted)
            self._applied = []
            undone = [] if attempt is None else await attempt.undo()
            is_misplaced = attempt is None and not (own or aborted)
            if is_misplaced and (found := await self._observer().deployments()):
                raise VariantError(
                    f"this Provisioner has applied nothing, so it cannot undo {Key.of(found[0])}; "
                    "call cancel() on the one that did, or teardown() to remove the variant"
                )
        self._in_flight.cancel(*own)
        return undone

    async def stop(self) -> list[Deployment]:
        """Scale the variant to zero and return its Deployments. `apply` starts it again."""
        attempt = self._attempt
        async with self._writing:
            deployments = await self._observer().deployments()
            for each in deployments:
                check_still_ours(each)
            stopped = [
                await patch_if_there(self._client, each, {("spec", "replicas"): 0})
                for each in deployments
            ]
            if attempt is not None:
                attempt.keep()
        return _typed(each for each in stopped if each is not None)

    async def teardown(self, timeout: float | None = None) -> list[Key]:
        """Delete the variant and wait until its Pods are gone too. Return the Deployments' keys."""
        async with self._deadline(timeout, "removed"), self._writing:
            observer = self._observer()
            deployments = await observer.deployments()
            self._applied = []
            await remove(self._client, self._identity, deployments, observer.scope)
        return [Key.of(each) for each in deployments]

    @property
    def _namespace(self) -> str:
        return self._file.namespace or self._client.namespace

    def _show(self, step: str, deployments: list[Json]) -> list[Deployment]:
        typed = _typed(deployments)
        self._returned[step] = [(each, encode(each)) for each in typed]
        return typed

    def _refuse_edits(self, *steps: str) -> None:
        for step in steps:
            if any(encode(each) != data for each, data in self._returned.get(step, ())):
                raise VariantError(
                    f"a Deployment that {step}() returned was edited, and such edits are not "
                    f"applied; make the change in the variant's `changes`, or call {step}() again"
                )

    def _observer(self, expected: Iterable[str] = ()) -> Observer:
        return Observer(self._client, self._identity, self._namespace, expected)

    async def _targets(self) -> list[Json]:
        name = self._file.name
        options = ListOptions(namespace=self._namespace, labels=self._file.labels)
        listed = await self._client.list(DEPLOYMENTS, options)
        found = [each for each in listed if name in (None, each["metadata"]["name"])]
        originals = [each for each in found if ID_LABEL not in labels_of(each)]
        if targets := [each for each in originals if not each["metadata"].get("deletionTimestamp")]:
            return targets
        if found:
            why = "is being deleted" if originals else "is itself a variant"
            raise VariantError(
                f"no target for {self.source}: {Key.of((originals or found)[0])} {why}"
            )
        others = [each["metadata"]["name"] for each in listed if ID_LABEL not in labels_of(each)]
        hint = suggestion(name, others) if name else ""
        raise VariantError(f"no Deployment matches the target {self.source}{hint}")

    async def _named(self, name: str) -> Json:
        own = await self._observer().deployments()
        for each in own:
            if name in (each["metadata"]["name"], annotations_of(each)[SOURCE_ANNOTATION]):
                return each
        names = ", ".join(each["metadata"]["name"] for each in own) or "none, until it is applied"
        raise VariantError(f"{name!r} is not one of this variant's Deployments; it has {names}")

    async def _clones(self, sources: list[Json]) -> list[Clone]:
        found = await survey(self._client, self._namespace)
        return [clone(source, self._file, found) for source in sources]

    async def _prepare(self) -> list[tuple[Plan, Json, Json]]:
        """For each target: the plan, the body to write, and the server's reply to the dry run."""
        self._refuse_edits("read", "clone")
        self._templates = sources = await self._targets()
        clones = await self._clones(sources)
        strays = await self._strays({each.body["metadata"]["name"] for each in clones})
        prepared: list[tuple[Plan, Json, Json]] = []
        for each in clones:
            action, stored = await dry_run_write(self._client, self._identity, each.body)
            plan = Plan(
                source=Key.of(each.source),
                variant=Key.of(each.body),
                action=action,
                traffic="shared" if self._file.shared else "isolated",
                services=tuple(each.services),
                warnings=(*each.warnings, *(() if prepared else strays)),
                diff=diff(each.source, stored),
            )
            prepared.append((plan, each.body, stored))
        return prepared

    async def _strays(self, wanted: set[str]) -> list[str]:
        """Warn of the variant's Deployments whose source is no longer a target."""
        warnings = []
        for each in await self._observer().deployments():
            if each["metadata"]["name"] in wanted:
                continue
            # Two files that shared a variant's name would tear down each other's Deployments.
            if (target := annotations_of(each).get(TARGET_ANNOTATION)) != self._file.target:
                raise VariantError(
                    f'the variant "{self._file.variant}" of "{self._file.experiment}" already runs '
                    f"as {Key.of(each)}, for the target {target}; "
                    "tear it down first, or give this variant another name"
                )
            warnings.append(f"{Key.of(each)} stays until teardown, though its source is no target")
        return warnings

    async def _apply(self, attempt: Attempt) -> list[Json]:
        async with self._writing:
            attempt.stage = Stage.WRITING
            applied = [
                stored if plan.action == "unchanged" else await attempt.write(body)
                for plan, body, stored in await self._prepare()
            ]
            self._applied = [each["metadata"]["name"] for each in applied]
            attempt.stage = Stage.WRITTEN
            return applied

    async def _await_readiness(
        self, timeout: float | None, on_progress: Callable[[Readiness], object] | None
    ) -> Readiness:
        def overdue() -> WaitTimeout:
            last = observer.last if observer else None
            state = "" if last is None else f":\n{last}"
            return WaitTimeout(f"the variant is not ready after {timeout:g} s{state}", last)

        attempt = self._attempt
        observer: Observer | None = None
        async with deadline(timeout, overdue):
            # An apply in flight goes first, or this would judge what it is about to replace.
            async with self._writing:
                observer = self._observer(self._applied)
            readiness = await observer.until_ready(on_progress)
        if attempt is not None and attempt.stage is Stage.WRITTEN:
            attempt.keep()
        return readiness

    async def _abortable(self, step: Coroutine[Any, Any, T]) -> T:
        """Run a step in a task that `cancel` can cancel without cancelling the step's caller."""
        number = next(self._numbers)
        task = self._in_flight.spawn(number, step)
        try:
            await asyncio.wait([task])
        finally:
            if not task.done():
                await self._in_flight.stop(number)
        if task.cancelled():
            raise VariantError("provisioning was cancelled")
        return task.result()

    def _deadline(self, timeout: float | None, goal: str) -> AbstractAsyncContextManager[object]:
        def overdue() -> WaitTimeout:
            return WaitTimeout(
                f"the variant is not fully {goal} after {timeout:g} s; look for finalizers on "
                f"what `kubectl get deployments,replicasets,pods -n {self._namespace} "
                f"-l {Selector.parse(self._identity.labels)}` lists"
            )

        return deadline(timeout, overdue)


def _typed(deployments: Iterable[Json]) -> list[Deployment]:
    decode = decoder(Deployment)
    return [decode(encode(each)) for each in deployments]
