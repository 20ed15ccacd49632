"""The plugin as a user's project meets it: found by its entry point, with no conftest."""

import pytest


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return pytester


def test_fixtures_work_in_strict_mode_with_a_control_plane_for_each_worker(project, control_plane):
    project.makepyfile("""
        import os, pathlib, pytest

        @pytest.mark.asyncio
        @pytest.mark.parametrize("odd", ["Ünï/çode_" * 10, ""])
        async def test_it(control_plane, kube_client, kube_namespace, odd):
            assert kube_client.namespace == kube_namespace
            assert await kube_client.list("v1/ConfigMap", options(kube_namespace)) == []
            worker = os.environ["PYTEST_XDIST_WORKER"]
            pathlib.Path(f"{worker}.server").write_text(control_plane.server)

        def options(namespace):
            from controllerkit.objects import ListOptions
            return ListOptions(namespace=namespace)
    """)
    project.runpytest_subprocess("-n2", "--asyncio-mode=strict").assert_outcomes(passed=2)
    assert len({path.read_text() for path in project.path.glob("*.server")}) == 2


def test_plugin_imports_nothing_and_survives_without_the_extra(project, monkeypatch):
    project.makepyfile(
        without_extra="""
            import sys
            sys.modules.update(pytest_asyncio=None, cryptography=None)
        """,
        test_it="""
            import sys

            def test_unrelated():
                assert "controllerkit_pytest" in sys.modules
                assert not {"controllerkit", "aiohttp"} & set(sys.modules)

            def test_client(kube_client): ...

            def test_control_plane(control_plane): ...
        """,
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    result = project.runpytest_subprocess("-p", "without_extra", "-p", "controllerkit")
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["kube_client needs pytest-asyncio*", "*needs cryptography*extra*"])


async def test_client_defaults_to_a_namespace_named_after_the_test(kube_client, kube_namespace):
    made = await kube_client.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}
    )
    assert made["metadata"]["namespace"] == kube_namespace
    assert kube_namespace.startswith("test-client-defaults")
