"""The STOMP 1.0, 1.1 and 1.2 server. docs/stomp.md describes what clients see."""
