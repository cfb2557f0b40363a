"""Running models fast. Takes modules and callables, never estimators."""
