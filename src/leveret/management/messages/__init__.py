"""Publishing and getting over HTTP."""
