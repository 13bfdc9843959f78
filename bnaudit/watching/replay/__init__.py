"""Making a watched call again, on a copy of its layer, as it was or with a change."""
