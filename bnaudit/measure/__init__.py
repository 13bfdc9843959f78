"""How much of an error is the kernel's fault. docs/how-it-works.md derives the measure."""
