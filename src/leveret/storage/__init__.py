"""The journal, segments and catalog: all that is kept on disk."""
