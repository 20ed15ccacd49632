"""A client for another thread's event loop, since a connection belongs to the loop that made it."""

import msgspec

from controllerkit.client._client import Client


def for_another_loop(client: Client) -> Client:
    """Return a client that has yet to connect, to the same server with the same credentials."""
    link = client.raw.link
    config = msgspec.structs.replace(link.config, credentials=link.config.credentials.twin())
    twin = Client(field_manager=client.raw.field_manager, timeout=link.timeout)
    twin.raw.link.redirect(lambda: config)
    return twin
