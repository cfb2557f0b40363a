"""What a detector watches besides level and shape: relations, cycles and snapshots."""
