"""Judging the normalisation calls of a real run, as it goes. docs/watch.md describes it."""
