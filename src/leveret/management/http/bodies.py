"""Reads a request's body and writes its response, with limits on size and time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from leveret.management.errors import ApiError, Problem, bad_request
from leveret.management.http import routing
from leveret.management.http.sockets import PEER_TIMEOUT_SECONDS, has_peer
from leveret.management.json_codec import from_json, to_json

_CHUNK_BYTES = 64 << 10
HEADERS = {
    "Server": "Leveret",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@contextlib.asynccontextmanager
async def request_body(
    request: web.BaseRequest, route: routing.Route, large_bodies: asyncio.Semaphore
) -> AsyncIterator[list[object]]:
    """Read and decode the body, and yield the handler's extra arguments: the body, or none.

    A large body holds the semaphore until the block ends.
    """
    shape, size = route.body_type(), request.content_length
    if shape is None:
        yield []
        return
    if size is not None and size > route.body_bytes_max:
        raise _too_large(route)
    may_be_large = route.body_bytes_max > routing.BODY_BYTES_MAX and (
        size is None or size > routing.BODY_BYTES_MAX
    )
    async with large_bodies if may_be_large else contextlib.nullcontext():
        text = await _read(request, route)
        yield [routing.Upload(text) if shape is routing.Upload else from_json(text or b"{}", shape)]


async def _read(request: web.BaseRequest, route: routing.Route) -> bytearray:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    text = bytearray()
    try:
        async with asyncio.timeout(PEER_TIMEOUT_SECONDS):
            is_form = (
                route.body_type() is routing.Upload
                and request.content_type == "multipart/form-data"
            )
            read = await _file_field(request) if is_form else request.content.read
            while chunk := await read(_CHUNK_BYTES):
                text += chunk
                if len(text) > route.body_bytes_max:
                    raise _too_large(route)
    except TimeoutError:
        raise ApiError(408, Problem("request_timeout", "The body came too slowly")) from None
    # aiohttp reports a broken form in all these ways.
    except (HttpProcessingError, web.RequestPayloadError, ValueError, AssertionError, KeyError):
        raise bad_request("the body is malformed") from None
    return text


async def _file_field(request: web.BaseRequest) -> Callable[[int], Awaitable[bytes]]:
    form = await request.multipart()
    while (part := await form.next()) is not None:
        if isinstance(part, BodyPartReader) and part.name == "file":
            return part.read_chunk
    raise bad_request("the form has no field named 'file'")


def _too_large(route: routing.Route) -> ApiError:
    reason = f"the body may have {route.body_bytes_max} bytes"
    error = ApiError(413, Problem("payload_too_large", reason))
    return error.because("too_long", bytes_max=route.body_bytes_max)


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    headers = HEADERS | (headers or {})
    return web.Response(
        status=status, body=to_json(value), content_type=routing.JSON, headers=headers
    )


def empty_response(stored: routing.WriteResult | None) -> web.Response:
    location = {"Location": stored.location} if stored and stored.location else {}
    return web.Response(status=201 if stored and stored.is_new else 204, headers=HEADERS | location)


def redirection(location: str) -> web.Response:
    return web.Response(status=302, headers=HEADERS | {"Location": location})


async def stream_response(
    request: web.BaseRequest, stream: routing.Stream[object], media_type: str
) -> web.StreamResponse:
    """Send a stream, buffering its start so that an early error can still set the status."""
    headers = HEADERS | {"Content-Type": media_type} | stream.headers
    response = web.StreamResponse(headers=headers)
    unsent = bytearray()
    async with contextlib.aclosing(stream.chunks):
        async for chunk in stream.chunks:
            unsent += chunk
            if len(unsent) >= _CHUNK_BYTES or isinstance(chunk, routing.Flush):
                await response.prepare(request)
                if request.method == "HEAD":
                    return response
                await response.write(bytes(unsent))
                unsent.clear()
            if isinstance(chunk, routing.Flush):
                await _flush(request)
    if not response.prepared:
        return web.Response(body=bytes(unsent), headers=headers)
    await response.write(bytes(unsent))
    return response


async def _flush(request: web.BaseRequest) -> None:
    """Wait until all output has left, and raise `ConnectionResetError` if the client has gone."""
    transport = request.transport
    if transport is not None and transport.get_write_buffer_size():
        low, high = transport.get_write_buffer_limits()
        transport.set_write_buffer_limits(high=1, low=0)  # At 0, TLS pauses with nothing to send.
        await request.writer.drain()
        if not transport.is_closing():
            transport.set_write_buffer_limits(high=high, low=low)
    if transport is None or not has_peer(transport):
        raise ConnectionResetError
