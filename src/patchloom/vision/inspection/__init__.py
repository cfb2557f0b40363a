"""Finding defects from good photos alone."""
