"""Judging the batch-norm calls of a real run, as it goes. docs/watch.md describes it."""
