"""Judging one captured batch-norm call: what the format costs it, and what each kernel does."""
