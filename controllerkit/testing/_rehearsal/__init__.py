"""`rehearse`: one run of the real controller, in a real manager, whose client has no server.

`_client` answers that client's requests from `_store`, a dict of objects, and `_merge` works out
what a patch or an apply means. Nothing above the client is replaced, so it cannot drift.
"""

from controllerkit.testing._rehearsal.rehearsal import Rehearsal, rehearse

__all__ = ["Rehearsal", "rehearse"]
