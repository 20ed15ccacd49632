"""`controllerkit manifests`."""

import sys
from contextlib import redirect_stdout

import click

from controllerkit._text import printable
from controllerkit.errors import ConfigError


@click.command("manifests")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--image", required=True, metavar="IMAGE", help="The operator's image.")
@click.option("-n", "--namespace", required=True, metavar="NAME", help="Where the operator runs.")
@click.option("--replicas", type=int, default=1, help="More than 1 needs a lease or shards.")
@click.option("--name", metavar="NAME", help="Names the objects. By default the manager's name.")
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="A kind for the builder.")
@click.option("--crd", "crds", multiple=True, metavar="KIND", help="Print only these CRDs.")
@click.option("--no-crds", is_flag=True, help="Print no CRDs.")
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
) -> None:
    """Print an operator's CRDs, RBAC, Deployment and webhook configurations.

    It needs no cluster. The operator is named as for `controllerkit run`. The container runs the
    image's own command, unless one follows `--`. --kind and --crd may be repeated.

    \b
    Example:
      controllerkit manifests main.py --image example.com/operator:1 -n operators > all.yaml
    """
    import asyncio

    from controllerkit.cli._target import load_target
    from controllerkit.manager import Manager
    from controllerkit.manifests import generate

    if crds and no_crds:
        raise click.UsageError("give either --crd or --no-crds")
    # What the operator's code prints must not end up in the YAML.
    with redirect_stdout(sys.stderr):
        manager = load_target(target)
        if not isinstance(manager, Manager):
            raise ConfigError(
                f"{target} is a context manager, and entering it would start the operator; "
                "name the Manager, or a plain function that returns it"
            )
        work = generate(
            manager,
            image=image,
            namespace=namespace,
            replicas=replicas,
            name=name,
            command=words,
            kinds=kinds,
            crds=crds if crds or no_crds else None,
        )
        try:
            manifests = asyncio.run(work)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
    for note in manifests.notes:
        click.echo(f"note: {printable(note)}", err=True)
    click.echo(manifests.to_yaml(), nl=False)
