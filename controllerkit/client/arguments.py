"""Checks the arguments of a client's calls, before anything is sent."""

from typing import Any

from controllerkit.client.raw import PATCH_TYPES
from controllerkit.objects import ListOptions, to_dict


def check_manager(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"field_manager must be text, not {type(name).__name__}")
    if not (name.isprintable() and 0 < len(name.encode()) <= 128):
        raise ValueError(f"field_manager must be 1 to 128 printable bytes, not {name!r}")
    return name


def check_options(options: ListOptions | None) -> ListOptions:
    if not isinstance(options, ListOptions | None):
        raise TypeError(f"options must be a ListOptions, not {type(options).__name__}")
    return ListOptions() if options is None else options


def patch_body(body: Any, patch_type: str) -> Any:
    if patch_type not in PATCH_TYPES:
        raise ValueError(f'type must be "merge", "json" or "strategic", not {patch_type!r}')
    if isinstance(body, str | bytes) or isinstance(body, list | tuple) != (patch_type == "json"):
        shape = "a list of operations" if patch_type == "json" else "a mapping"
        raise TypeError(f"a {patch_type} patch is {shape}, not {type(body).__name__}")
    return [to_dict(step) for step in body] if patch_type == "json" else to_dict(body)


def is_of_status(patch: Any) -> bool:
    """Whether a patch changes the status, and nothing else."""
    if isinstance(patch, dict):
        return patch.keys() == {"status"}
    paths = [str(step.get("path")) for step in patch if step.get("op") != "test"]
    return bool(paths) and all(f"{path}/".startswith("/status/") for path in paths)
