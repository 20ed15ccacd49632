"""The demo's story.

`_webapp.py` and `_sync.py` are symbolic links to two of the examples, and a wheel holds their
contents. So the demo runs the very code that users read, installed or not.
"""

from controllerkit.cli._story._acts import play

__all__ = ["play"]
