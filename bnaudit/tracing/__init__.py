"""Seeing which operators a model runs, in which module, and on which tensors."""
