"""Finds the broker's address and the login from a URL, the options and the environment."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import replace

from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.settings import read_secret_variable
from leveret.client import uri as uris
from leveret.client.errors import describe_os_error
from leveret.client.sockets import Address

API_PORTS = {"http": 15672, "https": 15671}


def parse_address(url: str, default_ports: Mapping[str, int], ca_file: str | None) -> Address:
    """Parse a URL, and fill in the login and the trusted authorities from the environment.

    `default_ports` names the plain scheme and then the TLS one. No error quotes the URL, which may
    hold a password.
    """
    plain, secure = default_ports
    uri = uris.split_uri(url, default_ports)
    if uri is None or not uri.host:
        raise CommandError(
            f"the URL must look like {plain}://user:password@host:port/ or {secure}://..., "
            "with special characters percent-encoded",
            ExitStatus.USAGE,
        )
    if ca_file and not uri.is_secure:
        raise CommandError(f"--ca-file needs a URL that starts with {secure}://", ExitStatus.USAGE)
    user = _credential(uri.user, "LEVERET_USER")
    password = _credential(uri.password, "LEVERET_PASSWORD")
    tls = _load_tls(ca_file or os.environ.get("LEVERET_CA_FILE")) if uri.is_secure else None
    return Address(replace(uri, user=user, password=password), tls)


def parse_amqp_address(url: str, ca_file: str | None) -> Address:
    """Parse an AMQP URL. Of its query, commands read only `heartbeat`."""
    address = parse_address(url, uris.AMQP_PORTS, ca_file)
    if len(address.uri.vhost.encode(errors="replace")) > uris.VHOST_BYTES_MAX:
        raise CommandError(f"the virtual host's name has more than {uris.VHOST_BYTES_MAX} bytes")
    heartbeat = address.uri.query.get("heartbeat")
    if heartbeat is None:
        return address
    if not (heartbeat.isdecimal() and int(heartbeat) <= uris.HEARTBEAT_S_MAX):
        raise CommandError("the URL's heartbeat must be a number of seconds")
    return replace(address, uri=replace(address.uri, heartbeat_s=int(heartbeat)))


def parse_stream_address(url: str, ca_file: str | None) -> Address:
    """Parse the URL of a stream port, as RabbitMQ's clients or as the broker's log write it."""
    scheme, separator, rest = url.partition("://")
    scheme = {"stream": "rabbitmq-stream", "streams": "rabbitmq-stream+tls"}.get(scheme, scheme)
    return parse_address(scheme + separator + rest, uris.STREAM_PORTS, ca_file)


def _credential(in_url: str | None, variable: str) -> str:
    if in_url is None:
        return read_secret_variable(variable) or uris.DEFAULT_CREDENTIAL
    return in_url


def _load_tls(ca_file: str | None) -> ssl.SSLContext:
    try:
        return uris.default_tls_context(ca_file or None)
    except OSError as error:
        problem = f"cannot load {ca_file}: {describe_os_error(error)}"
        raise CommandError(problem, ExitStatus.BAD_CONFIG) from None
