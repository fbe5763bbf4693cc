"""What an operator can do with messages beyond the protocols: look, move and trace."""
