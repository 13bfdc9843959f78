"""A defect as a user reads it: its root cause, smallest example, workaround and script."""
