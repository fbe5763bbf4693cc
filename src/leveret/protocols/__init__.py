"""The protocols that clients speak. Each turns bytes into calls on a broker session, and back."""
