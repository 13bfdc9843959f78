"""One step of a copy of the model, and where in the model each operator runs."""
