"""The training protocol, its optimisation loop and its initial weights."""
