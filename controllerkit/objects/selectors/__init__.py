"""Label and field selectors, and the options of a list."""
