"""PyTorch, and through it Triton and CUDA extensions."""
