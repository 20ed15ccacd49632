"""`controllerkit demo`."""

import click

from controllerkit.cli.common import console


@click.command("demo")
def command() -> None:
    """Watch three operators at work on a local control plane.

    Starts etcd and a real API server on loopback, shows the reconciles as they happen, checks each
    outcome, and removes everything. Your own cluster and kubeconfig are not used. The first run
    downloads the control plane. Exits with 1 if an outcome is wrong.

    \b
    Example:
      controllerkit demo
    """
    from controllerkit.cli.story import play

    play(console())
