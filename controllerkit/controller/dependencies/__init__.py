"""Which key read what, and which changes were its own writes."""
