"""From a change to a run and what follows it: keys, sources, workers and outcomes."""
