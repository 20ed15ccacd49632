"""Finalizers: adding them, knowing whose they are, and running their cleanups."""
