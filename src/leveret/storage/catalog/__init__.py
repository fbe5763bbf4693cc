"""The SQLite database that holds the state as of the last checkpoint."""
