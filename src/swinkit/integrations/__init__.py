"""swinkit's kernels inside other libraries' Swin models: `patch`, and `optimize` for such models."""
