import base64
import dataclasses
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import httpx
import pydantic
import pytest
from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.alias_generators import to_camel

import controllerkit as ck
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.kinds.core.v1 import Pod, ResourceRequirements, Secret
from controllerkit.objects import decoder
from controllerkit.testing import install
from tests.objects.annotations import struct


class Adam(BaseModel):
    name: Literal["adam"] = "adam"
    beta: float = 0.9


class Sgd(BaseModel):
    name: Literal["sgd"] = "sgd"
    momentum: float = 0.0


class Training(BaseModel, alias_generator=to_camel, populate_by_name=True):
    """What to train."""

    max_epochs: int = Field(3, ge=1, description="When to stop.")
    optimizer: Adam | Sgd = Field(Adam(), discriminator="name")
    """How to step."""
    token: pydantic.SecretStr | None = None
    data: pydantic.HttpUrl | None = None
    zones: set[str] = set()
    resources: ResourceRequirements | None = None
    start: datetime | None = None
    rate: float | None = None


class Progress(BaseModel):
    epoch: int = 0
    conditions: list[ck.Condition] = []


class Run(ck.Resource, api_version="pydantic.example.com/v1"):
    spec: Training
    priority: Annotated[int, ck.Schema(minimum=0, exclusive_minimum=True)] = 1
    status: Progress | None = None


def run(**spec):
    return Run(metadata=ck.ObjectMeta(name="a"), spec=Training(**spec))


async def test_a_model_is_stored_under_its_aliases_with_its_limits(kube_client):
    await install(kube_client, Run)
    resources = ResourceRequirements(limits={"cpu": ck.Quantity("500m")})
    sent = run(token="hunter2", data="https://a.example/b", zones=set("dcba"), resources=resources)
    assert (await kube_client.create(sent)).spec == sent.spec
    assert (await kube_client.get("runs.pydantic.example.com", "a"))["spec"] == {
        "maxEpochs": 3,
        "optimizer": {"name": "adam", "beta": 0.9},
        "token": "hunter2",
        "data": "https://a.example/b",
        "zones": ["a", "b", "c", "d"],
        "resources": {"limits": {"cpu": "500m"}},
    }
    switched = await kube_client.apply(run(optimizer=Sgd()), force=True)
    assert switched.spec.optimizer == Sgd()
    with pytest.raises(ck.Invalid, match="maxEpochs"):
        await kube_client.patch(Run, "a", {"spec": {"maxEpochs": 0}})


async def test_a_model_is_a_status_with_conditions(kube_client):
    await install(kube_client, Run)

    async def reconcile(key, ctx):
        async with ctx.status(await ctx.require(Run, key)) as status:
            status.epoch = 2
            ck.set_condition(status, "Ready", True, "Trained")

    assert ck.readiness(await kube_client.create(run())).reason == "NotObserved"
    controller = ck.Controller(Run, reconcile)
    async with ck.Manager(controller, client=kube_client, namespaces=[kube_client.namespace]):
        done = await ck.until(kube_client, Run, "a", ck.readiness, timeout=20)
    assert (done.status.epoch, done.status.conditions[0].observed_generation) == (2, 1)


def test_a_model_s_descriptions_are_in_the_crd():
    spec = ck.crd(Run)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    described = (spec, spec["properties"]["maxEpochs"], spec["properties"]["optimizer"])
    texts = [each["description"] for each in described]
    assert texts == ["What to train.", "When to stop.", "How to step."]


def test_an_error_inside_a_model_has_the_whole_path_and_no_value():
    with pytest.raises(ck.DecodeError, match=r"at `\$.spec.maxEpochs`$") as raised:
        ck.from_dict(Run, {"spec": {"maxEpochs": "hunter2"}})
    assert "hunter2" not in str(raised.value)
    newer = {"spec": {"resources": {"limit": {}}}}
    with pytest.raises(ck.DecodeError, match=r'resources\.limit`; did you mean "limits"'):
        ck.from_dict(Run, newer)
    assert decoder(Run)(ck.objects.encode(newer)).spec.resources == ResourceRequirements()


@pytest.mark.parametrize("spec", [{"start": datetime(2031, 1, 1)}, {"rate": float("nan")}])
def test_what_json_or_the_server_would_lose_is_not_written(spec):
    with pytest.raises(ValueError, match=r"time zone|cannot hold"):
        ck.to_dict(run(**spec))


class InLines(pydantic.Base64Encoder):
    """As pydantic's own before 2.10."""

    @classmethod
    def encode(cls, value):
        return base64.encodebytes(value)


class Limited(BaseModel, str_max_length=5):
    code: str = "a"
    long: str = Field("a", max_length=7)
    title: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=2)] = "ab"
    every: timedelta = timedelta(days=400, seconds=1.5)
    blob: Annotated[bytes, pydantic.EncodedBytes(InLines)] | None = None


class Stripped(BaseModel, str_strip_whitespace=True):
    name: str = Field("a", min_length=1)


class Form(ck.Resource, api_version="pydantic.example.com/v1"):
    spec: Limited
    more: Stripped | None = None


