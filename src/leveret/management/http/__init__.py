"""HTTP itself: connections, routing, who may ask, and bodies in and out."""
