"""Auditing the normalisation layers of a real network, on its own activations."""
