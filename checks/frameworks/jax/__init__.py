"""JAX: the adapter, its steps, and the device on which large truths are computed."""
