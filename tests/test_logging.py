import subprocess
import sys


def test_no_import_configures_logging():
    script = """
import importlib, logging, pkgutil, structlog, controllerkit
for found in pkgutil.iter_modules(controllerkit.__path__, "controllerkit."):
    if found.ispkg:
        importlib.import_module(found.name)
print(structlog.is_configured(), logging.getLogger().handlers)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False []\n"
