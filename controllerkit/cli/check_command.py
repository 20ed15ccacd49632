"""`controllerkit check`: finds an operator's bugs, with no test written."""

import sys
from pathlib import Path
from typing import Any

import click

from controllerkit.cli.common import console, note, progress, reported_errors, say, until_signalled


@click.command("check")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    required=True,
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="One step: manifests to apply. Give several, in order.",
)
@click.option(
    "--only", multiple=True, metavar="TRIAL", help="Run only this, as crash or crash:1:3."
)
@click.option("--skip", multiple=True, metavar="TRIAL", help="Leave this out.")
@click.option(
    "--ignore", multiple=True, metavar="KIND[/NAME][:FIELD]", help="Accept differences in this."
)
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Let the code call this host.")
@click.option("--seed", type=int, default=0, help="Chooses hash seeds and the order of variations.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=1800,
    show_default=True,
    metavar="SECONDS",
    help="Give up after this long, and list the trials that are left.",
)
@click.option("--kubernetes", metavar="VERSION", help="The Kubernetes version, such as 1.30.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    target: str,
    files: tuple[Path, ...],
    kubernetes: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Find an operator's bugs by disturbing it on a local control plane.

    Applies the steps and deletes their objects, first undisturbed, and then with crashes, lost
    replies, stale caches, edited children, second copies and other values. Reports each state that
    differs. Your own cluster is not used, and calls beyond loopback are stopped.

    \b
    Example:
      controllerkit check main.py -f create.yaml -f scale.yaml

    Exit codes: 0 nothing found, 1 findings, 2 it could not run or finish.
    """
    import asyncio

    import msgspec

    from controllerkit.testing._check import Options, lines_of, report_on

    report = None
    try:
        with reported_errors(), until_signalled(), progress() as show:
            options = Options(**given)
            repeat = "--only {}" + (f" --seed {options.seed}" if options.seed else "")
            checking = report_on(target, files, options, repeat, version=kubernetes, show=show)
            report = asyncio.run(checking)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    if report is None:
        note("A signal ended the check before it had a report.")
        sys.exit(2)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        out = console()
        for line in lines_of(report):
            say(out, line)
    sys.exit(1 if report.findings else 2 if report.skipped else 0)
