"""Objects and their names: keys, typed kinds, selectors and CRDs. Nothing here does I/O."""

from controllerkit.objects._crd import crd
from controllerkit.objects._decode import decoder, metadata_of
from controllerkit.objects._encode import encode, to_dict
from controllerkit.objects._fields import (
    SELECTABLE,
    FieldRequirement,
    FieldSelector,
    selected_value,
)
from controllerkit.objects._keys import GVK, Key, as_key
from controllerkit.objects._labels import Requirement, Selector
from controllerkit.objects._meta import (
    Condition,
    LabelSelector,
    LabelSelectorRequirement,
    ManagedFieldsEntry,
    ObjectMeta,
    OwnerReference,
    set_condition,
)
from controllerkit.objects._options import ListOptions
from controllerkit.objects._quantity import Quantity
from controllerkit.objects._resource import (
    Kind,
    KindInfo,
    Resource,
    guess_plural,
    gvk_of,
    kind_info,
    kind_of,
    status_class,
)
from controllerkit.objects._schema import Column, MicroTime, Scale, Schema
from controllerkit.objects._struct import Struct, field
from controllerkit.objects._unknown import keep_unknown

__all__ = [
    "GVK",
    "SELECTABLE",
    "Column",
    "Condition",
    "FieldRequirement",
    "FieldSelector",
    "Key",
    "Kind",
    "KindInfo",
    "LabelSelector",
    "LabelSelectorRequirement",
    "ListOptions",
    "ManagedFieldsEntry",
    "MicroTime",
    "ObjectMeta",
    "OwnerReference",
    "Quantity",
    "Requirement",
    "Resource",
    "Scale",
    "Schema",
    "Selector",
    "Struct",
    "as_key",
    "crd",
    "decoder",
    "encode",
    "field",
    "guess_plural",
    "gvk_of",
    "keep_unknown",
    "kind_info",
    "kind_of",
    "metadata_of",
    "selected_value",
    "set_condition",
    "status_class",
    "to_dict",
]
