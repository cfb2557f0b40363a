"""The live path: from a source's bytes or chunks to a model's rows, with a state that survives a restart."""
