"""What other channels and the calendar say about the targets."""
