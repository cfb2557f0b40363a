"""From photos to patch tokens, a bank of good ones, and scores."""
