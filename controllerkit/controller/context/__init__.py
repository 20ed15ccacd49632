"""What a reconcile can do in one run: tracked reads, children, status and Events."""
