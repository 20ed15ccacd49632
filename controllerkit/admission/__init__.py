"""Validating and mutating admission webhooks, served over TLS."""

from controllerkit.admission._hooks import Deny, Mutator, Request, User, Validator
from controllerkit.admission._server import Webhooks

__all__ = ["Deny", "Mutator", "Request", "User", "Validator", "Webhooks"]
