"""Routes that publish, get, browse, move and cancel messages."""
