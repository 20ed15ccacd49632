"""`controllerkit cluster`: a local control plane in the foreground."""

import shlex
import time

import click

from controllerkit.cli.common import until_signalled


@click.command("cluster")
@click.option("--kubernetes", metavar="VERSION", help="The Kubernetes version, such as 1.30.")
@click.option(
    "--controllers/--no-controllers",
    default=True,
    show_default=True,
    help="Run kube-controller-manager, for garbage collection, Deployments and Jobs.",
)
@click.argument("flags", nargs=-1, metavar="[-- API_SERVER_FLAGS]")
def command(kubernetes: str | None, controllers: bool, flags: tuple[str, ...]) -> None:
    """Run a local control plane until Ctrl-C.

    Prints the path of its kubeconfig once it is ready. It listens on loopback only, leaves your own
    kubeconfig alone, and keeps nothing when it ends.

    \b
    Example:
      controllerkit cluster
      controllerkit cluster --kubernetes 1.30 -- --watch-cache=false
    """
    from controllerkit.testing import ControlPlane

    try:
        plane = ControlPlane(controllers, kubernetes, api_server_flags=flags)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--kubernetes") from None
    click.echo("Starting a local control plane", err=True)
    with until_signalled(), plane:
        click.echo(plane.kubeconfig)
        lines = [f"export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}"]
        if plane.kubectl.exists():
            lines.append(f"{shlex.quote(str(plane.kubectl))} get namespaces")
        hint = "".join(f"\n  {line}" for line in lines)
        click.echo(f"Ready at {plane.server}. Ctrl-C ends it. In another terminal:{hint}", err=True)
        while True:
            plane.check_alive()
            time.sleep(0.5)
