"""Which nodes there are, which of them answer, and whether this one may serve."""
