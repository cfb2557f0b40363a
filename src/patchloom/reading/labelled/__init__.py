"""Recordings and photos with their labels and groups."""
