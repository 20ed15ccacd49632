import sys
import types

import pytest


@pytest.fixture
def load(monkeypatch):
    """Import generated source as a module."""

    def load(source):
        module = types.ModuleType("generated")
        monkeypatch.setitem(sys.modules, "generated", module)
        exec(compile(source.encode(), "generated.py", "exec"), vars(module))
        return module

    return load
