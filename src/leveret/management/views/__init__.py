"""The JSON form of each kind of object. Every field is always present, with one type."""
