"""kubectl's flags for choosing objects, and the `ListOptions` that they stand for."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from controllerkit.client import Client
    from controllerkit.objects import ListOptions

F = TypeVar("F", bound=Callable[..., Any])


def selection_options(command: F) -> F:
    """Add `-n`, `-A`, `-l` and `--field-selector`."""
    for option in (
        click.option("--field-selector", metavar="SELECTOR", help="Select by fields."),
        click.option("-l", "--selector", metavar="SELECTOR", help="Select by labels."),
        click.option("-A", "--all-namespaces", is_flag=True, help="Use every namespace."),
        click.option("-n", "--namespace", metavar="NAME", help="Use this namespace."),
    ):
        command = option(command)
    return command


def selected(given: Mapping[str, Any]) -> tuple["Client", "ListOptions"]:
    """The cluster and the objects that the connection and selection flags name.

    Raises `ValueError` for wrong usage. Without `-n` or `-A`, the namespace is the context's.
    """
    from controllerkit.client import Client
    from controllerkit.objects import FieldSelector, ListOptions, Selector

    namespace, everywhere = given["namespace"], given["all_namespaces"]
    if namespace and everywhere:
        raise ValueError("use --namespace or --all-namespaces, not both")
    options = ListOptions(
        namespace,
        labels=Selector.parse(given["selector"]),
        fields=FieldSelector.parse(given["field_selector"]),
    )
    client = Client(given["kubeconfig"], given["context"])
    return client, options.replace(namespace=None if everywhere else namespace or client.namespace)
