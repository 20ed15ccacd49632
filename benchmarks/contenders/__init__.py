"""The programs that are measured. Each is a process of its own, and imports only what it needs."""
