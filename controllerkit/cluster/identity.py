"""Telling whether two clients reach one cluster.

A URL proves nothing: a cluster may have several, and a gateway may serve many clusters at one.
"""

from collections.abc import Hashable

from controllerkit.client import Client
from controllerkit.client.http import Request

# API Priority and Fairness puts the UID of the request's priority level into each reply. Every
# user's probes share one level, so this names the cluster. Unlike the UID of `kube-system`, it
# takes no permission to read.
_PROBE = Request("GET", "/livez", retry=False, queued=False)
CLUSTER_HEADER = "x-kubernetes-pf-prioritylevel-uid"


class ClusterId:
    """What is known of the cluster behind a client. It does not keep that client alive."""

    def __init__(self, client: Client) -> None:
        self._route: Hashable = client.raw.session.route
        self._uid: str | None = None

    async def learn(self, client: Client) -> None:
        """Ask the server, unless it has answered before."""
        if self._uid is None:
            self._uid = (await client.raw.send(_PROBE)).headers.get(CLUSTER_HEADER, "")

    def matches(self, other: "ClusterId") -> bool:
        """Whether both are known to be the same cluster."""
        return self._route == other._route or (bool(self._uid) and self._uid == other._uid)
