"""The exchange type `x-consistent-hash`."""
