"""CuPy and raw CUDA kernels. They have values only."""
