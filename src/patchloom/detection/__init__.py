"""Anomaly detection on recordings."""
