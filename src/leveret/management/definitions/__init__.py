"""Parsing and storing single definitions, for both the routes and the import of files."""
