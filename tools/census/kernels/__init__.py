"""Which kernels `patch` runs in each family of models."""
