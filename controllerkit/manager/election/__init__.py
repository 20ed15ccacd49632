"""Leases, and the election of one leader among replicas."""
