"""Objects and their names: keys, typed kinds, selectors, CRDs and YAML. None needs a cluster.

This package is internal, with one exception. Modules that `controllerkit types` wrote import it as
`ck`, so the names that they use, such as `MicroTime`, must stay here for good.
"""

from controllerkit.objects.child_names import child_name
from controllerkit.objects.custom_resources import (
    CONVERSION_PATH,
    check_versions,
    crd,
    crd_name,
    webhook_address,
)
from controllerkit.objects.fields.apply_body import apply_body, without_string_data
from controllerkit.objects.fields.diff import (
    FieldPath,
    are_conditions,
    changed_paths,
    json_patch,
    json_pointer,
    merge_patch,
    within_body,
    within_json_patch,
)
from controllerkit.objects.fields.list_keys import MERGE_KEYS, NAMING_KEYS, item_key
from controllerkit.objects.fields.unknown import item_origins, keep_unknown, overlay
from controllerkit.objects.model.annotations import Column, MicroTime, Scale, Schema
from controllerkit.objects.model.conditions import (
    Condition,
    ConditionEdits,
    check_conditions,
    set_condition,
)
from controllerkit.objects.model.decode import decoder, from_dict, metadata_of
from controllerkit.objects.model.encode import encode, to_dict, to_json
from controllerkit.objects.model.keys import GVK, Key, as_key
from controllerkit.objects.model.kinds import Kind, KindInfo, gvk_of, kind_info, kind_of
from controllerkit.objects.model.lineage import classes_of
from controllerkit.objects.model.meta import (
    LabelSelector,
    LabelSelectorRequirement,
    ObjectMeta,
    OwnerReference,
)
from controllerkit.objects.model.pydantic_hooks import add_hooks
from controllerkit.objects.model.quantity import (
    CONTAINER_RESOURCES,
    Quantity,
    is_container_resource,
)
from controllerkit.objects.model.resource import Resource, guess_plural, status_class
from controllerkit.objects.model.shape import Shape, layout_of, narrowed, parts_of, shape_of
from controllerkit.objects.model.struct import Struct, field
from controllerkit.objects.readiness_rules import Readiness, readiness
from controllerkit.objects.selectors.field_selector import SELECTABLE, FieldSelector, selected_value
from controllerkit.objects.selectors.label_selector import Selector
from controllerkit.objects.selectors.list_options import (
    ALL_NAMESPACES,
    AllNamespaces,
    ListOptions,
    has_blank_namespace,
    refuse_blank_namespace,
)
from controllerkit.objects.yaml.files import read_at_most
from controllerkit.objects.yaml.manifests import load_yaml, origins_of, read_objects
from controllerkit.objects.yaml.scalars import first_document
from controllerkit.objects.yaml.yaml_nodes import YamlError, YamlNode, as_text, yaml_nodes

add_hooks()

__all__ = [
    "ALL_NAMESPACES",
    "CONTAINER_RESOURCES",
    "CONVERSION_PATH",
    "GVK",
    "MERGE_KEYS",
    "NAMING_KEYS",
    "SELECTABLE",
    "AllNamespaces",
    "Column",
    "Condition",
    "ConditionEdits",
    "FieldPath",
    "FieldSelector",
    "Key",
    "Kind",
    "KindInfo",
    "LabelSelector",
    "LabelSelectorRequirement",
    "ListOptions",
    "MicroTime",
    "ObjectMeta",
    "OwnerReference",
    "Quantity",
    "Readiness",
    "Resource",
    "Scale",
    "Schema",
    "Selector",
    "Shape",
    "Struct",
    "YamlError",
    "YamlNode",
    "apply_body",
    "are_conditions",
    "as_key",
    "as_text",
    "changed_paths",
    "check_conditions",
    "check_versions",
    "child_name",
    "classes_of",
    "crd",
    "crd_name",
    "decoder",
    "encode",
    "field",
    "first_document",
    "from_dict",
    "guess_plural",
    "gvk_of",
    "has_blank_namespace",
    "is_container_resource",
    "item_key",
    "item_origins",
    "json_patch",
    "json_pointer",
    "keep_unknown",
    "kind_info",
    "kind_of",
    "layout_of",
    "load_yaml",
    "merge_patch",
    "metadata_of",
    "narrowed",
    "origins_of",
    "overlay",
    "parts_of",
    "read_at_most",
    "read_objects",
    "readiness",
    "refuse_blank_namespace",
    "selected_value",
    "set_condition",
    "shape_of",
    "status_class",
    "to_dict",
    "to_json",
    "webhook_address",
    "within_body",
    "within_json_patch",
    "without_string_data",
    "yaml_nodes",
]
