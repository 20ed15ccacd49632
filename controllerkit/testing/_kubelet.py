"""A stand-in for the kubelet. It writes the status of Pods, but no container runs."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Self

from controllerkit.client import Client
from controllerkit.controller import Context, Controller
from controllerkit.errors import Conflict, NotFound
from controllerkit.manager import Manager
from controllerkit.objects import Key, ListOptions, Selector
from controllerkit.testing._claims import volume_controllers
from controllerkit.testing._node_api import ExecHandler, LogHandler, serving
from controllerkit.testing._succeeding import is_of_a_job, is_runnable, pod_addresses, pod_status

_POD = "v1/Pod"
_MESSAGES = {
    "ImagePullBackOff": 'Back-off pulling image "{image}"',
    "CrashLoopBackOff": "back-off restarting failed container {name}",
}


@dataclass(frozen=True)
class _Failure:
    image: str | None
    labels: Selector
    reason: str
    message: str | None

    def waiting(self, container: Mapping[str, Any]) -> dict[str, str]:
        usual = _MESSAGES.get(self.reason, "failing on request").format_map(container)
        return {"reason": self.reason, "message": usual if self.message is None else self.message}


@dataclass(frozen=True)
class _Exit:
    image: str | None
    labels: Selector
    code: int

    def applies_to(self, pod: Mapping[str, Any]) -> bool:
        images = (None, *(each["image"] for each in pod["spec"]["containers"]))
        return self.image in images and self.labels.matches(pod["metadata"].get("labels", {}))


class Kubelet:
    """Marks Pods running and ready while it is entered, or failing on request.

    No container runs, no probe is made, and nothing answers at a Pod's address. `client` is an
    entered client, and `namespace` confines the stand-in to one namespace.

    A Job's Pods succeed at once, or with `finish_jobs=False` run until `finish`. A claim is bound
    to the volume that it names, or to a new one without storage. When the claim goes, its volume is
    released, and deleted if its reclaim policy says so.

    With `node`, it creates that Node and binds Pods to it. A DaemonSet needs a Node, and only
    a bound Pod appears among a Service's endpoints. Its deletion ends only while a stand-in runs.

    On a node, `on_exec(pod, container, argv, stdin)` answers `client.exec` with an `ExecResult`,
    and `on_logs(pod, container, follow)` gives the lines of `client.logs`. Both may be async.
    `on_exec` is called once all input has arrived. To keep a followed log open, make `on_logs` an
    async generator, to which `tail` does not apply. The end of a followed log counts as a restart
    of its container. A handler's exception fails the call, and is raised again when the stand-in
    is left.

    The Node stays afterwards. Stand-ins that run at the same time need different nodes.
    """

    def __init__(
        self,
        client: Client,
        namespace: str | None = None,
        *,
        node: str | None = None,
        on_exec: ExecHandler | None = None,
        on_logs: LogHandler | None = None,
        finish_jobs: bool = True,
    ) -> None:
        for handler in filter(None, (on_exec, on_logs)):
            if not callable(handler):
                raise TypeError(f"on_exec and on_logs are functions, not {type(handler).__name__}")
            if node is None:
                raise ValueError('on_exec and on_logs need a node, such as node="node-1"')
        self._handlers = on_exec, on_logs
        self._entered = AsyncExitStack()
        self._client = client
        self._node = node
        self._failures: list[_Failure] = []
        self._exits: list[_Exit] = []
        self._finish_jobs = finish_jobs
        self._addresses = pod_addresses()
        options = ListOptions(namespace) if namespace else ListOptions()
        self._pods = Controller(_POD, self._reconcile, name="pods", options=options)
        self._manager = Manager(
            self._pods, *volume_controllers(namespace), client=client, name="kubelet"
        )

    async def __aenter__(self) -> Self:
        if self._node is not None:
            node: dict[str, Any] = {"apiVersion": "v1", "kind": "Node"}
            node["metadata"] = {"name": self._node}
            # The server taints a new Node as not ready, which keeps DaemonSets off it.
            taints = (await self._client.apply(node)).get("spec", {}).get("taints", ())
            rest = [each for each in taints if each["key"] != "node.kubernetes.io/not-ready"]
            await self._client.patch("v1/Node", self._node, {"spec": {"taints": rest}})
        async with AsyncExitStack() as stack:
            if self._node is not None and any(self._handlers):
                await stack.enter_async_context(serving(self._client, self._node, *self._handlers))
            await stack.enter_async_context(self._manager)
            self._entered = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._entered.__aexit__(*exc_info)

    def fail(
        self,
        *,
        image: str | None = None,
        labels: str | Mapping[str, str] | None = None,
        reason: str = "ImagePullBackOff",
        message: str | None = None,
    ) -> None:
        """Make containers wait with this reason, in present and future Pods.

        It applies to containers with this image in Pods with these labels; to all, given neither.
        """
        self._failures.insert(0, _Failure(image, Selector.parse(labels), reason, message))
        self._pods.enqueue_all()

    def finish(
        self,
        *,
        image: str | None = None,
        labels: str | Mapping[str, str] | None = None,
        exit_code: int = 0,
    ) -> None:
        """End present and future Pods that are meant to end, such as a Job's, with this code.

        It applies to Pods with this image and these labels; to all, given neither.
        """
        if type(exit_code) is not int or not 0 <= exit_code <= 255:
            raise ValueError(f"an exit code is a number from 0 to 255, got {exit_code!r}")
        self._exits.insert(0, _Exit(image, Selector.parse(labels), exit_code))
        self._pods.enqueue_all()

    def recover(self) -> None:
        """Forget every `fail` and `finish`, so that all Pods become ready."""
        self._failures.clear()
        self._exits.clear()
        self._pods.enqueue_all()

    async def _reconcile(self, key: Key, ctx: Context) -> None:
        pod = await ctx.get(_POD, key)
        if pod is None:
            return
        try:
            if pod["metadata"].get("deletionTimestamp"):
                # A Pod that names a node waits for that node's kubelet to confirm its end.
                if pod["metadata"].get("deletionGracePeriodSeconds"):
                    await ctx.client.delete(_POD, key, uid=pod["metadata"]["uid"], grace_period=0)
            elif not is_runnable(pod):
                return
            elif self._node is not None and not pod["spec"].get("nodeName"):
                await self._bind(key, pod["metadata"]["uid"], _pinned_node(pod) or self._node)
            elif (status := self._status(pod)) != pod.get("status"):
                await ctx.client.update(pod | {"status": status}, subresource="status")
        except (Conflict, NotFound):
            pass  # Somebody else changed the Pod first, and that change wakes this key again.

    async def _bind(self, key: Key, uid: str, node: str) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": key.name, "uid": uid},
            "target": {"kind": "Node", "name": node},
        }
        path = f"/api/v1/namespaces/{key.namespace}/pods/{key.name}/binding"
        await self._client.raw.request("POST", path, body=binding)

    def _status(self, pod: dict[str, Any]) -> dict[str, Any]:
        def waiting(container: dict[str, Any]) -> dict[str, str] | None:
            labels = pod["metadata"].get("labels", {})
            for failure in self._failures:
                if failure.image in (None, container["image"]) and failure.labels.matches(labels):
                    return failure.waiting(container)
            return None

        return pod_status(pod, self._addresses, self._exit_code(pod), waiting)

    def _exit_code(self, pod: dict[str, Any]) -> int | None:
        if pod["spec"]["restartPolicy"] == "Always":
            return None
        usual = 0 if self._finish_jobs and is_of_a_job(pod) else None
        return next((each.code for each in self._exits if each.applies_to(pod)), usual)


def _pinned_node(pod: dict[str, Any]) -> str | None:
    """The node for which a DaemonSet made this Pod."""
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    for term in required.get("nodeSelectorTerms", ()):
        for match in term.get("matchFields", ()):
            if (match["key"], match["operator"]) == ("metadata.name", "In"):
                return str(match["values"][0])
    return None
