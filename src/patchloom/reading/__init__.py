"""From files to recordings, one way: bytes, cells, header and rows, a role for each column, a clock, a Recording."""
