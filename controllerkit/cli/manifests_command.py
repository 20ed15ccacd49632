"""`controllerkit manifests`."""

import functools
import os
import shlex
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from controllerkit._text import printable


def _pairs(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """A variable's value may hold commas. Amounts may be joined by them, as for kubectl."""
    words = given if option.name == "env" else [word for each in given for word in each.split(",")]
    pairs = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise click.BadParameter(printable(f'expected NAME=VALUE, but "{word}" has no "="'))
        pairs[name.strip()] = value if option.name == "env" else value.strip()
    return pairs


_pairs_option = functools.partial(click.option, multiple=True, callback=_pairs)


@click.command("manifests")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--image", required=True, metavar="IMAGE", help="The operator's image.")
@click.option("-n", "--namespace", metavar="NAME", help="Where it runs. Required without --helm.")
@click.option(
    "--watch-namespace",
    "watched",
    multiple=True,
    metavar="NAMES",
    help="Replaces the manager's namespaces, and the roles follow. * means all.",
)
@click.option("--replicas", type=int, default=1, help="More than 1 needs a lease or shards.")
@click.option("--name", metavar="NAME", help="Names the objects. By default the manager's name.")
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="A kind for the builder.")
@click.option("--crd", "crds", multiple=True, metavar="KIND", help="A CRD besides those of crds=.")
@click.option("--no-crds", is_flag=True, help="Print no CRDs.")
@_pairs_option("-e", "--env", metavar="NAME=VALUE", help="An environment variable.")
@click.option("--env-from", multiple=True, metavar="SOURCE", help="secret/NAME or configmap/NAME.")
@_pairs_option("--requests", metavar="AMOUNTS", help="By default cpu=100m,memory=128Mi.")
@_pairs_option("--limits", metavar="AMOUNTS", help="Such as memory=1Gi. By default none.")
@click.option("--monitoring", is_flag=True, help="Add a ServiceMonitor, alerts and a dashboard.")
@click.option("--fleet", is_flag=True, help="Print what each cluster of the fleet needs instead.")
@click.option("-o", "--output", metavar="FOLDER", help="Write kustomizations, with CRDs apart.")
@click.option("--helm", is_flag=True, help="Write a Helm chart to the folder instead.")
def command(
    target: str,
    namespace: str | None,
    crds: tuple[str, ...],
    no_crds: bool,
    watched: tuple[str, ...],
    output: str | None,
    helm: bool,
    **options: Any,
) -> None:
    """Print an operator's CRDs, RBAC, Deployment and webhook configurations.

    It needs no cluster. The operator is found as by `controllerkit run`, and its manager needs a
    name. The CRDs are those of the manager's crds=. The container runs the image's own command,
    unless one follows `--`. --kind, --crd, --env and --env-from may be repeated.

    \b
    Example:
      controllerkit manifests main.py --image example.com/operator:1 -n operators > all.yaml
      controllerkit manifests main.py --image example.com/operator:1 -n operators -o deploy
      controllerkit manifests main.py --image example.com/operator:1 --helm -o chart
    """
    import asyncio

    from controllerkit._loading import load_manager
    from controllerkit.manifests import Chart, Manifests, generate, generate_chart
    from controllerkit.objects import ALL_NAMESPACES

    if crds and no_crds:
        raise click.UsageError("give either --crd or --no-crds")
    if output in ("", "-", "yaml", "json"):
        raise click.UsageError("-o takes a folder, such as ./deploy; without it YAML is printed")
    if helm and output is None:
        raise click.UsageError("--helm needs a folder to write to, as in -o chart")
    if namespace is None and not helm:
        raise click.MissingParameter(param_hint="'-n' / '--namespace'", param_type="option")
    options["crds"] = crds if crds or no_crds else None
    names = [name.strip() for each in watched for name in each.split(",")]
    options["watch_namespaces"] = ALL_NAMESPACES if names == ["*"] else names or None
    made: Chart | Manifests
    # What the operator's code prints must not end up in the YAML.
    with redirect_stdout(sys.stderr):
        manager = load_manager(target)
        try:
            if helm:
                made = asyncio.run(generate_chart(manager, **options))
            else:
                made = asyncio.run(generate(manager, namespace=namespace or "", **options))
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
    for note in made.notes:
        click.echo(f"note: {printable(note)}", err=True)
    if isinstance(made, Chart):
        made.write(folder := os.path.join(".", output or ""))
        words = ["helm", "upgrade", "--install", made.name, folder, "-n", namespace or made.name]
        click.echo(printable(f"install it with: {shlex.join(words)} --create-namespace"), err=True)
    elif output is None:
        click.echo(made.to_yaml(), nl=False)
    else:
        folders = (shlex.quote(str(folder)) for folder in made.write(output))
        steps = " && ".join(f"kubectl apply -k {folder}" for folder in folders)
        click.echo(printable(f"apply it with: {steps}"), err=True)
