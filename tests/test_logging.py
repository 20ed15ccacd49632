import json
import subprocess
import sys

from rich.pretty import pretty_repr

from controllerkit.client import ApiResource, Write, split_members
from controllerkit.client.http import Reply, Request
from controllerkit.controller.context.run_view import RunView
from controllerkit.objects import GVK, Key
from controllerkit.watch import EntryMaker


def test_no_import_configures_logging():
    script = """
import importlib, logging, pkgutil, structlog, controllerkit
for found in pkgutil.iter_modules(controllerkit.__path__, "controllerkit."):
    if found.ispkg:
        importlib.import_module(found.name)
print(structlog.is_configured(), logging.getLogger().handlers)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False []\n"


def test_what_carries_a_secret_does_not_show_it_among_a_tracebacks_locals():
    body = {"metadata": {"name": "a"}, "data": {"password": "hunter2"}}
    data = json.dumps(body).encode()
    secrets = ApiResource(GVK("", "v1", "Secret"), "secrets", True)
    carriers = [
        Write("create", secrets, Key("a", "a"), body),
        Request("POST", "/", (("Authorization", "hunter2"),), data),
        Reply(200, None, data, print),
        EntryMaker().make(split_members(data)),
        RunView(None, None, {"uid": body}),
    ]
    assert "hunter2" not in repr(carriers) + pretty_repr(carriers)
