"""A connection of a run over the stream protocol."""

import time
from collections import deque
from struct import pack

from leveret import __version__
from leveret.cli.perf.connections import ConnectionPool
from leveret.client.errors import ClientError, ReplyTimeoutError, describe_os_error
from leveret.client.perf.fast_path import OutputBuffer
from leveret.client.perf.stream_load import StreamParser
from leveret.client.sockets import Address
from leveret.message.table import MalformedError, to_bytes
from leveret.protocols.stream.codec import keys
from leveret.protocols.stream.codec.codes import Code, FrameError
from leveret.protocols.stream.codec.fields import Fields, frame, properties, request, string

_FRAME_BYTES_MAX = 1 << 20
_CODE_NAMES = {code.value: code.name for code in Code}


class StreamConnection:
    """Logs in and makes requests. Messages and confirms take the compiled path of `parser`."""

    def __init__(self, pool: ConnectionPool, address: Address, name: str) -> None:
        self._pool = pool
        self.address = address
        self.output = OutputBuffer(pool.dirty_buffers)
        self.parser = StreamParser()
        self.frame_bytes_max = _FRAME_BYTES_MAX
        self.is_connected = True
        self.awaited = 0  # How many responses are outstanding.
        self._correlation_id = 0
        self._responses: deque[Fields] = deque()
        self._socket = pool.add(address.connect(pool.timeout_s), self)
        pool.add_connection(self.output, self)
        own = {"connection_name": name, "product": "leveret perf", "version": __version__}
        answer = self.call("greet it", keys.PEER_PROPERTIES, properties(own))
        self.server_properties = answer.properties()
        self._log_in()

    def send_request(self, key: int, content: bytes = b"") -> None:
        self._correlation_id += 1
        self.awaited += 1
        self.output.writer().write(request(key, self._correlation_id, content))

    def take_response(self, purpose: str) -> Fields:
        """Wait for the oldest response, and return its fields after the code, if that is OK."""
        deadline = time.monotonic() + self._pool.timeout_s
        while not self._responses:
            if not self.is_connected:
                raise ClientError(f"lost {self.address}")
            if time.monotonic() > deadline:
                raise ReplyTimeoutError(
                    f"{self.address} did not answer in {self._pool.timeout_s:g} s"
                )
            self._pool.check_interrupt()
            self._pool.poll()
        fields = self._responses.popleft()
        if (code := fields.unsigned(2)) != Code.OK:
            raise ClientError(f"cannot {purpose} at {self.address}: {_describe(code)}", code)
        return fields

    def call(self, purpose: str, key: int, content: bytes = b"") -> Fields:
        self.send_request(key, content)
        return self.take_response(purpose)

    def flush(self) -> None:
        self.output.flush()
        if self.is_connected:
            self._socket.writelines(self.output.chunks)
        self.output.chunks.clear()

    def abort(self) -> None:
        if self.is_connected:
            self.is_connected = False
            self._socket.abort()

    # Called by the socket

    def data_received(self, data: bytes) -> None:
        try:
            for other in self.parser.feed(data, time.monotonic_ns()):
                if self.is_connected:
                    self._on_frame(Fields(other))
        except (MalformedError, IndexError, FrameError):
            self._fail("it does not speak the stream protocol, or has sent a damaged chunk")

    def pause_writing(self) -> None:
        self.output.is_backed_up = True

    def resume_writing(self) -> None:
        self.output.is_backed_up = False

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(describe_os_error(exc) if exc else "it hung up")

    def on_tick(self, now_ns: int) -> None:
        """Do nothing, since the run asks for no heartbeats: it has a timeout of its own."""

    def _log_in(self) -> None:
        uri = self.address.uri
        secret = to_bytes(f"\0{uri.user}\0{uri.password}")
        self.call("log in", keys.SASL_HANDSHAKE)
        self.call(
            "log in", keys.SASL_AUTHENTICATE, string("PLAIN") + pack(">I", len(secret)) + secret
        )
        self.take_response("log in")  # Tune.
        self.call(f"open the virtual host {uri.vhost!r}", keys.OPEN, string(uri.vhost))

    def _on_frame(self, fields: Fields) -> None:
        key, _version = fields.unsigned(2), fields.unsigned(2)
        if key == keys.TUNE:
            self.frame_bytes_max = min(fields.unsigned(4) or _FRAME_BYTES_MAX, _FRAME_BYTES_MAX)
            self.output.writer().write(frame(key, pack(">II", self.frame_bytes_max, 0)))
            self._responses.append(Fields(pack(">H", Code.OK)))
        elif key == keys.METADATA_UPDATE:
            self._fail("its stream has been deleted, or has another leader")
        elif key == keys.CLOSE:
            _correlation_id, code = fields.unsigned(4), fields.unsigned(2)
            self._fail(f"the broker closed it with {_describe(code)}: {fields.string()}")
        elif key & keys.RESPONSE and key != keys.RESPONSE | keys.CREDIT:
            fields.unsigned(4)  # Responses come in the order of their requests.
            self.awaited -= 1
            self._responses.append(fields)
            if key == keys.RESPONSE | keys.CLOSE:
                self.abort()

    def _fail(self, problem: str) -> None:
        self.abort()
        if not self._responses:  # Otherwise that has the cause, such as a refused login.
            self._pool.error = self._pool.error or ClientError(f"lost {self.address}: {problem}")


def _describe(code: int) -> str:
    return _CODE_NAMES.get(code, f"code {code}").replace("_", " ").lower()
