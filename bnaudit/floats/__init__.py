"""The floating-point formats, and rounding arrays to them."""
