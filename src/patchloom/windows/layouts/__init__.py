"""How recordings become windows of patches, bins or events."""
