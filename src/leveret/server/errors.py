"""The reasons why a node does not start."""


class StartError(Exception):
    """The node cannot start. The text is one line that tells the operator what to put right."""


class StoppedWhileStartingError(Exception):
    """The node was asked to stop while it waited to join a cluster."""
