"""What the API shows of each object. Every field is always present, with one type."""
