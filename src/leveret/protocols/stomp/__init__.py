"""STOMP: bytes to broker calls and back."""
