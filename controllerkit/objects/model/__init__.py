"""Typed objects and their names, and their way to and from JSON."""
