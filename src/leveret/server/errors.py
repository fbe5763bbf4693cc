class StartError(Exception):
    """One line that tells the operator what to put right."""


class StoppedWhileStartingError(Exception):
    """It was asked to stop while it waited to join a cluster."""
