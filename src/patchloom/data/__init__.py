"""Recordings, datasets, windows and splits. Nothing here imports torch."""
