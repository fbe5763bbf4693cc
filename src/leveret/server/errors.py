class StartError(Exception):
    """One line that tells the operator what to put right."""
