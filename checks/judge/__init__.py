"""Arrays in, verdict out."""
