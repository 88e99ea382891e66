"""Black boxes: references of NumPy, SciPy, mpmath or plain Python, which can only be called."""
