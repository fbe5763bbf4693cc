"""MQTT: bytes to broker calls and back."""
