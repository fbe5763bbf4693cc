"""Users, their passwords and their rights. Every protocol and the HTTP API come through here."""
