"""From files to recordings: bytes, cells, header and rows, a role for each column, a clock, then a Recording."""
