"""Keeps the values of Secrets out of the text that a run emits.

Each run, task and webhook request has its own `Secrets`. Reading or writing a Secret only notes a
reference there, and the first text that is emitted parses it. The values are not shared between
runs: one tenant's Secret would otherwise change, and so be guessable from, another's status.
"""

from controllerkit._masking.copies import may_hold_a_copy
from controllerkit._masking.finder import HIDDEN
from controllerkit._masking.known_secrets import (
    Secrets,
    begin_masking,
    current_secrets,
    mask,
    mask_error,
    mask_status,
    mask_value,
    masking,
    masking_objects,
    note_secret,
    share_secrets,
    text_of,
)
from controllerkit._masking.loggers import insert_processor, is_masking, mask_line

__all__ = [
    "HIDDEN",
    "Secrets",
    "begin_masking",
    "current_secrets",
    "insert_processor",
    "is_masking",
    "mask",
    "mask_error",
    "mask_line",
    "mask_status",
    "mask_value",
    "masking",
    "masking_objects",
    "may_hold_a_copy",
    "note_secret",
    "share_secrets",
    "text_of",
]
