"""Loads the server's certificate, reloads it when its files change, and describes a client's."""

import contextlib
import hashlib
import logging
import os
import re
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from leveret.broker.endpoint import CertificateField, Endpoint, TlsInfo
from leveret.server.settings import SettingError, Settings

_SHORT_NAMES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "emailAddress": "EMAILADDRESS",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "STREET",
    "surname": "SN",
    "userId": "UID",
}
_SAN_TYPES = {"DNS": "dns", "IP Address": "ip", "email": "email", "URI": "uri"}
_NEEDS_ESCAPE = re.compile(r'[,+"\\<>;]|\A[ #]| \Z')  # RFC 4514, section 2.4.

_FileVersions = list[tuple[int, int, int]]

# What each client has asked for with SNI, which a server cannot read after the handshake.
_server_names: WeakKeyDictionary[ssl.SSLObject, str] = WeakKeyDictionary()

_log = logging.getLogger("leveret.tls")


class ReloadingTlsContext:
    """A listener's TLS `context`, which loads the certificate files again when they change."""

    def __init__(self, settings: Settings, *, asks_for_client_certificate: bool) -> None:
        self._settings = settings
        self._asks_for_client_certificate = asks_for_client_certificate
        self._tried_versions = self._loaded_versions = _file_versions(settings)
        self.context = self._current = self._load(settings)
        self.context.sni_callback = self._on_handshake
        self._verified: set[bytes] = set()  # Digests of client certificates, since the last load.

    def prepare(self, settings: Settings) -> Callable[[], None]:
        """Load the files that `settings` name, and return a function that switches to them."""
        return partial(self._switch, settings, _file_versions(settings), self._load(settings))

    def still_trusts(self, connection: ssl.SSLObject) -> bool:
        """Return whether a client's certificate has been verified since the files were last loaded.

        A resumed session skips verification, and may date from before the files changed. Aborting
        its connection makes OpenSSL forget the session, so the client's next attempt is verified.
        """
        certificate = connection.getpeercert(binary_form=True)
        if certificate is None:
            return connection.context.verify_mode != ssl.CERT_REQUIRED
        digest = hashlib.sha256(certificate).digest()
        if not connection.session_reused:
            self._verified.add(digest)
        return digest in self._verified

    def _on_handshake(self, connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> None:
        versions = _file_versions(self._settings)
        if versions != self._tried_versions:
            self._tried_versions = versions
            try:
                self.prepare(self._settings)()
                _log.info("Reloaded the TLS certificate.")
            except SettingError as error:  # Perhaps only one of the files is new so far.
                _log.warning("Keeping the old TLS certificate: %s", error)
        connection.context = self._current
        _server_names[connection] = (name or "")[:255]

    def _switch(self, settings: Settings, versions: _FileVersions, loaded: ssl.SSLContext) -> None:
        if versions != self._loaded_versions:
            self._verified = set()
        self._settings, self._current = settings, loaded
        self._tried_versions = self._loaded_versions = versions
        # A connection keeps the mode of the context that accepted it.
        self.context.verify_mode = loaded.verify_mode

    def _load(self, settings: Settings) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # Unlike a cached session, a ticket could not be revoked.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        loading = f"{settings.tls_certificate} with its key"
        try:
            context.load_cert_chain(
                settings.tls_certificate, settings.tls_key or None, _no_password
            )
            if self._asks_for_client_certificate and settings.tls_client_ca:
                loading = settings.tls_client_ca
                context.load_verify_locations(settings.tls_client_ca)
                is_required = settings.tls_client_certificate == "required"
                context.verify_mode = ssl.CERT_REQUIRED if is_required else ssl.CERT_OPTIONAL
        except ssl.SSLError as error:
            problem = (error.reason or "").replace("_", " ").lower() or "not in PEM format"
            raise SettingError(f"cannot load {loading}: {problem}") from None
        except OSError as error:
            raise SettingError(f"cannot load {loading}: {error.strerror}") from None
        return context


def _file_versions(settings: Settings) -> _FileVersions:
    versions = []
    for path in filter(None, (settings.tls_certificate, settings.tls_key, settings.tls_client_ca)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions.append((status.st_ino, status.st_ctime_ns, status.st_size))
    return versions


def _no_password() -> str:
    raise SettingError("the TLS key is encrypted; give one without a passphrase")


def describe_tls(
    endpoint: Endpoint, connection: ssl.SSLObject, login_from: CertificateField
) -> None:
    """Record the TLS version, the cipher and the client's certificate in `endpoint`."""
    cipher = connection.cipher()
    endpoint.tls = tls = TlsInfo(connection.version() or "", cipher[0] if cipher else "")
    tls.server_name = _server_names.pop(connection, "")
    certificate: dict[str, Any] | None = connection.getpeercert()  # Only a verified one is given.
    if not certificate:
        return
    subject = certificate.get("subject", ())
    tls.subject, tls.issuer = (
        _distinguished_name(subject),
        _distinguished_name(certificate["issuer"]),
    )
    tls.validity = f"{certificate['notBefore']} - {certificate['notAfter']}"
    tls.serial_number = certificate["serialNumber"]
    common_names = [value for part in subject for key, value in part if key == "commonName"]
    names = {"distinguished_name": [tls.subject], "common_name": [",".join(common_names)]}
    for kind, value in certificate.get("subjectAltName", ()):
        if kind in _SAN_TYPES:
            names.setdefault(_SAN_TYPES[kind], []).append(value)
    endpoint.certificate_names = names
    endpoint.certificate_name = login_from.read(endpoint)


def _distinguished_name(parts: tuple[tuple[tuple[str, str], ...], ...]) -> str:
    def attribute(key: str, value: str) -> str:
        return _SHORT_NAMES.get(key, key) + "=" + _NEEDS_ESCAPE.sub(r"\\\g<0>", value)

    return ",".join("+".join(attribute(*pair) for pair in part) for part in reversed(parts))
