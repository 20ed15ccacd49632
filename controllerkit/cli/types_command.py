"""`controllerkit types`: classes from CRD files or from a cluster."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from controllerkit._text import printable
from controllerkit.cli.common import connection_options
from controllerkit.errors import ConfigError

if TYPE_CHECKING:
    from controllerkit.codegen import Source

_SUFFIXES = (".yaml", ".yml", ".json")


def _contents(arguments: tuple[str, ...]) -> dict[str, bytes]:
    contents = {}
    try:
        for argument in arguments:
            path = Path(argument)
            if argument == "-":
                contents["standard input"] = sys.stdin.buffer.read()
            elif path.is_dir():
                found = sorted(each for each in path.iterdir() if each.suffix.lower() in _SUFFIXES)
                if not found:
                    raise ConfigError(f"the folder {argument} has no YAML or JSON file")
                contents |= {str(each): each.read_bytes() for each in found}
            else:
                contents[argument] = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    return contents


def _from_files(
    files: tuple[str, ...],
    versions: tuple[str, ...],
    groups: tuple[str, ...],
    kinds: tuple[str, ...],
) -> "Source":
    from controllerkit.codegen import Selection, read_crds

    try:
        return read_crds(_contents(files), versions=versions, selection=Selection(kinds, groups))
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None


async def _from_cluster(
    kubeconfig: str | None, context: str | None, groups: tuple[str, ...], kinds: tuple[str, ...]
) -> "Source":
    from controllerkit.client import Client
    from controllerkit.codegen import read_built_in, read_cluster

    async with Client(kubeconfig, context) as client:
        if not groups and not kinds:
            return await read_built_in(client)
        try:
            return await read_cluster(client, groups=groups, kinds=kinds)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--kind") from None


@click.command("types")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("-o", "--output", metavar="FILE", help="Write here, not to standard output.")
@click.option(
    "--version",
    "versions",
    metavar="NAME",
    multiple=True,
    help="A version of the files' CRDs. Default: the stored one.",
)
@click.option(
    "--kind", "kinds", metavar="KIND", multiple=True, help="A kind of the files or the cluster."
)
@click.option(
    "--group",
    "groups",
    metavar="GROUP[/VERSION]",
    multiple=True,
    help="All kinds of one API group, of the files or the cluster.",
)
@click.option("--all-optional", is_flag=True, help="Require no field, as partial applies need.")
@click.option(
    "--built-in",
    metavar="FOLDER",
    help="Regenerate controllerkit's own kinds package from the cluster.",
)
@connection_options
def command(
    files: tuple[str, ...],
    output: str | None,
    versions: tuple[str, ...],
    kinds: tuple[str, ...],
    groups: tuple[str, ...],
    all_optional: bool,
    built_in: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Generate typed classes from CRD files or from a cluster.

    A FILE is YAML or JSON, a folder of such files, or - for standard input.

    \b
    Examples:
      controllerkit types crds/ -o widgets.py
      controllerkit types install.yaml --kind Workflow -o workflows.py
      controllerkit types --group cert-manager.io -o certificates.py
    """
    import asyncio

    from controllerkit import codegen

    if bool(files or kinds or groups) == bool(built_in):
        raise click.UsageError("give either CRD files, --kind or --group, or else --built-in")
    if files and (kubeconfig or context):
        raise click.UsageError("--kubeconfig and --context choose a cluster, so give no files")
    if versions and not files:
        raise click.UsageError("--version goes with files; for a cluster use --group GROUP/VERSION")
    if built_in and (output or all_optional):
        raise click.UsageError("--built-in takes neither --output nor --all-optional")

    if files:
        source = _from_files(files, versions, groups, kinds)
    else:
        source = asyncio.run(_from_cluster(kubeconfig, context, groups, kinds))
    if built_in:
        package = codegen.built_in_package(source)
        codegen.write_generated({Path(built_in, name): text for name, text in package.items()})
        return
    earlier = "" if output in (None, "-") else codegen.earlier_text(Path(str(output)))
    text = codegen.module_source(source, earlier, all_optional=all_optional)
    for note in dict.fromkeys([*source.notes, *codegen.lost_names(earlier, text)]):
        click.echo(f"Note: {printable(note)}", err=True)
    if output in (None, "-"):
        # Bytes, since Python reads source as UTF-8 whatever the terminal's encoding is.
        click.echo(text.encode(), nl=False)
    else:
        codegen.write_generated({Path(str(output)): text})
