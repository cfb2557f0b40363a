"""A module for each file format. Each gives a `Table` of cells, or `Traces` for an instrument's own format."""
