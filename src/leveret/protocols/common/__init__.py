"""What every protocol needs between its socket and the broker."""
