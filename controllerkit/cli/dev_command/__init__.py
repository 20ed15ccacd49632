"""`controllerkit dev`: an operator on a local control plane, started again at each save.

`dev_session` owns the control plane, and runs `operator` in a new process for each version of the
code, so that nothing of the old code survives. `source_files` tells it when.
"""

from pathlib import Path

import click


@click.command("dev")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Manifests to apply once, such as samples or another project's CRDs.",
)
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="A kind for the builder.")
@click.option("--kubernetes", metavar="VERSION", help="The Kubernetes version, such as 1.30.")
def command(
    target: str, files: tuple[Path, ...], kinds: tuple[str, ...], kubernetes: str | None
) -> None:
    """Run an operator on a local control plane, and restart it on each save.

    Installs its CRDs, registers its webhooks, gives it only its generated RBAC, and prints a line
    for each reconcile. Objects stay across restarts. A stand-in plays the kubelet, so no container
    runs. Your own cluster is not used, and Ctrl-C removes everything.

    \b
    Example:
      controllerkit dev main.py -f sample.yaml
    """
    from controllerkit._loading import check_file
    from controllerkit.cli.dev_command.dev_session import develop
    from controllerkit.objects import load_yaml
    from controllerkit.testing import ControlPlane

    try:
        plane = ControlPlane(True, kubernetes)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--kubernetes") from None
    check_file(target)
    objects = [obj for file in files for obj in load_yaml(file, recursive=False)]
    develop(plane, target, objects, kinds)
