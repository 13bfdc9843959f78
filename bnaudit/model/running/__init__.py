"""Running copies of a user's model in any format, while the original stays as it was."""
