"""Objects, permissions and a scripted source for the tests of this layer."""

import asyncio
import json
import uuid

import controllerkit as ck
from controllerkit.client import Page, WatchEvent
from controllerkit.watch import Cache, CacheOptions, running

MAPS = "v1/ConfigMap"
HOLD = "example.com/hold"


def config_map(name, labels=None, finalizers=None, namespace=None, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels, "finalizers": finalizers}
    metadata = {key: value for key, value in metadata.items() if value}
    if labels is None:
        metadata["labels"] = {"ours": "yes"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def ours(client):
    """Leaves out the ConfigMap that kube-controller-manager puts into each namespace."""
    return ck.ListOptions(client.namespace, labels="ours")


async def create_all(client, objects):
    slots = asyncio.Semaphore(8)

    async def create(obj):
        async with slots:
            return await client.create(obj)

    return await asyncio.gather(*map(create, objects))


async def set_data(client, name, **data):
    return await client.patch(MAPS, name, {"data": data})


async def release(client, name):
    return await client.patch(MAPS, name, {"metadata": {"finalizers": None}})


async def new_namespace(client):
    body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "watch-"}}
    return (await client.create(body))["metadata"]["name"]


def names(objects):
    return [ck.Key.of(obj).name for obj in objects]


def versions(objects):
    return {obj["metadata"]["name"]: obj["metadata"]["resourceVersion"] for obj in objects}


def summary(change):
    return str(change.type), change.key.name, change.object.get("data", {}).get("n")


def listen(informer):
    """A list that fills with the summaries of all later changes."""
    heard = []
    informer.subscribe(lambda change: change.initial or heard.append(summary(change)))
    return heard


def full_lists(proxy, resource="configmaps"):
    """First pages of whole lists, without the probes of one item that follow a reconnection."""
    sent = proxy.sent(verb="list", resource=resource)
    return [
        r for r in sent if r.query.get("limit") not in (None, "1") and "continue" not in r.query
    ]


def is_full_list(request):
    return request.verb == "list" and request.query.get("limit") not in (None, "1")


class Widgets:
    """A custom kind in a group of its own, whose objects may hold anything."""

    def __init__(self):
        self.group = f"w{uuid.uuid4().hex[:10]}.example.com"
        self.api_version = f"{self.group}/v1"
        self.kind = f"{self.api_version}/Widget"

    def crd(self, scope="Namespaced"):
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"widgets.{self.group}"},
            "spec": {
                "group": self.group,
                "scope": scope,
                "names": {"plural": "widgets", "kind": "Widget"},
                "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
            },
        }

    def __call__(self, name, **spec):
        metadata = {"name": name}
        return {
            "apiVersion": self.api_version,
            "kind": "Widget",
            "metadata": metadata,
            "spec": spec,
        }

    async def create_nested(self, client, name, depth):
        """No Python encoder goes this deep, so the body is spelled out."""
        nested = '{"a":' * depth + "1" + "}" * depth
        body = json.dumps(self(name, nested="HERE")).replace('"HERE"', nested)
        path = f"/apis/{self.api_version}/namespaces/{client.namespace}/widgets"
        await client.raw.request("POST", path, body=body.encode())

    async def uninstall(self, client):
        await ck.delete_and_wait(client, self.crd(), timeout=30)


async def allow(client, user, *verbs):
    """Let `user` do exactly this to the ConfigMaps of the client's namespace."""
    group = "rbac.authorization.k8s.io"
    common = {"apiVersion": f"{group}/v1", "metadata": {"name": user}}
    rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", *verbs]}]
    await client.apply({**common, "kind": "Role", "rules": rules})
    await client.apply(
        {
            **common,
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": group, "kind": "Role", "name": user},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
        }
    )
    for verb in ("list", "watch"):
        asked = {"namespace": client.namespace, "verb": verb, "resource": "configmaps"}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "metadata": {},
            "spec": {"user": user, "resourceAttributes": asked},
        }
        while (await client.create(review))["status"]["allowed"] != (verb in verbs):
            await asyncio.sleep(0.01)


class Script:
    """A source in memory, as a user might write one, with knobs for time and failure."""

    def __init__(self):
        self.version = 1
        self.objects = {}
        self.log = []
        self.calls = []
        self.list_seconds = 0
        self.error = None
        self.lagging = False
        self._cuts = 0
        self._news = asyncio.Event()

    def put(self, name, **data):
        obj = self.objects[name] = self._stamped(config_map(name, namespace="ns", **data))
        self._record("MODIFIED", obj)
        return obj

    def delete(self, name):
        self._record("DELETED", self._stamped(self.objects.pop(name)))

    def catch_up(self):
        self.lagging = False
        self._news.set()

    def cut(self):
        self._cuts += 1
        self._news.set()

    def times_of(self, verb):
        return [time for time, called in self.calls if called == verb]

    async def list(self, options):
        self._called("probe" if options.limit == 1 else "list")
        page = Page(list(self.objects.values()), str(self.version), None)
        await asyncio.sleep(self.list_seconds)
        return page

    async def watch(self, options):
        self._called("watch")
        position, cuts = int(options.resource_version), self._cuts
        while cuts == self._cuts:
            due = [] if self.lagging else [each for each in self.log if each[0] > position]
            if due:
                position, event = due[0]
                yield event
            else:
                self._news.clear()
                await self._news.wait()
        raise ConnectionResetError

    def _called(self, verb):
        self.calls.append((asyncio.get_running_loop().time(), verb))
        if self.error is not None:
            raise self.error

    def _stamped(self, obj):
        self.version += 1
        stamp = {"resourceVersion": str(self.version), "uid": obj["metadata"]["name"]}
        return {**obj, "metadata": {**obj["metadata"], **stamp}}

    def _record(self, type_, obj):
        self.log.append((self.version, WatchEvent(type_, obj)))
        self._news.set()


def cache_of(source, kind=MAPS, namespaces=None, **options):
    return running(Cache(source, CacheOptions(kind, **options), namespaces=namespaces))
