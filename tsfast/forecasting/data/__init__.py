"""Tables to model inputs: the time grid, time features, scaling and windows."""
