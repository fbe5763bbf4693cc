"""Decides which address a node advertises, and asks the other nodes for theirs.

A client connects again to the address that Metadata names. Behind a load balancer it reconnects
until Open advertises that address, so in a cluster a node must advertise the same one to everybody.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import NamedTuple

from leveret.broker.endpoint import Endpoint
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.plugin import Runtime
from leveret.plugin.peers import Peers
from leveret.runtime.future import Future

_TOPIC = "address"
_ANSWER_SECONDS = 2

_log = logging.getLogger("leveret.stream")


class Address(NamedTuple):
    host: str
    port: int


class Addresses:
    """The addresses at which stream clients can reach the nodes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._has_logged: set[bool] = set()  # For plain connections, and for those over TLS.
        if runtime.peers is not None:
            runtime.peers.handle(_TOPIC, bool, self._answer)

    def of_this_node(self, endpoint: Endpoint) -> Address:
        """Return the address to advertise to a client of this node."""
        is_tls = endpoint.tls is not None
        reached = Address(endpoint.host.removeprefix("::ffff:"), endpoint.port)
        if self._runtime.peers is not None:
            reached = self._listener(is_tls) or reached
        elif endpoint.tls is not None and endpoint.tls.server_name:
            reached = reached._replace(host=endpoint.tls.server_name)  # The certificate has it.
        address = self._with_settings(reached, is_tls)
        if not endpoint.is_loopback and is_tls not in self._has_logged:
            self._has_logged.add(is_tls)
            _log.info(
                "Told a stream client to connect to %r, port %d. If clients cannot reach that,"
                " set stream_advertised_%shost and stream_advertised_%sport.",
                *address,
                *["tls_" if is_tls else ""] * 2,
            )
        return address

    async def of_nodes(self, nodes: Iterable[str], endpoint: Endpoint) -> dict[str, Address]:
        """Return the addresses of those nodes that take clients now."""
        peers, own = self._runtime.peers, self.of_this_node(endpoint)
        answers: dict[str, Future[Address | None]] = {}
        addresses = {}
        for node in nodes:
            if peers is None or node == peers.name:
                addresses[node] = own
            else:
                answers[node] = Future()
                peers.spawn(self._ask(peers, node, endpoint, answers[node]))
        for node, answer in answers.items():
            if address := await answer:
                addresses[node] = address
        return addresses

    async def _ask(
        self, peers: Peers, node: str, endpoint: Endpoint, answer: Future[Address | None]
    ) -> None:
        """Ask a node for its address. If it has no such port, this node serves in its place."""
        address: Address | None = None
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                host, port = await peers.call(node, _TOPIC, endpoint.tls is not None, Address)
            address = Address(host, port) if port else self.of_this_node(endpoint)
        except RefusalError as refusal:
            if refusal.code == ReplyCode.NOT_IMPLEMENTED:
                address = self.of_this_node(endpoint)
        except TimeoutError:
            pass
        finally:
            answer.set_result(address)

    def _answer(self, _: str, is_tls: bool) -> Address:
        if self._broker.pause_reason is not None or self._broker.stopping:
            raise RefusalError(ReplyCode.CONNECTION_FORCED, "this node takes no clients now")
        listener = self._listener(is_tls)
        return Address("", 0) if listener is None else self._with_settings(listener, is_tls)

    def _listener(self, is_tls: bool) -> Address | None:
        found = self._runtime.listener_address("stream/ssl" if is_tls else "stream")
        return None if found is None else Address(*found)

    def _with_settings(self, default: Address, is_tls: bool) -> Address:
        options = self._broker.options
        if is_tls:
            host = options.stream_advertised_tls_host or options.stream_advertised_host
            return Address(host or default.host, options.stream_advertised_tls_port or default.port)
        host = "localhost" if default.host == "127.0.0.1" else default.host  # As clients expect.
        return Address(
            options.stream_advertised_host or host,
            options.stream_advertised_port or default.port,
        )