async def test_the_server_refuses_what_a_model_s_settings_would_not_read(kube_client):
    await install(kube_client, Form)
    blob = base64.b64encode(bytes(100)).decode()
    spec = Limited(long="1234567", every=-timedelta(hours=1), blob=blob)
    sent = Form(metadata=ck.ObjectMeta(name="a"), spec=spec)
    assert (await kube_client.create(sent)).spec == spec
    read = await kube_client.patch(Form, "a", {"spec": {"title": " a b ", "every": "P1DT2.5S"}})
    assert (read.spec.title, read.spec.every) == ("a b", timedelta(days=1, seconds=2.5))
    refused = [{"code": "123456"}, {"title": " a "}, *({"every": t} for t in ("5m", "P", "PT"))]
    for patch in [*({"spec": each} for each in refused), {"more": {"name": "\u2003"}}]:
        with pytest.raises(ck.Invalid):
            await kube_client.patch(Form, "a", patch)


class Priced(BaseModel):
    price: Decimal = Field(gt=0)


class Renamed(BaseModel):
    size: int = Field(serialization_alias="Size")


class Tree(BaseModel):
    children: list["Tree"] = []


class Arbitrary(BaseModel, arbitrary_types_allowed=True):
    lock: subprocess.Popen


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Renamed, ": .*Renamed.size is written as 'Size'"),
        (Priced, ".price: the server cannot check gt="),
        (Tree, r".children\[\]: Tree contains itself"),
        (Arbitrary, ".lock: Popen has no schema"),
        (Adam | Sgd, ": msgspec cannot read it"),
    ],
)
def test_a_model_without_a_schema_is_named(annotation, cause):
    kind = struct("Thing", {"spec": (annotation, ...)}, ck.Resource, api_version="a.example/v1")
    with pytest.raises(TypeError, match=f"spec{cause}"):
        ck.crd(kind)


def test_a_program_without_pydantic_never_imports_it():
    program = """
import sys, controllerkit as ck
from controllerkit.kinds.core.v1 import PodSpec
class A(ck.Resource, api_version="a.example/v1"):
    spec: PodSpec
ck.crd(A), ck.to_dict(ck.from_dict(A, {"spec": {}}))
assert not [name for name in sys.modules if "pydantic" in name.partition(".")[0]]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


app = FastAPI()


@app.post("/runs")
async def echo(run: Run) -> Run:
    return run


@app.post("/pods")
async def pods(pod: Pod) -> list[Pod]:
    return [pod]


@app.post("/secrets")
async def secrets(secret: Secret) -> dict[str, Any]:
    return {"size": len(secret.data["a"])}


@app.post("/definitions")
async def definitions(definition: CustomResourceDefinition) -> ck.ObjectMeta:
    return definition.metadata


SECRET = Secret(metadata=ck.ObjectMeta(generate_name="a-"), data={"a": b"\xff"})
MIXED = {"secrets": [SECRET], "cpu": ck.Quantity("500m")}


class Envelope(BaseModel):
    content: Any


@app.get("/unannotated")
async def unannotated():
    return MIXED


@app.get("/any")
async def anything() -> dict[str, Any]:
    return MIXED


@app.get("/model")
async def model():
    return Envelope(content=MIXED)


@pytest.fixture
async def web():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as web:
        yield web


async def test_our_classes_are_requests_and_responses(web):
    body = ck.to_dict(run(zones={"a"}))
    assert (await web.post("/runs", json=body)).json() == body
    spec = {"containers": [{"name": "a", "resources": {"limits": {"cpu": "1"}}}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    assert (await web.post("/pods", json=pod)).json() == [pod]
    assert (await web.post("/secrets", json={"data": {"a": "aGk="}})).json() == {"size": 2}
    name = (await web.post("/definitions", json=ck.crd(Run))).json()["name"]
    assert name == "runs.pydantic.example.com"


@pytest.mark.parametrize("path", ["/unannotated", "/any", "/model"])
async def test_a_response_is_kubernetes_json_however_it_is_annotated(web, path):
    body = (await web.get(path)).json()
    secret = {"metadata": {"generateName": "a-"}, "data": {"a": "/w=="}}
    secret |= {"apiVersion": "v1", "kind": "Secret"}
    assert body.get("content", body) == {"secrets": [secret], "cpu": "500m"}


def test_a_struct_is_no_dataclass_to_other_libraries():
    assert not dataclasses.is_dataclass(SECRET)


@pytest.mark.parametrize(
    ("body", "where", "cause"),
    [
        ({"spec": {"maxEpochs": 0}}, ["spec", "maxEpochs"], "greater than or equal to 1"),
        ({"spec": {}, "priority": 0}, ["priority"], "exclusive minimum 0"),
        ({"spec": {}, "priorty": 1}, ["priorty"], 'did you mean "priority"'),
        ({"spec": {}, "kind": "Pod"}, [], 'its kind is "Pod"'),
        ({}, [], "missing required field `spec`"),
        ([], [], "expected a dict"),
    ],
)
async def test_a_request_that_the_server_would_refuse_is_a_422(web, body, where, cause):
    reply = await web.post("/runs", json=body)
    [error] = reply.json()["detail"]
    assert (reply.status_code, error["loc"]) == (422, ["body", *where])
    assert cause in error["msg"]


def test_openapi_describes_our_classes():
    document = app.openapi()
    operation = document["paths"]["/runs"]["post"]
    for message in (operation["requestBody"], operation["responses"]["200"]):
        assert message["content"]["application/json"]["schema"]["$ref"].endswith("/Run")
    fields = document["components"]["schemas"]["Run"]["properties"]
    assert fields["priority"] == {"type": "integer", "exclusiveMinimum": 0, "default": 1}
    assert fields["spec"]["properties"]["maxEpochs"]["minimum"] == 1
    assert "uid" in fields["metadata"]["properties"]
