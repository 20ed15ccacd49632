"""The clusters that a manager works on beside its own, and the controllers that run in each."""
