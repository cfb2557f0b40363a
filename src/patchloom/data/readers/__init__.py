"""From files to recordings and datasets: a module for each format or layout."""
