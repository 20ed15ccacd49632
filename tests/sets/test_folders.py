"""A folder that feeds a set never loses a manifest silently."""

import json

import pytest

import controllerkit as ck
from tests.sets.support import settings


def write(folder, *paths, encoding="utf-8"):
    for path in paths:
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings(file.stem)), encoding)


def read(folder, **options):
    return [obj["metadata"]["name"] for obj in ck.load_yaml(folder, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("moved", ["sub/b.yaml", "charts/db/templates/b.json", ".old/b.yml"])
def test_manifests_in_subfolders_need_a_choice(tmp_path, moved, encoding):
    write(tmp_path, "z.yaml", moved, encoding=encoding)
    with pytest.raises(ck.ConfigError, match=f"such as {moved}; pass recursive=True"):
        read(tmp_path)
    assert read(tmp_path, recursive=True) == ["b", "z"]
    assert read(tmp_path, recursive=False) == ["z"]


def test_subfolders_without_manifests_need_none(tmp_path):
    write(tmp_path, "a.yaml", "docs/b.txt", ".git/c.yaml")
    (tmp_path / "docs/values.yaml").write_text("replicas: 2")
    assert read(tmp_path) == ["a"]
    with pytest.raises(ck.DecodeError, match=r"values\.yaml:1: this is no Kubernetes object"):
        read(tmp_path, recursive=True)
    with pytest.raises(TypeError, match="recursive must be True or False"):
        read(tmp_path, recursive="no")


def test_a_mounted_config_map_and_a_circular_link_are_read_once(tmp_path):
    write(tmp_path, "..2026_01_01/a.yaml")
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "a.yaml").symlink_to("..data/a.yaml")
    (tmp_path / "again").symlink_to(".")
    assert read(tmp_path) == ["a"]
    write(tmp_path, "..2026_01_01/sub/b.yaml")
    (tmp_path / "sub").symlink_to("..data/sub")
    assert read(tmp_path, recursive=True) == ["a", "b"]
