"""Models that run on several ranks of `torch.distributed`, and a pool of processes to run them on."""
