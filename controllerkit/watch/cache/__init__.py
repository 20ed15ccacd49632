"""The cache of one kind, and the pool in which a manager shares its caches."""
