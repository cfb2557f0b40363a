"""From windows of samples to features."""
