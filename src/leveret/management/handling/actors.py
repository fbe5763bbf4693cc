"""Says who sends a request, for the events that it causes."""

import socket
import struct

from aiohttp import web

from leveret.broker.access.users import ADMINISTRATOR, User
from leveret.broker.events.actor import LOCAL_OPERATOR, Actor
from leveret.management.context import Context


def actor_of(context: Context, request: web.BaseRequest, user: User) -> Actor:
    headers = request.headers
    if user.is_local_operator:
        name, via, address = LOCAL_OPERATOR, "control socket", _local_process(request)
    else:
        endpoint = None if request.transport is None else context.describe(request.transport)
        name, via, address = user.name, "HTTP", "" if endpoint is None else endpoint.peer()
        if "X-Forwarded-For" in headers:  # Anyone may send it, so the peer's address stays.
            address += f" for {headers['X-Forwarded-For']}"
    client, reason = headers.get("User-Agent", ""), headers.get("X-Reason", "")
    return Actor(name, via, address, client, reason, user.has_tag(ADMINISTRATOR))


def _local_process(request: web.BaseRequest) -> str:
    """Name the process at the other end of the control socket, and its account. Needs Linux."""
    connection = request.get_extra_info("socket")
    if connection is None or not hasattr(socket, "SO_PEERCRED"):
        return ""
    try:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError:
        return ""
    process_id, user_id, _ = struct.unpack("iII", credentials)
    return f"uid {user_id}, pid {process_id}"
