"""A work graph's peak memory on a GPU."""
