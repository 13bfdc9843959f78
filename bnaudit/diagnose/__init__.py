"""From failing cases to root causes: conditions, proofs, examples and ways round. See docs/findings.md."""
