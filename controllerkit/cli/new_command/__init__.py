"""`controllerkit new`: a small project, from the files in `template/`."""

import shlex
from pathlib import Path

import click

from controllerkit.cli.common import console, note, say


@click.command("new")
@click.argument("name")
@click.option("--group", metavar="GROUP", help="The API group: shop.example.com.")
@click.option("--kind", metavar="KIND", help="The kind that it reconciles: WebApp.")
@click.option("--crd", metavar="FILE", help="Start from the CRD in this file, not a new kind.")
def command(name: str, group: str | None, kind: str | None, crd: str | None) -> None:
    """Write an operator's project into the folder NAME.

    It has a typed kind, a reconcile with a child, a sample, tests and a Dockerfile. The folder may
    exist, but no file is overwritten. Give --group and --kind, or else --crd, with --kind if the
    file has several CRDs.

    \b
    Examples:
      controllerkit new shop-operator --group shop.example.com --kind Shop
      controllerkit new redis-operator --crd redis.yaml
    """
    from controllerkit.cli.new_command.existing import ExistingKind
    from controllerkit.cli.new_command.names import check_kind, check_name, package_of
    from controllerkit.cli.new_command.project import render, requirement, write

    check_name(name)
    existing = None
    if crd is not None and group is None:
        existing = ExistingKind(crd, kind)
        group, kind = existing.gvk.group, existing.gvk.kind
    elif crd is None and group is not None and kind is not None:
        check_kind(group, kind)
    else:
        raise click.UsageError("give either --group and --kind, or --crd")
    needed = requirement()
    files = render(name, group, kind, needed, existing)
    write(Path(name), files)
    out = console()
    for path in files:
        say(out, (f"  {name}/", "dim"), str(path))
    say(out, "\n", (f"Wrote {name}", "bold green"), f", which depends on {needed}")
    if " @ " not in needed:
        say(out, "That name is not on the public index, so install it only from your own.")
    for text in existing.notes if existing else ():
        note(f"note: {text}")
    given = "-f crd.yaml -f sample.yaml" if existing else "-f sample.yaml"
    say(out, "\nNext:")
    for line in (
        f"cd {shlex.quote(name)}",
        "pytest",
        f"controllerkit dev {package_of(name)}.main {given}",
    ):
        say(out, (f"  {line}", "bold"))
