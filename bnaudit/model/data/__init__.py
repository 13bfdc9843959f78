"""The data that a model is run on: ready batches, image folders, tensor files or random input."""
