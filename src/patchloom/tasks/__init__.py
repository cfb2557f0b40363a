"""Models that a user fits, loads and scores."""
