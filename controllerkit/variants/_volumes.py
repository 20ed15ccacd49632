"""Keeps a variant from writing to its source's data, unless its file says so. No I/O is done."""

from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.variants._variant_errors import VariantError

# Each Pod has its own of these. Any other type, also one that Kubernetes adds, may be shared.
_OWN = (
    "configMap",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "gitRepo",
    "image",
    "projected",
    "secret",
)
_HOLDS_NO_DATA = ("Socket", "CharDevice")
_NO_FOLDER = ("File", "FileOrCreate", "BlockDevice")


def settle_volumes(source: str, pod: Json, containers: list[Json], choice: str | None) -> list[str]:
    """Apply the file's choice to the Pod's writable volumes, and return the warnings."""
    mounts = [each for container in containers for each in container.get("volumeMounts", ())]
    devices = {each["name"] for c in containers for each in c.get("volumeDevices", ())}
    warnings = []
    for volume in pod.get("volumes", ()):
        name = volume.get("name")
        kind = next((key for key in volume if key != "name"), "emptyDir")
        terms = volume.get(kind) or {}
        if kind in _OWN or terms.get("readOnly") or terms.get("type") in _HOLDS_NO_DATA:
            continue
        read_only = [mount.get("readOnly") for mount in mounts if mount["name"] == name]
        if read_only and all(read_only) and name not in devices:
            continue
        what = f"the {kind} volume {name}"
        if kind == "persistentVolumeClaim":
            what = f"the PersistentVolumeClaim {terms['claimName']}"
        if choice is None:
            raise VariantError(
                printable(
                    f"Deployment {source} writes to {what}, and two writers can corrupt its data; "
                    'add "volumes: empty" to the file to give the variant an empty folder instead, '
                    'or "volumes: shared" to let both write'
                )
            )
        if choice == "shared":
            warnings.append(f"the variant also writes to {what}")
        elif name in devices or terms.get("type") in _NO_FOLDER:
            cause = f"Deployment {source} uses {what} as a device or a file"
            raise VariantError(printable(f'{cause}, and "volumes: empty" gives only folders'))
        else:
            del volume[kind]
            volume["emptyDir"] = {}
    return warnings
