"""Generates `Resource` classes from CRD files or from a cluster's OpenAPI documents.

This package is internal. `__all__` lists what the layers above it use, and is no promise to users.
"""

from controllerkit.codegen._built_in import built_in_package
from controllerkit.codegen._classes import module_source
from controllerkit.codegen._cluster import read_built_in, read_cluster
from controllerkit.codegen._files import read_crds
from controllerkit.codegen._output import earlier_text, lost_names, write_generated
from controllerkit.codegen._selection import Selection
from controllerkit.codegen._source import Source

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
