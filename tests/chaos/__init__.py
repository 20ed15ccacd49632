"""A seeded chaos run against a real control plane: `python -m tests.chaos --help`."""
