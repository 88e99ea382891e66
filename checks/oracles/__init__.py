"""What `refops.oracle` does about the error of float64 itself."""
