"""The entry point of the shovel plugin."""

from leveret.plugin import Registry
from leveret.plugins.shovel.routes import add_routes
from leveret.plugins.shovel.service import ShovelService


def setup(registry: Registry) -> None:
    shovels = ShovelService()
    registry.on_start(shovels.prepare)
    registry.add_service(shovels.run)
    add_routes(registry, shovels)
