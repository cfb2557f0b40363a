"""Where a live stream's bytes come from."""
