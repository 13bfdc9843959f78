"""A model's audit as HTML and plots."""
