"""The demo's story.

`webapp.py`, `mirroring.py` and `gitops.py` are symbolic links to examples, and a wheel holds their
contents. So the demo runs the very code that users read, installed or not.
"""

from controllerkit.cli.story.acts import play

__all__ = ["play"]
