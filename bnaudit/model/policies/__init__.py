"""The ways of casting a whole model, their end-to-end errors, and the advice that follows."""
