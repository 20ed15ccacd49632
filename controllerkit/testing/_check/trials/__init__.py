"""The disturbances. Each function gives the trials of one, for the steps of a baseline."""
