"""The members of a model, and the blend that combines them."""
