"""`controllerkit explain`."""

import click

from controllerkit._text import describe, printable
from controllerkit.errors import Error, Unreachable

_TIMEOUT_SECONDS = 10
_LARGEST_ANSWER = 16 * 2**20


@click.command("explain")
@click.argument("controller")
@click.argument("key", required=False)
@click.option(
    "--address",
    default="127.0.0.1:8080",
    show_default=True,
    metavar="HOST:PORT",
    help="The manager's `http` address, as seen from here.",
)
@click.option("--cluster", metavar="NAME", help="For a controller that runs in each of a fleet.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(
    controller: str, key: str | None, address: str, cluster: str | None, as_json: bool
) -> None:
    """Ask a running operator why an object is stuck.

    KEY is NAMESPACE/NAME. Without it, up to 100 keys that run, fail or wait are shown. The operator
    answers only localhost, so forward its port first, or run this in its Pod.

    \b
    Example:
      kubectl port-forward deployment/webapp-operator 8080 &
      controllerkit explain webapp shop/checkout
    """
    from http.client import HTTPConnection, HTTPException
    from urllib.parse import urlencode

    from controllerkit.manager import parse_address

    try:
        host, port = parse_address(address)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--address") from None
    asked = {"controller": controller} | ({} if key is None else {"key": key})
    asked |= {"cluster": cluster} if cluster else {}
    accept = "application/json" if as_json else "text/plain"
    connection = HTTPConnection(host or "127.0.0.1", port, timeout=_TIMEOUT_SECONDS)
    try:
        query = urlencode(asked, errors="replace")
        connection.request("GET", f"/explain?{query}", headers={"Accept": accept})
        reply = connection.getresponse()
        text = reply.read(_LARGEST_ANSWER).decode(errors="replace").rstrip("\n")
    except (OSError, HTTPException, UnicodeError) as error:
        raise Unreachable(
            f"no answer from {address} ({describe(error)}); the manager needs `http=`, "
            "and in a cluster a `kubectl port-forward` to that port"
        ) from None
    finally:
        connection.close()
    # Only the manager can judge a key: a plain reconciler's may be any text.
    if reply.status == 422:
        raise click.BadParameter(printable(text[:1000]), param_hint="KEY")
    if reply.status in (400, 403) or text.startswith("the event loop has been blocked"):
        raise Error(text[:1000])
    if reply.status != 200 or reply.headers.get_content_type() != accept:
        raise Error(f"{address} is not a controllerkit manager: it answered {reply.status}")
    click.echo("\n".join(map(printable, text.split("\n"))))
