"""Generates `Resource` classes from CRD files or from a cluster's OpenAPI documents.

This package is internal. `__all__` lists what the layers above it use, and is no promise to users.

The classes do not carry a CRD's other versions, its conversion, `nullable`, `anyOf`, `oneOf`,
`allOf` or `not`, nor its constraints inside built-in classes. A property whose name holds a quote,
a backslash or a control character cannot be a field, so the object around it becomes a dict. Equal
schemas share a class: the eight full CRDs of Argo Workflows give 148.
"""

from controllerkit.codegen.built_in import built_in_package
from controllerkit.codegen.class_source import module_source
from controllerkit.codegen.from_cluster import read_built_in, read_cluster
from controllerkit.codegen.from_files import read_crds
from controllerkit.codegen.kind_source import Source
from controllerkit.codegen.output import earlier_text, lost_names, write_generated
from controllerkit.codegen.selection import Selection

__all__ = [
    "Selection",
    "Source",
    "built_in_package",
    "earlier_text",
    "lost_names",
    "module_source",
    "read_built_in",
    "read_cluster",
    "read_crds",
    "write_generated",
]
