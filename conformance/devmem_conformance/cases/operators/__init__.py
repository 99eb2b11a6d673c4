"""Each operator against a NumPy rendering of its definition."""
