"""The kinds that an operator defines: their classes, and a check of what is installed."""
