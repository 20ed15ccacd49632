"""Comparing and merging the fields of objects, as JSON."""
