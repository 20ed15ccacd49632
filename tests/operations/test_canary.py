"""A Secret's value goes through every kind of failure and log call, and comes out nowhere."""

import asyncio
import base64
import json
import os
import re
import sys
from pathlib import Path

import aiohttp

import controllerkit as ck
from controllerkit.admission import Deny, Validator
from controllerkit.admission._review import Admission
from controllerkit.kinds.core.v1 import Secret
from controllerkit.testing import eventually, install

CANARY = "yellowsongbird"
OPERATOR = Path(__file__).with_name("canary_operator.py")
KIND = "masking.example.com/v1/Canary"
WAITING = ["waits", "task"]
FAILING = ["cached", "dict", "model", "api", "listed", "applied", "created", "result"]
FAILING += ["job", "permanent", "process", "group", "cleanup"]
COMMAND = [sys.executable, "-m", "controllerkit"]


class CanaryStatus(ck.Struct):
    conditions: list[ck.Condition] = []


class Canary(ck.Resource, api_version="masking.example.com/v1", plural="canaries"):
    status: CanaryStatus | None = None


def leaks(text):
    """The lines that have even the start of a value, plain or in base64."""
    signs = CANARY[:9], base64.b64encode(CANARY[:9].encode()).decode()
    return [line[:300] for line in text.splitlines() if any(sign in line for sign in signs)]


async def test_a_secret_appears_in_nothing_that_an_operator_emits(
    control_plane, kube_client, tmp_path
):
    await install(kube_client, Canary)
    namespace, log = kube_client.namespace, tmp_path / "output"
    for name in {*WAITING, *FAILING, "thread", "service"} - {"applied", "created"}:
        data = {"k": f'{CANARY}"\\é {name}'.encode()}
        await kube_client.create(Secret(metadata=ck.ObjectMeta(name=name), data=data))
    for name in WAITING + FAILING:
        await kube_client.create(Canary(metadata=ck.ObjectMeta(name=name)))
    environment = {"KUBECONFIG": str(control_plane.kubeconfig), "NAMESPACE": namespace}
    with log.open("wb") as output:
        operator = await asyncio.create_subprocess_exec(
            *COMMAND,
            *("run", f"{OPERATOR}:operator", "--trace"),
            env=os.environ | environment | {"CANARY": CANARY},
            stdout=output,
            stderr=output,
        )

    async def logged(*texts):
        def missing():
            assert operator.returncode is None, log.read_text()[-3000:]
            return [text for text in texts if text not in log.read_text()]

        await eventually(lambda: not missing(), timeout=90)

    async def events():
        found = await kube_client.list("events.k8s.io/v1/Event", ck.ListOptions(namespace))
        return [each for each in found if each["regarding"]["kind"] == "Canary"]

    async def job_has_its_event():
        return any(each["reason"] == "Invalid" for each in await events())

    try:
        await logged(*(f"gave up on {name}:" for name in [*FAILING, "thread"]), "task failed")
        await kube_client.delete(Canary, "cleanup")
        await logged("in cleanup")
        await eventually(job_has_its_event, timeout=30)
        address = re.search(r"serving at (\S+)", log.read_text())[1]
        explain = await asyncio.create_subprocess_exec(
            *COMMAND, "explain", "canary", "--address", address, stdout=asyncio.subprocess.PIPE
        )
        seen = {"explain": (await explain.communicate())[0].decode()}
        async with aiohttp.ClientSession(f"http://{address}") as session:
            for path in ("/metrics", "/readyz", "/explain?controller=thread"):
                async with session.get(path) as reply:
                    seen[path] = await reply.text()
        canaries = await kube_client.list(KIND, ck.ListOptions(namespace))
        seen["status"] = json.dumps([each["status"] for each in canaries], indent=1)
        seen["events"] = json.dumps(await events(), indent=1)
    finally:
        if operator.returncode is None:
            operator.terminate()
        await operator.wait()
        for name in WAITING + FAILING:
            await kube_client.patch(Canary, name, {"metadata": {"finalizers": None}})
    seen["output"] = log.read_text()

    assert {place: found[:3] for place, text in seen.items() if (found := leaks(text))} == {}
    # The text around the values is still there.
    assert "last error  ValueError: (hidden)" in seen["explain"]
    assert "waits for   Waiting: (hidden)" in seen["explain"]
    for text in ("own structlog", "own logging (hidden)", '"exception.message": "(hidden)"', "✗"):
        assert text in seen["output"]
    job = next(each for each in canaries if each["metadata"]["name"] == "job")
    ready = next(each for each in job["status"]["conditions"] if each["type"] == "Ready")
    assert "field is immutable" in ready["message"] and "(hidden)" in ready["message"]


async def test_a_webhook_masks_the_secret_that_it_judges_in_its_denial_and_warnings():
    def judge(old, new, request):
        request.warnings.append(f"{new.data['k']} is weak")
        raise Deny(f"{new.data['k']} is too short")

    hook = Admission(Validator(Secret, judge), None)
    secret = Secret(metadata=ck.ObjectMeta(name="a"), data={"k": CANARY.encode()})
    request = {"uid": "1", "kind": {"version": "v1", "kind": "Secret"}, "operation": "CREATE"}
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    review["request"] = request | {"object": ck.to_dict(secret)}
    response = json.loads(await hook.answer(hook.parse(json.dumps(review).encode())))["response"]
    assert response["status"]["message"] == "b'(hidden)' is too short"
    assert response["warnings"] == ["b'(hidden)' is weak"]
