"""What the estimators of all jobs share."""
