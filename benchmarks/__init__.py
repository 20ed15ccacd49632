"""Benchmarks of controllerkit beside its peers: `python -m benchmarks --help`."""
