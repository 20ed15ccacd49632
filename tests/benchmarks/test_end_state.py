"""The check that every contender of `operator` has to pass."""

import pytest

import controllerkit as ck
from benchmarks import webapps
from benchmarks.model import Failed
from controllerkit.kinds.core.v1 import Secret
from controllerkit.objects import to_dict
from examples.webapp.main import WebApp, WebAppSpec, deployment_for, service_for


def end_state():
    spec = WebAppSpec(
        image=webapps.image("a"), secret_name="a", replicas=webapps.REPLICAS, port=webapps.PORT
    )
    app = WebApp(metadata=ck.ObjectMeta(name="a", uid="1"), spec=spec)
    secret = Secret(metadata=ck.ObjectMeta(name="a"))
    made = [to_dict(each) for each in (app, deployment_for(app, secret), service_for(app))]
    owner = {"apiVersion": "web.example.com/v1", "kind": "WebApp", "name": "a", "uid": "1"}
    for child in made[1:]:
        reference = {**owner, "controller": True, "blockOwnerDeletion": True}
        child["metadata"] |= {"generation": 2, "ownerReferences": [reference]}
    ready = {"type": "Ready", "status": "True", "reason": "Reconciled", "observedGeneration": 1}
    made[0]["status"] = {"readyReplicas": 2, "observedGeneration": 1, "conditions": [ready]}
    return made


def test_what_the_example_makes_passes():
    assert len(webapps.check_app(*end_state(), 2)) == 64


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((0, "status", "readyReplicas"), 0),
        ((0, "status", "conditions", 0, "status"), "False"),
        ((1, "metadata", "generation"), 3),
        ((1, "metadata", "ownerReferences"), []),
        ((1, "spec", "template", "metadata", "annotations"), {}),
        ((1, "spec", "template", "spec", "containers", 0, "envFrom"), None),
        ((2, "metadata", "ownerReferences", 0, "uid"), "2"),
        ((2, "spec", "ports", 0, "targetPort"), 80),
    ],
)
def test_a_part_that_is_missing_or_wrong_fails(path, value):
    place = made = end_state()
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    with pytest.raises(Failed, match=r"^a has"):
        webapps.check_app(*made, 2)
