"""The built-in plugins that are not protocols."""
