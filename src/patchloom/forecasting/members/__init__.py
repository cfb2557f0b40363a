"""The methods that a forecaster blends."""
