"""What a destructive request would remove: dry runs, and the refusal of what has grown since."""
