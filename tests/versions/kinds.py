"""A kind whose two versions differ in all the usual ways."""

from types import SimpleNamespace
from typing import Annotated

import controllerkit as ck
from controllerkit.admission import Converter

BY_NAME = ck.Schema(list_type="map", list_map_keys=["name"])


class OldPort(ck.Struct):
    name: str
    port: int


class OldSpec(ck.Struct):
    image: str
    schedule: str
    replicas: int = 1
    minutes: int | None = None
    args: list[str] = []
    ports: Annotated[list[OldPort], BY_NAME] = []
    legacy: str | None = None
    debug: str | None = None


class Port(OldPort):
    protocol: str = "TCP"
    weight: int | None = None


class Schedule(ck.Struct):
    minute: str
    hour: str


class Spec(ck.Struct):
    images: list[str]
    schedule: Schedule
    replicas: int = 1
    timeout: int | None = None
    timeout_unit: str | None = None
    args: list[str] = []
    ports: Annotated[list[Port], BY_NAME] = []
    zone: str | None = None
    owner: str | None = None
    policy: str = "Allow"


class OldStatus(ck.Struct):
    seen: str | None = None


class Status(OldStatus):
    by: str | None = None


def backup_kind(group, **old_keywords):
    class Old(ck.Resource, api_version=f"{group}/v1", kind="Backup", **old_keywords):
        spec: OldSpec
        status: OldStatus | None = None

    class Backup(ck.Resource, api_version=f"{group}/v2"):
        spec: Spec
        status: Status | None = None

    def up(old):
        spec = old.spec
        minute, hour = spec.schedule.split()
        return Backup(
            spec=Spec(
                images=[spec.image],
                schedule=Schedule(minute=minute, hour=hour),
                replicas=spec.replicas,
                timeout=spec.minutes,
                timeout_unit=None if spec.minutes is None else "m",
                args=spec.args,
                ports=[Port(name=each.name, port=each.port) for each in spec.ports],
            ),
            status=old.status and Status(seen=old.status.seen),
        )

    def down(new):
        spec = new.spec
        return Old(
            spec=OldSpec(
                image=spec.images[0],
                schedule=f"{spec.schedule.minute} {spec.schedule.hour}",
                replicas=spec.replicas,
                minutes=spec.timeout and spec.timeout // (60 if spec.timeout_unit == "s" else 1),
                args=spec.args,
                ports=[
                    OldPort(name=x.name, port=x.port) for x in spec.ports if x.protocol == "TCP"
                ],
            ),
            status=new.status and OldStatus(seen=new.status.seen),
        )

    def v1(name="a", metadata=(), **spec):
        spec = {"image": "tar", "schedule": "0 3"} | spec
        return body(Old, name, metadata, spec)

    def v2(name="a", metadata=(), **spec):
        spec = {"images": ["tar"], "schedule": {"minute": "0", "hour": "3"}} | spec
        return body(Backup, name, metadata, spec)

    def body(cls, name, metadata, spec):
        head = {"apiVersion": cls.api_version, "kind": "Backup"}
        return head | {"metadata": {"name": name, **dict(metadata)}, "spec": spec}

    return SimpleNamespace(
        Old=Old,
        New=Backup,
        up=up,
        down=down,
        v1=v1,
        v2=v2,
        converter=Converter(Old, Backup, up=up, down=down),
        name=f"backups.{group}",
        V1=f"{group}/v1/Backup",
        V2=f"{group}/v2/Backup",
    )
