"""A detector's scores and their pictures."""
