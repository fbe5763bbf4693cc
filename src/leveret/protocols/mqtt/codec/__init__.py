"""The MQTT wire format, and the mapping of its topics and properties to the broker's."""
