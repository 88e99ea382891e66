"""NumPy. It has values only."""
