"""`controllerkit plan` of `examples/webapp`, as it ships or with a change to every Pod template."""

import contextlib
import io

from benchmarks.contenders import probe
from controllerkit.cli import main as command_line
from examples.webapp import main


def manager():
    settings, deployment_for = probe.settings(), main.deployment_for

    def changed(app, secret):
        deployment = deployment_for(app, secret)
        deployment.spec.template.spec.containers[0].image_pull_policy = "Always"
        return deployment

    if settings["changed"]:
        main.deployment_for = changed
    return main.manager(namespaces=[settings["namespace"]])


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            command_line(["plan", "benchmarks.contenders.ck_plan:manager"])
        except SystemExit as ended:
            code = ended.code
    probe.report("done", code=code, summary=output.getvalue().splitlines()[-1:])
