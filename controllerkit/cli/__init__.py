"""The `controllerkit` command. Each subcommand is the `command` of its own module."""

import importlib

import click

from controllerkit.cli.common import reported_errors

_COMMANDS = (
    "demo",
    "new",
    "dev",
    "check",
    "run",
    "plan",
    "cluster",
    "watch",
    "types",
    "manifests",
    "uninstall",
    "migrate",
    "explain",
    "mirror",
    "variant",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}_command").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        with reported_errors():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="controllerkit")
def main() -> None:
    """Build, run and inspect Kubernetes controllers.

    \b
    Example:
      controllerkit demo

    Exit codes: 0 done, 1 failed, 2 wrong usage, 130 interrupted.
    """
