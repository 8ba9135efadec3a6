"""The launches and the memory traffic of one training step on a GPU. These are counts, not times, and need no GPU."""
