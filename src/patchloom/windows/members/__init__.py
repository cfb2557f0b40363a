"""The members of a classifier or a regressor."""
