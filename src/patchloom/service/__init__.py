"""`patchloom serve`: a model that other programs reach over HTTP."""
