"""From classes to OpenAPI schemas. Only a program that asks for a schema imports this."""

from controllerkit.objects.schema.builder import request_schema, root_schema
from controllerkit.objects.schema.nodes import as_json_schema, without_descriptions
from controllerkit.objects.schema.validation import violations

__all__ = ["as_json_schema", "request_schema", "root_schema", "violations", "without_descriptions"]
