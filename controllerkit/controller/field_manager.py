"""The field manager under which a controller writes, which is a stored format."""

_MOST_BYTES = 128


def field_manager_of(manager: str, controller: str) -> str:
    """Both names, cut to the length that the server accepts."""
    return f"{manager}/{controller}".encode()[:_MOST_BYTES].decode(errors="ignore")
