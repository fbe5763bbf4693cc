"""Routes for queues, exchanges and bindings, and for the clients that use them."""
