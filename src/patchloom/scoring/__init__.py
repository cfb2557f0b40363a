"""Splits, scores, result tables and reports that every job shares."""
