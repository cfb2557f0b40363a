"""From columns of time to a clock, by one set of rules for every format and for live streams."""
