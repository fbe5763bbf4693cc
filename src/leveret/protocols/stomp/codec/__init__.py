"""The STOMP wire format: frames, headers and destinations."""
