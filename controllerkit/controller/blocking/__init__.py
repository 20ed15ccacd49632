"""Plain functions in threads, and their way back to the event loop."""
