"""Long tasks that a reconcile keeps running for its key."""
