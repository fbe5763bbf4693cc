"""Starts the MQTT plugin in a simulated broker."""

from leveret.cluster.overview import watch_working_nodes
from leveret.protocols.mqtt import plugin
from leveret.server.network.client_socket import ServedProtocol
from leveret.server.plugins.peers import PluginPeers


def serve_mqtt(process):
    connect = plugin.start(plugin.Settings(), _Runtime(process))
    return ServedProtocol("mqtt", lambda _broker, link: connect(link))


class _Runtime:
    """What MQTT needs of a plugin's `Runtime`. Any fault of the plugin fails the run."""

    def __init__(self, process):
        self._process = process
        self.broker = process.broker
        self.peers = PluginPeers(
            process.cluster.members,
            "mqtt",
            scheduler=process.scheduler,
            faults=self,
            guard=process.guard,
            spawn=process.loop.create_task,
        )

    async def wait(self, future):
        await self._process.wait(future)
        self.broker.scheduler.read_clock()

    def on_nodes_changed(self, callback):
        watch_working_nodes(self._process.cluster.members, callback)

    def report(self, _activity, error):
        self._process.fail(error)
