"""Model folders, checkpoints and caches: a config and NumPy arrays in, the same out."""
