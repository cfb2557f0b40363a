"""What the commands do, as functions that work for every job."""
