"""Loads the operator's certificates, for TLS to etcd and between nodes."""

import contextlib
import hashlib
import logging
import os
import re
import ssl
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path

from leveret.cluster.errors import ClusterError
from leveret.cluster.options import TlsFiles

_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)

_log = logging.getLogger("leveret.cluster")


def fingerprint(certificate: bytes) -> bytes:
    """Return the SHA-256 hash of a certificate in DER format."""
    return hashlib.sha256(certificate).digest()


class TlsContextLoader:
    """Builds an `SSLContext` from PEM files, and rebuilds it when they change."""

    fingerprint: bytes  # Of this node's own certificate.
    _files: TlsFiles
    _file_versions: list[tuple[int, int]]
    _context: ssl.SSLContext

    def __init__(
        self, files: TlsFiles, *, is_server: bool = False, checks_host: bool = False
    ) -> None:
        self._is_server = is_server
        self._checks_host = checks_host
        self.prepare(files)()

    def prepare(self, files: TlsFiles) -> Callable[[], None]:
        """Load the files, and return a function that switches to them."""
        return partial(self._switch, files, _file_versions(files), *self._load(files))

    def context(self) -> ssl.SSLContext:
        """Return the context for a new connection. Files that fail to load keep the old one."""
        if (versions := _file_versions(self._files)) != self._file_versions:
            self._file_versions = versions
            try:
                self.prepare(self._files)()
            except ClusterError as error:  # Perhaps only one of the files is new so far.
                _log.warning("Keeping the old TLS certificate: %s", error)
        return self._context

    def _switch(
        self, files: TlsFiles, versions: list[tuple[int, int]], context: ssl.SSLContext, own: bytes
    ) -> None:
        self._files, self._file_versions, self._context = files, versions, context
        self.fingerprint = own

    def _load(self, files: TlsFiles) -> tuple[ssl.SSLContext, bytes]:
        """Return a new context, and the fingerprint of this node's certificate if it has one."""
        side = ssl.PROTOCOL_TLS_SERVER if self._is_server else ssl.PROTOCOL_TLS_CLIENT
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.check_hostname = self._checks_host
        context.verify_mode = ssl.CERT_REQUIRED
        loading, own = files.ca, b""
        try:
            if files.ca:
                context.load_verify_locations(files.ca)
            else:
                context.load_default_certs()
            if files.certificate:
                loading = f"{files.certificate} with {files.key or 'its key'}"
                # Without a password, OpenSSL would ask the terminal for one.
                context.load_cert_chain(files.certificate, files.key or None, password=b"")
                first = _CERTIFICATE.findall(Path(files.certificate).read_text("latin-1"))[0]
                own = fingerprint(ssl.PEM_cert_to_DER_cert(first))
        except (ssl.SSLError, IndexError):
            problem = "it must be in PEM format, and a key must match and have no passphrase"
            raise ClusterError(f"cannot load {loading}: {problem}") from None
        except OSError as error:
            raise ClusterError(f"cannot load {loading}: {error.strerror}") from None
        return context, own


def _file_versions(files: TlsFiles) -> list[tuple[int, int]]:
    versions = []
    for path in astuple(files):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions.append((status.st_ino, status.st_ctime_ns))
    return versions
