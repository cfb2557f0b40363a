"""Model folders, checkpoints and caches: a config and NumPy arrays in, the same out."""

MADE_BY = "patchloom.model"  # the key, in a Parquet file's metadata, of the identity of the model that wrote it
