"""YAML files, read to the values that kubectl reads."""
