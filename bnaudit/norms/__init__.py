"""What a normalisation is: the five ops, their outputs, and the names that people give their tensors."""
