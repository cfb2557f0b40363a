"""Whole networks, built from the parts in `patchloom.nn`."""
