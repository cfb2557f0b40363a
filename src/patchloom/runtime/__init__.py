"""Running models: live streams and compiled graphs. It takes callables, never estimators."""
