"""Models for photos."""
