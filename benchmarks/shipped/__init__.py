"""Kernels that libraries ship, held to their references: as they are, and with model-written faults planted in them."""
