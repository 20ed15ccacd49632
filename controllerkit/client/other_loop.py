"""A client for another thread's event loop, since a connection belongs to the loop that made it."""

import msgspec

from controllerkit.client.client import Client


def for_another_loop(client: Client) -> Client:
    """Return an unconnected client for the same server, with the same credentials."""
    session = client.raw.session
    credentials = session.config.credentials.for_another_loop()
    config = msgspec.structs.replace(session.config, credentials=credentials)
    other = Client(field_manager=client.raw.field_manager, timeout=session.timeout)
    other.raw.session.redirect(lambda: config)
    return other
