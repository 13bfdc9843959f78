"""One call of a kernel: the recipe that stands for it, its strides, and its tensors."""
