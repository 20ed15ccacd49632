"""What the demo does to the cluster, and what it then expects to find there."""

import asyncio
import subprocess
import sys
from pathlib import Path

import structlog
from rich.console import Console

from controllerkit.cli.story import gitops, mirroring, webapp
from controllerkit.cli.story.gitops import Bundle, BundleSpec
from controllerkit.cli.story.mirroring import Sync, SyncSpec
from controllerkit.cli.story.narrator import Narrator
from controllerkit.cli.story.webapp import WebApp, WebAppSpec
from controllerkit.client import Client
from controllerkit.controller import Controller
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret, Service
from controllerkit.manager import Manager, per_kind
from controllerkit.objects import ObjectMeta
from controllerkit.testing import ControlPlane, FaultProxy, Kubelet, install

_NAMESPACE = "demo"
_MANIFESTS = {
    "menu.yaml": "{apiVersion: v1, kind: ConfigMap, metadata: {name: menu}, data: {soup: pea}}",
    "key.yaml": "{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {pin: demo}}",
}


def play(console: Console) -> None:
    """Tell the whole story, or raise `Error` at the first outcome that is wrong."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # The narrator tells it.
    narrator = Narrator(console)
    narrator.say(("Starting a real API server on loopback. Your own cluster is not used.", "dim"))
    with ControlPlane(controllers=True) as plane:
        narrator.say(("Each → is a reconcile: its key, what woke it, and what it did.", "dim"))
        asyncio.run(_acts(narrator, plane))
    done = f"All {narrator.checks} checks passed."
    narrator.say("\n", (done, "bold green"), (" The control plane is gone.", "dim"))


async def _acts(narrator: Narrator, plane: ControlPlane) -> None:
    async with plane.client(namespace=_NAMESPACE) as you, FaultProxy(plane) as proxy:
        await you.create(Namespace(metadata=ObjectMeta(name=_NAMESPACE)))
        await install(you, WebApp, Sync, Bundle)
        async with Kubelet(you, _NAMESPACE):
            await _run_a_web_app(narrator, you, proxy)
            await _plan_an_upgrade(narrator, you, plane.kubeconfig)
        # The control plane's folder is removed even if this process is killed.
        await _change_kinds(narrator, you, proxy, plane.kubeconfig.parent / "synced")
        await _keep_a_folder_applied(narrator, you, proxy, plane.kubeconfig.parent / "bundles")


async def _run_a_web_app(narrator: Narrator, you: Client, proxy: FaultProxy) -> None:
    narrator.act("An operator", "examples/webapp (a stand-in plays the kubelet: no container runs)")
    manager = webapp.manager(
        client=proxy.client(), namespaces=[_NAMESPACE], lease=None, http=None, metrics=None
    )

    async def reports(reason: str, ready: int) -> bool:
        app = await you.get(WebApp, "shop")
        status = app and app.status
        found = status and ([each.reason for each in status.conditions], status.ready_replicas)
        return found == ([reason], ready)

    async def has_no_service() -> bool:
        return await you.get(Service, "shop") is None

    async with narrator.following(manager):
        await narrator.step("Create a WebApp that names a Secret which does not exist yet")
        spec = WebAppSpec(image="shop:1", secret_name="keys", replicas=1, port=8000)
        await you.create(WebApp(metadata=ObjectMeta(name="shop"), spec=spec))
        claim = "its status says SecretMissing"
        await narrator.expect(claim, lambda: reports("SecretMissing", 0))

        await narrator.step("Create the Secret. The reconcile tried to read it, so that wakes it")
        await you.create(Secret(metadata=ObjectMeta(name="keys"), data={"TOKEN": b"demo"}))
        await narrator.expect("1 Pod is ready", lambda: reports("Reconciled", 1))

        await narrator.step("Delete its Service by hand")
        await you.delete(Service, "shop")
        await narrator.expect("the Service is back", lambda: you.get(Service, "shop"))

        await narrator.step("Ask for 2 replicas while the API server fails twice")
        proxy.answer(500, verb="patch", resource="deployments", times=2)
        await you.patch(WebApp, "shop", {"spec": {"replicas": 2}})
        await narrator.expect("2 Pods are ready", lambda: reports("Reconciled", 2))

        await narrator.step("Take the port out of the spec")
        await you.patch(WebApp, "shop", {"spec": {"port": None}})
        await narrator.expect("the Service is pruned", has_no_service)


async def _plan_an_upgrade(narrator: Narrator, you: Client, kubeconfig: Path) -> None:
    narrator.act(
        "An upgrade", "controllerkit plan (shows what new code would do, and does none of it)"
    )
    release = kubeconfig.parent / "next_release.py"
    old, new = 'Container(name="web", ', 'Container(name="web", image_pull_policy="Always", '
    release.write_text(Path(webapp.__file__).read_text("utf-8").replace(old, new), "utf-8")
    before = await you.get(Deployment, "shop")

    await narrator.step("Plan a release of that operator in which one default has changed")
    command = ["-m", "controllerkit", "plan", str(release), "--kubeconfig", str(kubeconfig)]
    done = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-B", *command], capture_output=True, encoding="utf-8"
    )
    for line in filter(None, (done.stdout + done.stderr).splitlines()[1:]):
        narrator.say("   ", line)
    narrator.check("it warns that both Pods would restart", "restarts 2 Pods" in done.stdout)
    after = await you.get(Deployment, "shop")
    narrator.check("the Deployment is as it was", before and after and after.spec == before.spec)


async def _change_kinds(narrator: Narrator, you: Client, proxy: FaultProxy, root: Path) -> None:
    narrator.act("Changing kinds", "examples/sync (copies the kinds that a Sync names to files)")
    engine = mirroring.Engine(mirroring.Files(root))
    manager = Manager(
        Controller(Sync, engine.reconcile, workers=1),
        builder=per_kind(lambda gvk: narrator.label(engine.controller_for(gvk), "write file")),
        name="sync",
        crds=[Sync],
        client=proxy.client(),
        namespaces=[_NAMESPACE],
    )
    await you.create(ConfigMap(metadata=ObjectMeta(name="settings"), data={"theme": "dark"}))
    config_maps, deployments = "v1/ConfigMap", "apps/v1/Deployment"

    async def has_files(*names: str) -> bool:
        return {path.name for path in root.glob("*/demo/*.json")} == set(names)

    async with narrator.following(manager):
        await narrator.step("Create a Sync that names ConfigMaps")
        spec = SyncSpec(kinds=[config_maps])
        await you.create(Sync(metadata=ObjectMeta(name="backup"), spec=spec))
        claim = "a ConfigMap controller runs, and wrote settings.json"
        await narrator.expect(claim, lambda: has_files("settings.json"))

        await narrator.step("Add Deployments to it while it runs")
        await you.patch(Sync, "backup", {"spec": {"kinds": [config_maps, deployments]}})
        claim = "a Deployment controller runs too, and wrote shop.json"
        await narrator.expect(claim, lambda: has_files("settings.json", "shop.json"))
        lists = proxy.sent(verb="list", resource="configmaps")
        narrator.check("ConfigMaps were not listed again", len(lists) == 1)

        await narrator.step("Delete the Sync")
        await you.delete(Sync, "backup")
        await narrator.expect("the files are gone", has_files)
        narrator.check("both controllers have stopped", [*manager.health().controllers] == ["sync"])


async def _keep_a_folder_applied(
    narrator: Narrator, you: Client, proxy: FaultProxy, root: Path
) -> None:
    narrator.act("A set of manifests", "examples/gitops (keeps a Bundle's folder applied)")
    (root / "cafe").mkdir(parents=True)
    for name, text in _MANIFESTS.items():
        (root / "cafe" / name).write_text(text)
    client = proxy.client(namespace=_NAMESPACE)
    manager = gitops.manager(
        root, client=client, namespaces=[_NAMESPACE], lease=None, http=None, metrics=None
    )
    bundles = manager.runnables[0]

    async def state_is(soup: str | None, *, has_key: bool) -> bool:
        menu, key = await you.get(ConfigMap, "menu"), await you.get(Secret, "key")
        return (menu and (menu.data or {}).get("soup"), key is not None) == (soup, has_key)

    async def watches_no_secrets() -> bool:
        return not proxy.open_watches(resource="secrets")

    async def has_no_bundle() -> bool:
        return await you.get(Bundle, "cafe") is None and await state_is(None, has_key=False)

    async with narrator.following(manager):
        await narrator.step("Create a Bundle whose folder holds a ConfigMap and a Secret")
        await you.create(Bundle(metadata=ObjectMeta(name="cafe"), spec=BundleSpec(folder="cafe")))
        await narrator.expect("both exist", lambda: state_is("pea", has_key=True))

        await narrator.step("Edit the ConfigMap by hand")
        await you.patch(ConfigMap, "menu", {"data": {"soup": "stone"}})
        await narrator.expect("the edit is undone", lambda: state_is("pea", has_key=True))

        await narrator.step("Delete the Secret's file")
        (root / "cafe" / "key.yaml").unlink()
        bundles.enqueue_all()  # Its resync would take up to 30 s.
        await narrator.expect("the Secret is pruned", lambda: state_is("pea", has_key=False))
        await narrator.expect("Secrets are no longer watched", watches_no_secrets)

        await narrator.step("Delete the Bundle")
        await you.delete(Bundle, "cafe")
        await narrator.expect("it is gone, with all its objects", has_no_bundle)
