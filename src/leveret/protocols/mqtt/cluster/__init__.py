"""MQTT across the nodes of a cluster. A single node imports none of this."""
