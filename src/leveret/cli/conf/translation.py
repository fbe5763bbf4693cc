"""Which key of rabbitmq.conf becomes which setting."""

import json
from pathlib import Path

import msgspec

from leveret.cli.conf.reasons import usual_reason
from leveret.cli.conf.source import Source
from leveret.cli.conf.values import boolean, endpoint, one_of, port, size, word
from leveret.cli.errors import CommandError
from leveret.server.settings import Settings

_EVERY_INTERFACE = "0.0.0.0"
_TLS_PORTS = {
    "amqps_port", "https_port", "mqtts_port", "stomps_port", "web_mqtts_port", "web_stomps_port",
}  # fmt: skip
_LOG_LEVELS = {
    "debug": "debug", "info": "info", "notice": "info", "warning": "warning", "error": "error",
    "critical": "error", "alert": "error", "emergency": "error", "none": "error",
}  # fmt: skip
_SIZES = {
    "max_message_size": "body_bytes_max",
    "vm_memory_high_watermark.absolute": "memory_alarm_bytes",
    "disk_free_limit.absolute": "disk_free_bytes_min",
}


class Translation:
    def __init__(self, paths: list[Path]) -> None:
        self.settings: dict[str, str | int | bool] = {}
        self.notes: list[str] = []
        self._source = Source(paths)
        self._reasons: dict[str, str] = {}
        if not self._source.entries:
            self.notes.append("No key is set, so this matches only RabbitMQ's defaults.")
        self._amqp_listeners()
        self._http_listeners()
        self._protocol_listeners()
        self._tls()
        self._access()
        self._definitions()
        self._logs()
        for key, name in _SIZES.items():
            self._set(name, self._source.take(key, size), key)

    def toml(self) -> str:
        lines = [
            f"{name} = {json.dumps(self.settings[name], ensure_ascii=False)}\n"
            for name in Settings.__struct_fields__
            if name in self.settings
        ]
        return "".join(lines).replace("\x7f", "\\u007f")  # The one control that JSON leaves raw.

    def left_out(self) -> dict[str, str]:
        return {
            key: self._reasons.get(key) or usual_reason(key)
            for key in self._source.entries
            if key not in self._source.used
        }

    def _set(self, name: str, value: str | int | bool | None, key: str) -> None:
        if value is None:
            return
        try:
            msgspec.convert({name: value}, Settings)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0]
            place = self._source.entries[key].place
            raise CommandError(f"{place}: {key} does not fit {name}: {problem}") from None
        self.settings[name] = value

    def _first(self, *patterns: str) -> str:
        """The empty key, which has no value, if none matches."""
        return next((key for pattern in patterns for key in self._source.matching(pattern)), "")

    def _leave_out(self, pattern: str, reason: str) -> None:
        self._reasons |= dict.fromkeys(self._source.matching(pattern), reason)

    def _bind(self, name: str, host: str | None, key: str) -> None:
        if host in (None, "::"):
            self.notes.append(
                f'{name} is every IPv4 interface, as in RabbitMQ. For IPv6 instead, write "::".'
            )
            host = _EVERY_INTERFACE
        self._set(name, host, key)

    def _amqp_listeners(self) -> None:
        source = self._source
        plain_key, tls_key = (
            ""
            if source.take(f"listeners.{kind}", one_of("none"))
            else self._listener(f"listeners.{kind}")
            for kind in ("tcp", "ssl")
        )
        plain, secure = source.take(plain_key, endpoint), source.take(tls_key, endpoint)
        if "listeners.tcp" not in source.entries:
            host, number = plain or (None, None)
            self._set("amqp_port", number, plain_key)
            self._bind("bind", host, plain_key)
        elif secure:
            self.settings["tls_only"] = True
            self._bind("bind", secure[0], tls_key)
            self.notes.append("tls_only closes the plain HTTP port too; the API is on https_port.")
        else:
            source.used.discard("listeners.tcp")
            self._leave_out("listeners.tcp", "AMQP cannot be turned off; it stays on loopback")
        if secure:
            self._set("amqps_port", secure[1], tls_key)
            if (secure[0] or _EVERY_INTERFACE) not in (self.settings["bind"], "::"):
                self.notes.append(f"The address of {tls_key} is not kept: TLS uses bind too.")

    def _listener(self, prefix: str) -> str:
        """Of several, the one that most clients can reach: not loopback, and not IPv6."""

        def rank(key: str) -> tuple[bool, bool]:
            host = (self._source.peek(key, endpoint) or ("", 0))[0] or ""
            return _is_loopback(host), ":" in host

        return min(self._source.matching(f"{prefix}.*"), key=rank, default="")

    def _http_listeners(self) -> None:
        source = self._source
        if not source.matching("management.*"):
            self.notes.append("The HTTP API stays on loopback. To open it, set http_bind.")
            return
        keys = {"http_port": "management.tcp.port", "https_port": "management.ssl.port"}
        old_is_tls = source.take("management.listener.ssl", boolean)
        old_name = "https_port" if old_is_tls else "http_port"
        keys[old_name] = self._first(keys[old_name], "management.listener.port")
        for name, key in keys.items():
            self._set(name, source.take(key, port), key)
        key = self._first("management.tcp.ip", "management.listener.ip", "management.ssl.ip")
        self._bind("http_bind", source.take(key, word), key)
        self._leave_out("management.*.ip", "HTTP and HTTPS share http_bind")
        if "https_port" in self.settings and not {"http_port", "tls_only"} & self.settings.keys():
            self.notes.append("Plain HTTP is served beside HTTPS, unless you set tls_only.")

    def _protocol_listeners(self) -> None:
        source = self._source
        for name in ("stomp", "mqtt"):
            for kind, secure in (("tcp", ""), ("ssl", "s")):
                prefix = f"{name}.listeners.{kind}"
                if not source.take(prefix, one_of("none")):
                    self._protocol_port(f"{name}{secure}_port", self._listener(prefix), None)
                older = [] if secure else [f"web_{name}.port"]
                key = self._first(f"web_{name}.{kind}.port", *older)
                host = source.peek(f"web_{name}.{kind}.ip", word)
                self._protocol_port(f"web_{name}{secure}_port", key, host)
            for plugin in (name, f"web_{name}"):
                is_given = self._first(
                    f"{plugin}.listeners.tcp*", f"{plugin}.tcp.port", f"{plugin}.port"
                )
                if source.matching(f"{plugin}.*") and not is_given:
                    self.notes.append(f"No default port is opened for {plugin}; set {plugin}_port.")

    def _protocol_port(self, name: str, key: str, host: str | None) -> None:
        given = self._source.peek(key, endpoint)
        if given is None:
            return
        host, bind = given[0] or host, str(self.settings.get("bind", "127.0.0.1"))
        if "tls_only" in self.settings and name not in _TLS_PORTS:
            self._reasons[key] = "tls_only closes every plain port"
        elif host and _is_loopback(host) and not _is_loopback(bind):
            self._reasons[key] = f"it is on loopback, and {name} would open it on {bind}"
        else:
            self._source.used.add(key)
            self._set(name, given[1], key)
            if (host or _EVERY_INTERFACE) not in (bind, "::"):
                self.notes.append(f"The address of {key} is not kept: {name} uses bind too.")

    def _tls(self) -> None:
        source = self._source
        if not _TLS_PORTS & self.settings.keys():
            for pattern in ("ssl_*", "management.ssl.*"):
                self._leave_out(pattern, "no TLS listener uses it")
            return
        key = self._first(
            "ssl_options.certfile",
            "management.ssl.certfile",
            "management.listener.ssl_opts.certfile",
            "web_*.ssl.certfile",
        )
        if not key:
            raise CommandError("a TLS listener needs ssl_options.certfile, which is missing")
        self._set("tls_certificate", source.take(key, word), key)
        key = key.removesuffix("certfile") + "keyfile"
        self._set("tls_key", source.take(key, word), key)
        for key, name in (("certfile", "tls_certificate"), ("keyfile", "tls_key")):
            for other in source.matching(f"*.ssl.{key}"):
                if source.peek(other, word) == self.settings.get(name):
                    source.used.add(other)
        if not {"amqps_port", "https_port"} & self.settings.keys():
            self.notes.append("tls_certificate opens amqps_port and https_port too.")
        if source.take("ssl_options.verify", one_of("verify_peer", "verify_none")) == "verify_peer":
            self._client_certificates()

    def _client_certificates(self) -> None:
        source, key = self._source, "ssl_options.cacertfile"
        if key not in source.entries:
            raise CommandError(f"ssl_options.verify = verify_peer needs {key}, which is missing")
        self._set("tls_client_ca", source.take(key, word), key)
        if source.take("ssl_options.fail_if_no_peer_cert", boolean):
            self.settings["tls_client_certificate"] = "required"
        key = "ssl_cert_login_from"
        if source.peek(key, word) in ("distinguished_name", "common_name"):
            self._set("tls_login_from", source.take(key, word), key)
        self._leave_out(key, "a login comes from the distinguished name or the common name")

    def _access(self) -> None:
        source = self._source
        for name in ("default_user", "default_pass", "default_vhost"):
            text = source.take(name, str)
            self._set(name, text, name)
            if text is not None and word(text) != text:
                self.notes.append(f"The double quotes are part of {name}, as in RabbitMQ.")
            elif text is not None and source.entries[name].was_quoted:
                self.notes.append(f"The quotes around {name} are dropped; RabbitMQ 3.10 kept them.")
        if "default_user" in self.settings and "default_pass" not in self.settings:
            self.settings["default_pass"] = "guest"
            self.notes.append('default_pass is "guest", as in RabbitMQ. Choose another.')
        key = "loopback_users.guest"
        self._set("guest_loopback_only", source.take(key, boolean), key)
        if source.take("loopback_users", one_of("none")):
            self.settings["guest_loopback_only"] = False
        key = "password_hashing_module"
        module = (source.peek(key, word) or "").removeprefix("rabbit_password_hashing_")
        if module in ("sha256", "sha512"):
            self.settings["password_hashing"] = module
            source.used.add(key)

    def _definitions(self) -> None:
        source = self._source
        key = self._first(
            "load_definitions", "definitions.local.path", "management.load_definitions"
        )
        path = source.peek(key, word)
        if path is None:
            return
        if path.endswith("/") or Path(path).suffix == ".d" or Path(path).is_dir():
            self._leave_out(key, "it is a directory; run 'leveretctl import_definitions' per file")
            return
        self._set("definitions", source.take(key, word), key)
        if source.peek("definitions.import_backend", word) == "local_filesystem":
            source.used.add("definitions.import_backend")

    def _logs(self) -> None:
        source = self._source
        outputs = ["log.file", "log.console"]
        if source.take("log.console", boolean):
            outputs.reverse()
        key = self._first(*[f"{output}.level" for output in (*outputs, "log.default")])
        self._set("log_level", _LOG_LEVELS.get(source.take(key, one_of(*_LOG_LEVELS)) or ""), key)
        key = self._first(*[f"{output}.formatter" for output in outputs])
        if source.take(key, one_of("plaintext", "json")) == "json":
            self.settings["log_format"] = "json"


def _is_loopback(host: str) -> bool:
    return host.startswith(("127.", "::1", "localhost"))
