"""Recordings, clocks, units and windows. Nothing here needs torch."""
