"""`controllerkit new`: a small project, from the files in `template/`."""

import shlex
from pathlib import Path

import click

from controllerkit.cli._common import console, say


@click.command("new")
@click.argument("name")
@click.option("--group", required=True, metavar="GROUP", help="The API group: shop.example.com.")
@click.option("--kind", required=True, metavar="KIND", help="The kind that it reconciles: WebApp.")
def command(name: str, group: str, kind: str) -> None:
    """Write an operator's project into the folder NAME.

    It has a typed kind, a reconcile with a child, a sample, tests and a Dockerfile. The folder may
    exist, but no file is overwritten.

    \b
    Example:
      controllerkit new shop-operator --group shop.example.com --kind Shop
    """
    from controllerkit.cli._new._names import check_names, package_of
    from controllerkit.cli._new._project import render, requirement, write

    check_names(name, group, kind)
    needed = requirement()
    files = render(name, group, kind, needed)
    write(Path(name), files)
    out = console()
    for path in files:
        say(out, (f"  {name}/", "dim"), str(path))
    say(out, "\n", (f"Wrote {name}", "bold green"), f", which depends on {needed}")
    if " @ " not in needed:
        say(out, "That name is not on the public index, so install it only from your own.")
    say(out, "\nNext:")
    for line in (
        f"cd {shlex.quote(name)}",
        "pytest",
        f"controllerkit dev {package_of(name)}.main -f sample.yaml",
    ):
        say(out, (f"  {line}", "bold"))
