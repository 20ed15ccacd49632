"""Validating, mutating and conversion webhooks, served over TLS."""

from controllerkit.admission._converter import Converter
from controllerkit.admission._hooks import Deny, Mutator, Request, User, Validator
from controllerkit.admission._webhooks import Webhooks

__all__ = ["Converter", "Deny", "Mutator", "Request", "User", "Validator", "Webhooks"]
