"""How the cost of each operation grows with its size."""
