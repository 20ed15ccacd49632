import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from kubernetes_asyncio import client as models

import controllerkit.objects as ck
from controllerkit import kinds
from controllerkit.errors import DecodeError
from controllerkit.kinds import lookup

POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "a", "namespace": "b", "creationTimestamp": "2025-01-01T00:00:00Z"},
    "spec": {"hostPID": False, "containers": [{"name": "c", "resources": {"limits": {"a": "1"}}}]},
}


def test_model_survives_decoding_and_encoding():
    pod = ck.decoder(models.V1Pod)(json.dumps(POD).encode())
    assert isinstance(pod.spec.containers[0], models.V1Container)
    assert ck.to_dict(pod) == POD
    assert ck.Key.of(pod) == ("b", "a")
    assert ck.metadata_of(pod).creation_timestamp == datetime(2025, 1, 1, tzinfo=UTC)


def test_model_gets_its_kind_and_microseconds_when_written():
    lease = models.V1Lease(spec=models.V1LeaseSpec(renew_time=datetime(2025, 1, 1, tzinfo=UTC)))
    assert ck.to_dict(lease) == {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "spec": {"renewTime": "2025-01-01T00:00:00.000000Z"},
    }


def test_ping_time_of_a_lease_candidate_has_microseconds():
    spec = ck.decoder(models.V1beta1LeaseCandidateSpec)(b'{"pingTime": "2025-01-01T00:00:00Z"}')
    assert ck.to_dict(spec) == {"pingTime": "2025-01-01T00:00:00.000000Z"}


def test_model_reads_without_the_fields_that_its_class_requires():
    event = ck.decoder(models.EventsV1Event)(b'{"eventTime": null}')
    assert (event.api_version, event.event_time) == ("events.k8s.io/v1", None)


def test_model_misfit_names_the_path():
    with pytest.raises(DecodeError, match=r"\$\.spec\.containers\[0\]\.name"):
        ck.decoder(models.V1Pod)(b'{"spec": {"containers": [{"name": 1}]}}')


def test_every_built_in_kind_has_a_model_of_the_same_gvk():
    classes = [cls for cls in vars(models).values() if "kind" in getattr(cls, "attribute_map", ())]
    built_in = {
        ck.gvk_of(cls)
        for module in pkgutil.walk_packages(kinds.__path__, "controllerkit.kinds.")
        for cls in vars(importlib.import_module(module.name)).values()
        if isinstance(cls, type) and ck.Resource in cls.__bases__ and lookup(cls)
    }
    found = set()
    for group, version, kind in built_in:
        for cls in classes:
            if cls.__name__.endswith(version.upper() + kind) and ck.gvk_of(cls).group == group:
                found.add(lookup(cls).gvk)
    assert found == built_in and len(found) > 50


def test_every_model_that_is_a_whole_object_resolves_to_the_group_of_its_path():
    paths = {}
    for name, api in vars(models).items():
        if re.search(r"V\d\w*Api$", name):
            source = inspect.getsource(sys.modules[api.__module__])
            created = (
                r'200: "(\w+)",[^/]*\'/apis?/([\w./]+?)/(?:namespaces/{namespace}/)?\w+\', \'POST'
            )
            paths |= dict(re.findall(created, source))
    assert len(paths) > 60
    subresources = {
        "V1Scale": "autoscaling/v1",
        "V1Eviction": "policy/v1",
        "AuthenticationV1TokenRequest": "authentication.k8s.io/v1",
        "V1ComponentStatus": "v1",
    }
    for name, api_version in (paths | subresources).items():
        gvk = ck.gvk_of(getattr(models, name))
        assert (gvk.api_version, name.endswith(gvk.kind)) == (api_version, True), name
    for cls in vars(models).values():
        fields = getattr(cls, "openapi_types", {})
        if fields.get("metadata") == "V1ObjectMeta" and "kind" in fields:
            # Discovery documents have metadata too, but are no objects.
            assert cls.__name__ in paths | subresources or "Discovery" in cls.__name__


@pytest.mark.parametrize(
    "cls", [models.V1Container, models.StorageV1TokenRequest, models.CoreV1ResourceClaim]
)
def test_nested_model_is_no_kind(cls):
    with pytest.raises(TypeError, match=cls.__name__):
        ck.gvk_of(cls)


def test_lookup_imports_neither_a_group_nor_the_models():
    program = (
        "import sys; from controllerkit.kinds import lookup; lookup('deploy');"
        "print([m for m in sys.modules if 'kubernetes_asyncio' in m or m.endswith('.v1')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
