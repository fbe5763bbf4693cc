from leveret.plugin import Registry


def setup(registry: Registry) -> None:
    """Adds nothing yet."""
