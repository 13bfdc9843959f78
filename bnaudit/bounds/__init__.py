"""A tolerance for every element, derived from the user's own reference by running error analysis.

`analysis` runs the reference, and keeps a `Bounded` for each tensor that it makes, by the rules in
`pointwise` and `reductions`. `judge` then holds a kernel's results to those.
"""
