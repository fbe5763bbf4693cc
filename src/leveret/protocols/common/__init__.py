"""What every protocol needs between its socket and the broker: buffers, heartbeats, pacing."""
