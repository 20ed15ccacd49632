"""`controllerkit manifests`."""

import functools
import shlex
import sys
from contextlib import redirect_stdout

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
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--image", required=True, metavar="IMAGE", help="The operator's image.")
@click.option("-n", "--namespace", required=True, metavar="NAME", help="Where the operator runs.")
@click.option("--replicas", type=int, default=1, help="More than 1 needs a lease or shards.")
@click.option("--name", metavar="NAME", help="Names the objects. By default the manager's name.")
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="A kind for the builder.")
@click.option("--crd", "crds", multiple=True, metavar="KIND", help="A CRD besides those of crds=.")
@click.option("--no-crds", is_flag=True, help="Print no CRDs.")
@_pairs_option("-e", "--env", metavar="NAME=VALUE", help="An environment variable.")
@click.option("--env-from", multiple=True, metavar="SOURCE", help="secret/NAME or configmap/NAME.")
@_pairs_option("--requests", metavar="AMOUNTS", help="By default cpu=100m,memory=128Mi.")
@_pairs_option("--limits", metavar="AMOUNTS", help="Such as memory=1Gi. By default none.")
@click.option("--fleet", is_flag=True, help="Print what each cluster of the fleet needs instead.")
@click.option("-o", "--output", metavar="FOLDER", help="Write kustomizations, with CRDs apart.")
def command(
    target: str,
    words: tuple[str, ...],
    image: str,
    namespace: str,
    replicas: int,
    name: str | None,
    kinds: tuple[str, ...],
    crds: tuple[str, ...],
    no_crds: bool,
    env: dict[str, str],
    env_from: tuple[str, ...],
    requests: dict[str, str],
    limits: dict[str, str],
    fleet: bool,
    output: str | None,
) -> None:
    """Print an operator's CRDs, RBAC, Deployment and webhook configurations.

    It needs no cluster. The operator is found as by `controllerkit run`, and its manager needs a
    name. The CRDs are those of the manager's crds=. The container runs the image's own command,
    unless one follows `--`. --kind, --crd, --env and --env-from may be repeated.

    \b
    Example:
      controllerkit manifests main.py --image example.com/operator:1 -n operators > all.yaml
      controllerkit manifests main.py --image example.com/operator:1 -n operators -o deploy
    """
    import asyncio

    from controllerkit.cli._target import load_manager
    from controllerkit.manifests import generate

    if crds and no_crds:
        raise click.UsageError("give either --crd or --no-crds")
    if output in ("", "-", "yaml", "json"):
        raise click.UsageError("-o takes a folder, such as ./deploy; without it YAML is printed")
    # What the operator's code prints must not end up in the YAML.
    with redirect_stdout(sys.stderr):
        manager = load_manager(target)
        work = generate(
            manager,
            image=image,
            namespace=namespace,
            replicas=replicas,
            name=name,
            command=words,
            kinds=kinds,
            crds=crds if crds or no_crds else None,
            env=env,
            env_from=env_from,
            requests=requests,
            limits=limits,
            fleet=fleet,
        )
        try:
            manifests = asyncio.run(work)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
    for note in manifests.notes:
        click.echo(f"note: {printable(note)}", err=True)
    if output is None:
        click.echo(manifests.to_yaml(), nl=False)
    else:
        folders = (shlex.quote(str(folder)) for folder in manifests.write(output))
        steps = " && ".join(f"kubectl apply -k {folder}" for folder in folders)
        click.echo(printable(f"apply it with: {steps}"), err=True)
