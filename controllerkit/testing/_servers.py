"""etcd, kube-apiserver and kube-controller-manager: their flags, and when each is ready.

Everything here blocks. A start returns once the program serves, and fails with the end of its log.
"""

import base64
import contextlib
import http.client
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from controllerkit.errors import ApiError, ConfigError, Unreachable
from controllerkit.testing._assets import API_SERVER, CONTROLLER_MANAGER, ETCD, Pause
from controllerkit.testing._processes import Port, ProcessGroup
from controllerkit.testing._users import Credentials

_CONTROLLERS = (
    "garbagecollector,namespace,deployment,replicaset,job,endpoint,endpointslice,serviceaccount,"
    "resourcequota,clusterrole-aggregation,statefulset,daemonset,cronjob,replicationcontroller,"
    "pvc-protection,pv-protection"
)


class Servers:
    """The programs of one control plane. `stack` owns all that they need."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        assets: Path,
        *,
        controllers: bool,
        flags: Sequence[str],
        timeout: float,
    ) -> None:
        self.assets = assets
        self._controllers, self._flags, self._timeout = controllers, flags, timeout
        self._etcd_port, self._peer_port, self.port = (
            stack.enter_context(contextlib.closing(Port())).number for _ in range(3)
        )
        self.group = stack.enter_context(contextlib.closing(ProcessGroup()))
        self.api_ports = {API_SERVER: self.port}
        self.url = f"https://127.0.0.1:{self.port}"
        self.credentials = Credentials(self.group.folder)
        self.kubeconfig = self.credentials.kubeconfig(self.url)
        self._data = self.group.folder / "etcd"
        self._etcd_url = f"http://127.0.0.1:{self._etcd_port}"
        self._tls = self.credentials.client_tls()

    def start(self, pause: Pause) -> None:
        self._start_etcd(pause)
        for name in self.api_ports:
            self.start_api_server(pause, name)
        if self._controllers:
            self._start_controller_manager(pause)

    def _start_etcd(self, pause: Pause) -> None:
        name, peer = self.group.folder.name, f"http://127.0.0.1:{self._peer_port}"
        self._spawn(
            ETCD,
            f"--name={name}",
            f"--data-dir={self._data}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster={name}={peer}",
            # A lone member still waits for an election before it serves.
            "--heartbeat-interval=50",
            "--election-timeout=250",
            "--unsafe-no-fsync",
        )

        def ready() -> bool:
            # The name shows that no other etcd has taken the port.
            members = self._etcd("cluster/member/list", {})["members"]
            return [member.get("name") for member in members] == [name]

        self._wait(ETCD, ready, pause)

    @contextlib.contextmanager
    def another_api_server(self) -> Iterator[str]:
        """Make room for one more API server on the same etcd. Start it by the name given."""
        name = f"{API_SERVER}.{len(self.api_ports) + 1}"
        with contextlib.closing(Port()) as port:
            self.api_ports[name] = port.number
            try:
                yield name
            finally:
                del self.api_ports[name]
                self.group.kill(name)

    def start_api_server(self, pause: Pause, name: str = API_SERVER) -> None:
        files = self.credentials
        # The first would refuse Pods until a controller has made the namespace's account. The
        # second gives claims a finalizer that only a controller removes.
        disabled = "ServiceAccount" + ("" if self._controllers else ",StorageObjectInUseProtection")
        if name not in self.group:
            self._spawn(
                name,
                f"--etcd-servers={self._etcd_url}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                f"--secure-port={self.api_ports[name]}",
                f"--cert-dir={self.group.folder}",
                f"--tls-cert-file={files.serving_file}",
                f"--tls-private-key-file={files.serving_file}",
                f"--client-ca-file={files.ca_file}",
                f"--token-auth-file={files.token_file}",
                "--authorization-mode=RBAC",
                # The reconciler refuses to publish a loopback address.
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--service-account-issuer=https://kubernetes.default.svc",
                f"--service-account-key-file={files.signing_file}",
                f"--service-account-signing-key-file={files.signing_file}",
                f"--disable-admission-plugins={disabled}",
                "--allow-privileged",
                *self._flags,
            )
        self._wait_for_paths(name, pause, "/readyz", "/api/v1/namespaces/default")

    def _start_controller_manager(self, pause: Pause) -> None:
        self._spawn(
            CONTROLLER_MANAGER,
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        )
        first_work = "/api/v1/namespaces/default/serviceaccounts/default"
        self._wait_for_paths(CONTROLLER_MANAGER, pause, first_work)

    def create_namespace(self, prefix: str) -> str:
        reply = self._api("POST", "/api/v1/namespaces", {"metadata": {"generateName": prefix}})
        return str(json.loads(reply)["metadata"]["name"])

    def compact(self) -> None:
        # A watch from version N needs N + 1, so two writes put every version seen out of reach.
        mark = {"key": base64.b64encode(b"controllerkit/compaction").decode()}
        self._etcd("kv/put", mark)
        revision = self._etcd("kv/put", mark)["header"]["revision"]
        self._etcd("kv/compaction", {"revision": revision, "physical": True})

    def snapshot(self) -> Path:
        # Copying the files needs no etcdctl, which KUBEBUILDER_ASSETS seldom has.
        copy = Path(tempfile.mkdtemp(prefix="snapshot-", dir=self.group.folder))
        self.check()
        with self.group.frozen(ETCD):
            spare = shutil.ignore_patterns("*.tmp")
            shutil.copytree(self._data, copy, ignore=spare, dirs_exist_ok=True)
        return copy

    def restore(self, snapshot: Path, pause: Pause) -> None:
        if not (
            isinstance(snapshot, Path)
            and snapshot.parent == self.group.folder
            and snapshot.name.startswith("snapshot-")
            and (snapshot / "member").is_dir()
        ):
            raise ValueError(f"{snapshot!r} is not a snapshot of this control plane")
        # The other programs restart too, since their caches are newer than the snapshot.
        self.group.kill(CONTROLLER_MANAGER, *self.api_ports, ETCD)
        shutil.rmtree(self._data)
        shutil.copytree(snapshot, self._data)
        self.start(pause)

    def check(self) -> None:
        """Raise if a program has ended by itself."""
        for name, code in self.group.exited().items():
            self.group.kill(name)
            raise ConfigError(f"{name} exited with code {code}:\n{self.group.last_lines(name)}")

    def _spawn(self, name: str, *flags: str) -> None:
        # The programs get none of our environment: etcd reads ETCD_*, and the others would find
        # the cluster that we run in. Fewer garbage collections make the start cheaper.
        env = {"PATH": os.defpath, "HOME": str(self.group.folder), "GOGC": "300"}
        # That lets a heap grow to four times what is live, which is too much once it is large.
        env["GOMEMLIMIT"] = "8GiB"
        self.group.spawn(name, [self.assets / name.partition(".")[0], *flags], env)

    def _wait_for_paths(self, name: str, pause: Pause, *paths: str) -> None:
        get = partial(self._api, "GET", timeout=5, port=self.api_ports.get(name))
        self._wait(name, lambda: all(map(get, paths)), pause)

    def _wait(self, name: str, ready: Callable[[], bool], pause: Pause) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            self.check()
            with contextlib.suppress(ApiError, Unreachable):
                if ready():
                    return
            if time.monotonic() > deadline:
                log = self.group.last_lines(name)
                raise Unreachable(f"{name} was not ready after {self._timeout:g} s:\n{log}")
            pause()

    def _api(
        self, method: str, path: str, body: Any = None, timeout: float = 60, port: int | None = None
    ) -> bytes:
        connection = http.client.HTTPSConnection(
            "127.0.0.1", port or self.port, timeout=timeout, context=self._tls
        )
        login = {"Authorization": f"Bearer {self.credentials.admin_token}"}
        return _request(API_SERVER, connection, method, path, body, login)

    def _etcd(self, call: str, body: dict[str, Any]) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._etcd_port, timeout=30)
        return json.loads(_request(ETCD, connection, "POST", f"/v3/{call}", body, {}))


def _request(
    name: str,
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: Any,
    headers: dict[str, str],
) -> bytes:
    try:
        data = None if body is None else json.dumps(body)
        connection.request(method, path, data, {"Content-Type": "application/json", **headers})
        with connection.getresponse() as response:
            reply = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise Unreachable(f"the local {name} does not answer: {error}") from None
    finally:
        connection.close()
    if response.status >= 300:
        text = reply[:400].decode(errors="replace")
        raise ApiError(f"the local {name} refused {method} {path}: {text}", response.status)
    return reply
