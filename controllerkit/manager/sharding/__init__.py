"""Sharing the keys of controllers out among replicas."""
