from leveret.plugin import Registry
from leveret.shovel.routes import add_routes
from leveret.shovel.service import Shovels


def setup(registry: Registry) -> None:
    shovels = Shovels()
    registry.on_start(shovels.prepare)
    registry.add_service(shovels.run)
    add_routes(registry, shovels)
