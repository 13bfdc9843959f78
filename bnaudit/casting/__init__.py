"""Casting a model with some of it in fp32, and running copies of it while the original stays as it was."""
