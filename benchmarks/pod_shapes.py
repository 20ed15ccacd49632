"""What the Pods look like: many workloads, each with its own containers, settings and volumes.

The choices are random but seeded, so every run sees the same Pods. A value in `MARKS` stands for
one that differs between the replicas of a workload.
"""

import random
from typing import Any

Json = dict[str, Any]

MARKS = {
    "suffix": "zzzzz",
    "ip": "10.244.255.255",
    "host": "172.31.255.255",
    "node": "node-zzzz",
    "token": "api-access-yyyyy",
    **{f"container{place}": str(place) * 64 for place in range(4)},
}

_WORDS = (  # noqa: SIM905
    "account alert audit auth basket batch billing broker cache catalog checkout config dispatch "
    "export feed fraud gateway graph image index ingest invoice ledger mail media metric model "
    "notify order payment policy price profile proxy queue quota ranking refund report review "
    "route schema search session shard shipping stock store stream sync tax token trace upload"
).split()
_SETTINGS = ("URL", "HOST", "TIMEOUT", "LIMIT", "ENABLED", "KEY", "REGION", "MODE", "POOL_SIZE")
_SIDECARS = ("mesh-proxy", "log-shipper", "metrics-exporter", "sql-proxy")


class Shape:
    """The workload with this number. `prefix` starts the name of each of its Pods."""

    def __init__(self, number: int) -> None:
        self._number = number
        chance = random.Random(number)
        self.app = "-".join(chance.sample(_WORDS, 2))
        self._hash = f"{chance.getrandbits(40):010x}"
        self.prefix = f"{self.app}-{self._hash}-"

    def pod_and_status(self, owner_uid: str, started: str, ready: str) -> tuple[Json, Json]:
        chance = random.Random(-1 - self._number)
        volumes = [_volume(chance, word) for word in chance.sample(_WORDS, chance.randint(0, 3))]
        sidecars = chance.sample(_SIDECARS, chance.choice((0, 0, 0, 1, 1, 2)))
        # A sidecar is the same in every workload that has it.
        containers = [_container(chance, self.app, volumes, chance.randint(1, 16))]
        containers += (_container(random.Random(name), name, [], 3) for name in sidecars)
        first = [_container(chance, "migrate", volumes, 2, serves=False)] * (chance.random() < 0.2)
        token = {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}}
        spec = {
            "containers": containers,
            "initContainers": first,
            "volumes": [*volumes, {"name": MARKS["token"], "projected": {"sources": [token]}}],
            "nodeName": MARKS["node"],
            "serviceAccountName": self.app,
            **_placement(chance, self.app),
        }
        stages = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
        states = [_state(each, place, ready) for place, each in enumerate([*containers, *first])]
        status = {
            "phase": "Running",
            "podIP": MARKS["ip"],
            "hostIP": MARKS["host"],
            "startTime": started,
            "conditions": [
                {"type": s, "status": "True", "lastTransitionTime": ready} for s in stages
            ],
            "containerStatuses": states[: len(containers)],
            "initContainerStatuses": states[len(containers) :],
        }
        return {"metadata": self._metadata(chance, owner_uid), "spec": spec}, {"status": status}

    def _metadata(self, chance: random.Random, owner_uid: str) -> Json:
        labels = {"app": self.app, "pod-template-hash": self._hash, "team": chance.choice(_WORDS)}
        labels |= {f"example.com/{w}": chance.choice(_WORDS) for w in _some(chance, _WORDS, 3)}
        notes = {f"checksum/{w}": _hex(chance, 64) for w in _some(chance, _WORDS, 2)}
        if chance.random() < 0.5:
            notes |= {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"}
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": self.prefix[:-1]}
        return {
            "name": self.prefix + MARKS["suffix"],
            "generateName": self.prefix,
            "labels": labels,
            "annotations": notes,
            "ownerReferences": [{**owner, "uid": owner_uid, "controller": True}],
        }


def _container(
    chance: random.Random, name: str, volumes: list[Json], settings: int, serves: bool = True
) -> Json:
    version = ".".join(str(chance.randrange(limit)) for limit in (5, 40, 12))
    memory = f"{chance.choice((64, 128, 256, 512, 1024, 2048))}Mi"
    mounts = [{"name": each["name"], "mountPath": f"/etc/{each['name']}"} for each in volumes]
    container: Json = {
        "name": name,
        "image": f"registry.example.com/{chance.choice(_WORDS)}/{name}:{version}",
        "args": [f"--{word}={chance.randrange(1000)}" for word in _some(chance, _WORDS, 4)],
        "env": [_setting(chance, word) for word in chance.sample(_WORDS, settings)],
        "resources": {
            "requests": {"cpu": f"{chance.randrange(1, 40) * 25}m", "memory": memory},
            "limits": {"memory": memory},
        },
        "volumeMounts": [*mounts, {"name": MARKS["token"], "mountPath": "/var/run/secrets/api"}],
    }
    if serves:
        port = chance.randrange(3000, 9999)
        container["ports"] = [{"name": chance.choice(("http", "grpc")), "containerPort": port}]
        for probe in _some(chance, ("readinessProbe", "livenessProbe", "startupProbe"), 2):
            request = {"path": f"/{chance.choice(('healthz', 'ready', 'ping'))}", "port": port}
            container[probe] = {"httpGet": request, "periodSeconds": chance.randint(2, 30)}
    if chance.random() < 0.4:
        user = chance.randrange(1000, 65535)
        container["securityContext"] = {"runAsUser": user, "capabilities": {"drop": ["ALL"]}}
    return container


def _setting(chance: random.Random, word: str) -> Json:
    name = f"{word.upper()}_{chance.choice(_SETTINGS)}"
    if name.endswith("KEY"):
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": word, "key": "key"}}}
    url = f"https://{word}.{chance.choice(_WORDS)}.svc:{chance.randrange(3000, 9999)}"
    values = (url, str(chance.randrange(10_000)), "true", chance.choice(_WORDS), _hex(chance, 16))
    return {"name": name, "value": chance.choice(values)}


def _volume(chance: random.Random, word: str) -> Json:
    source = f"{word}-{_hex(chance, 8)}"
    sources = (
        {"configMap": {"name": source}},
        {"secret": {"secretName": source}},
        {"emptyDir": {}},
    )
    return {"name": word, **chance.choice(sources)}


def _placement(chance: random.Random, app: str) -> Json:
    pool = chance.choice(_WORDS)
    spread = {
        "maxSkew": 1,
        "topologyKey": "topology.kubernetes.io/zone",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": app}},
    }
    options = {
        "nodeSelector": {"example.com/pool": pool},
        "tolerations": [{"key": "dedicated", "value": pool, "effect": "NoSchedule"}],
        "topologySpreadConstraints": [spread],
        "imagePullSecrets": [{"name": f"{pool}-registry"}],
    }
    return {name: value for name, value in options.items() if chance.random() < 0.3}


def _state(container: Json, place: int, since: str) -> Json:
    image = container["image"]
    return {
        "name": container["name"],
        "image": image,
        "imageID": f"{image.partition(':')[0]}@sha256:{_hex(random.Random(image), 64)}",
        "containerID": f"containerd://{MARKS[f'container{place}']}",
        "ready": True,
        "started": True,
        "restartCount": 0,
        "state": {"running": {"startedAt": since}},
    }


def _some(chance: random.Random, names: Any, most: int) -> list[str]:
    return chance.sample(names, chance.randint(0, most))


def _hex(chance: random.Random, digits: int) -> str:
    return f"{chance.getrandbits(4 * digits):0{digits}x}"
