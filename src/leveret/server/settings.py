"""The settings, and where they come from: options, then variables, then a file, then defaults."""

import contextlib
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta
from platformdirs import user_state_dir

from leveret.broker.access import passwords
from leveret.broker.limits import BrokerLimits
from leveret.broker.options import DEFAULT_VHOST, BrokerOptions
from leveret.storage.limits import MIB, StorageLimits

VARIABLE_PREFIX = "LEVERET_"
BUILT_IN_PLUGINS = ("consistent_hash", "mqtt", "shovel", "stomp")

_DEFAULT_PLUGINS = "defaults"  # In the list of plugins, it stands for the built-in ones.
_PROTOCOL_PLUGINS = ("mqtt", "stomp")  # Their ports are settings of their own.
_PORT_KEYS = ("port", "tls_port", "websocket_port", "websocket_tls_port")
_LISTS = ("etcd", "plugins", "websocket_origins")  # As one text, they are separated by commas.
_NEVER_SHOWN = ("cluster_secret", "default_pass", "etcd", "etcd_password", "plugin")
_NEEDS = {
    "cluster_tls_ca": "cluster_tls_certificate",
    "cluster_tls_certificate": "cluster_tls_ca",
    "cluster_tls_key": "cluster_tls_certificate",
    "etcd_password": "etcd_user",
    "etcd_tls_key": "etcd_tls_certificate",
    "etcd_user": "etcd_password",
    "tls_client_ca": "tls_certificate",
    "tls_key": "tls_certificate",
    "tls_only": "tls_certificate",
}
_NODE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")
_ALSO_RABBITMQ_VARIABLES = ("default_user", "default_pass", "default_vhost")
_ORIGIN = re.compile(r"\*|[A-Za-z][\w+.-]*://[^\s/*]*")
_HASHING = {"argon2": passwords.ARGON2, "sha256": passwords.SHA256, "sha512": passwords.SHA512}

_Text = Annotated[str, Meta(min_length=1, pattern=r"\A[^\x00-\x1f]*\Z")]
_Name = Annotated[str, Meta(min_length=1, max_length=255)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Amount = Annotated[int, Meta(ge=0, le=1 << 60)]


class SettingError(ValueError):
    """One line that names the setting, and says what is wrong with it."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    data_dir: _Text = msgspec.field(default_factory=lambda: user_state_dir("leveret"))
    bind: _Text = "127.0.0.1"
    amqp_port: _Port = 5672
    http_bind: _Text = "127.0.0.1"
    http_port: _Port = 15672
    http_host_names: str = ""  # Separated by commas.
    tls_certificate: str = ""
    tls_key: str = ""
    tls_client_ca: str = ""
    tls_client_certificate: Literal["optional", "required"] = "optional"
    tls_login_from: Literal["distinguished_name", "common_name"] = "distinguished_name"
    tls_only: bool = False
    amqps_port: _Port = 5671
    https_port: _Port = 15671
    stomp_port: _Port | None = None
    stomps_port: _Port | None = None
    web_stomp_port: _Port | None = None
    web_stomps_port: _Port | None = None
    mqtt_port: _Port | None = None
    mqtts_port: _Port | None = None
    web_mqtt_port: _Port | None = None
    web_mqtts_port: _Port | None = None
    websocket_origins: list[_Text] = []
    websocket_message_bytes_max: Annotated[int, Meta(ge=1024, le=512 * MIB)] = 16 * MIB
    default_user: _Name = "guest"
    default_pass: str = "guest"
    default_vhost: _Name = DEFAULT_VHOST
    guest_loopback_only: bool = True
    password_hashing: Literal["argon2", "sha256", "sha512"] = "argon2"
    definitions: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    body_bytes_max: Annotated[int, Meta(ge=0, le=512 * MIB)] = BrokerLimits().body_bytes_max
    message_memory_bytes: Annotated[int, Meta(ge=MIB, le=1 << 40)] = (
        StorageLimits().message_memory_bytes
    )
    memory_alarm_bytes: _Amount = 0  # 0 stands for a share of the machine's memory.
    disk_free_bytes_min: _Amount = StorageLimits().disk_free_bytes_min
    parked_bytes_max: _Amount = BrokerLimits().parked_bytes_max
    unacked_max: _Amount = BrokerLimits().unacked_max
    deduplication_keys_max: _Amount = BrokerLimits().deduplication_keys_max
    group_index_bytes: _Amount = BrokerLimits().group_index_bytes
    transaction_bytes_max: Annotated[int, Meta(ge=0, le=1 << 30)] = (
        BrokerLimits().transaction_bytes_max
    )
    plugins: list[_Name] = msgspec.field(default_factory=lambda: [_DEFAULT_PLUGINS])
    plugin: dict[str, dict[str, Any]] = {}  # Each one's own settings.
    node_name: str = ""
    etcd: list[_Text] = []
    etcd_user: str = ""
    etcd_password: str = ""
    etcd_tls_ca: str = ""
    etcd_tls_certificate: str = ""
    etcd_tls_key: str = ""
    etcd_wait_seconds: _Amount = 60
    etcd_restored: bool = False
    cluster_name: _Text = "default"
    cluster_secret: str = ""
    cluster_bind: str = ""
    cluster_port: _Port = 25672
    cluster_address: str = ""
    cluster_tls_certificate: str = ""
    cluster_tls_key: str = ""
    cluster_tls_ca: str = ""
    cluster_lease_seconds: Annotated[int, Meta(ge=1, le=3600)] = 10

    def plugin_names(self) -> list[str]:
        groups = [BUILT_IN_PLUGINS if name == _DEFAULT_PLUGINS else [name] for name in self.plugins]
        return list(dict.fromkeys(name for group in groups for name in group))

    def ports_of(self, plugin: str) -> list[tuple[str, int | None]]:
        """Its plain, TLS, WebSocket and secure WebSocket port, each with its setting's name."""
        table = self.plugin.get(plugin, {})
        if plugin in _PROTOCOL_PLUGINS:
            names = [f"{web}{plugin}{tls}_port" for web in ("", "web_") for tls in ("", "s")]
            for key, name in zip(_PORT_KEYS, names, strict=True):
                if key in table:
                    raise SettingError(f"set {name}, not plugin.{plugin}.{key}")
            return [(name, getattr(self, name)) for name in names]
        ports = []
        for key in _PORT_KEYS:
            name = f"plugin.{plugin}.{key}"
            try:
                ports.append((name, msgspec.convert(table.get(key), _Port | None, strict=False)))
            except msgspec.ValidationError as error:
                raise SettingError(f"{name} cannot be {table[key]!r}: {error}") from None
        return ports

    def data_path(self) -> Path:
        try:
            return Path(self.data_dir).expanduser()
        except RuntimeError:
            raise SettingError(f"cannot find the home directory in {self.data_dir!r}") from None

    def storage_limits(self) -> StorageLimits:
        return StorageLimits(
            message_memory_bytes=self.message_memory_bytes,
            disk_free_bytes_min=self.disk_free_bytes_min,
        )

    def broker_options(self) -> BrokerOptions:
        # As in RabbitMQ, a definitions file takes the place of guest.
        is_replaced = self.definitions and (self.default_user, self.default_pass) == (
            "guest",
            "guest",
        )
        return BrokerOptions(
            node_name=self.node_name or BrokerOptions().node_name,
            default_user=None if is_replaced else self.default_user,
            default_password=self.default_pass,
            default_vhost=self.default_vhost,
            guest_loopback_only=self.guest_loopback_only,
            hashing_algorithm=_HASHING[self.password_hashing],
        )

    def broker_limits(self) -> BrokerLimits:
        return BrokerLimits(
            body_bytes_max=self.body_bytes_max,
            parked_bytes_max=self.parked_bytes_max,
            unacked_max=self.unacked_max,
            deduplication_keys_max=self.deduplication_keys_max,
            group_index_bytes=self.group_index_bytes,
            transaction_bytes_max=self.transaction_bytes_max,
        )


def load_settings(
    config: Path | None, environment: Mapping[str, str], options: Mapping[str, str | None]
) -> Settings:
    """An option that is None, or a variable that is empty, counts as not given."""
    given: dict[str, tuple[object, str]] = {}  # Each value, and where the user wrote it.
    if config is not None:
        for name, value in _read_file(config).items():
            given[name] = value, f"{name} in {config}"
    for name in Settings.__struct_fields__:
        prefixes = ["RABBITMQ_"] if name in _ALSO_RABBITMQ_VARIABLES else []
        for variable in [prefix + name.upper() for prefix in (*prefixes, VARIABLE_PREFIX)]:
            if environment.get(variable):
                given[name] = environment[variable], variable
        if options.get(name) is not None:
            given[name] = options[name], "--" + name.replace("_", "-")
    settings = _convert(given)
    settings = msgspec.structs.replace(settings, plugin=_plugin_tables(settings, environment))
    _require_consistent(settings, set(given))
    return settings


def settings_from_keywords(keywords: Mapping[str, object], caller: str) -> Settings:
    for name in keywords:
        if name not in Settings.__struct_fields__:
            raise unknown_setting(caller, name, Settings.__struct_fields__)
    settings = _convert({name: (value, name) for name, value in keywords.items()})
    _require_consistent(settings, set(keywords))
    return settings


def unknown_setting(place: str, name: str, known: Iterable[str]) -> SettingError:
    likely = get_close_matches(name, list(known), 1)
    hint = f"; did you mean {likely[0]!r}?" if likely else ""
    return SettingError(f"{place} has the unknown setting {name!r}{hint}")


def _convert(given: dict[str, tuple[object, str]]) -> Settings:
    values = {}
    for name, (value, origin) in given.items():
        is_joined = name in _LISTS and isinstance(value, str)
        values[name] = str(value).replace(",", " ").split() if is_joined else value
        try:
            msgspec.convert({name: values[name]}, Settings, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0]
            if choices := _choices(name):
                problem = f"choose one of {', '.join(choices)}"
            shown = "that" if name in _NEVER_SHOWN else repr(value)
            raise SettingError(f"{origin} cannot be {shown}: {problem}") from None
    settings = msgspec.convert(values, Settings, strict=False)
    settings.data_path()  # Fails now rather than at its first use.
    return settings


def _plugin_tables(settings: Settings, environment: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """With the variables that are named like LEVERET_PLUGIN_AUDIT_PORT."""
    tables, unclaimed = dict(settings.plugin), dict(environment)
    for name in sorted(settings.plugin_names(), key=len, reverse=True):
        prefix = f"{VARIABLE_PREFIX}PLUGIN_{name.upper().replace('-', '_')}_"
        for variable in [variable for variable in unclaimed if variable.startswith(prefix)]:
            if value := unclaimed.pop(variable):
                tables[name] = tables.get(name, {}) | {variable[len(prefix) :].lower(): value}
    return tables


def _require_consistent(settings: Settings, given: set[str]) -> None:
    if settings.default_user != "guest" and "default_pass" not in given:
        raise SettingError("default_user needs default_pass too")
    for name, needed in _NEEDS.items():
        if getattr(settings, name) and not getattr(settings, needed):
            raise SettingError(f"{name} needs {needed} too")
    _require_cluster_consistent(settings)
    if settings.tls_client_certificate == "required" and not settings.tls_client_ca:
        raise SettingError("tls_client_certificate = 'required' needs tls_client_ca too")
    loaded = settings.plugin_names()
    for plugin in (*_PROTOCOL_PLUGINS, *loaded):
        for (name, port), key in zip(settings.ports_of(plugin), _PORT_KEYS, strict=True):
            if port is None:
                continue
            if plugin not in loaded:
                raise SettingError(f"{name} needs {plugin!r} among the plugins")
            if "tls" in key and not settings.tls_certificate:
                raise SettingError(f"{name} needs tls_certificate too")
            if "tls" not in key and settings.tls_only:
                raise SettingError(f"{name} is a port without TLS, which tls_only forbids")
    for origin in settings.websocket_origins:
        if not _ORIGIN.fullmatch(origin):
            raise SettingError(
                f"websocket_origins cannot hold {origin!r}: write it like https://example.com"
            )


def split_address(address: str) -> tuple[str, int]:
    """HOST, HOST:PORT or [HOST]:PORT. Without a port it gives 0."""
    if not address or (address.count(":") > 1 and "[" not in address):
        return address, 0
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port or 0
    raise SettingError(f"cluster_address cannot be {address!r}: write HOST or HOST:PORT")


def _require_cluster_consistent(settings: Settings) -> None:
    for name in ("node_name", "cluster_name"):
        if (value := getattr(settings, name)) and not _NODE_NAME.fullmatch(value):
            raise SettingError(
                f"{name} cannot be {value!r}: use up to 128 letters, digits and the signs _ . @ -"
            )
    if split_address(settings.cluster_address)[0] in ("0.0.0.0", "::"):
        raise SettingError("cluster_address must be one at which other nodes can reach this one")
    for url in settings.etcd:
        if "@" in url:
            raise SettingError("etcd takes no login in a URL: set etcd_user and etcd_password")
        if not _is_etcd_url(url):
            raise SettingError(f"etcd cannot hold {url!r}: write it like http://10.0.0.1:2379")
        if (settings.etcd_tls_ca or settings.etcd_tls_certificate) and url.startswith("http:"):
            raise SettingError(f"etcd has TLS settings, but {url} is not https")


def _is_etcd_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_plain = bool(parts.hostname) and parts.port != 0 and not parts.query + parts.fragment
    except ValueError:
        return False
    return is_plain and url.startswith(("http://", "https://"))


def _choices(name: str) -> tuple[str, ...]:
    annotation = Settings.__annotations__[name]
    origin: object = get_origin(annotation)
    return get_args(annotation) if origin is Literal else ()


def _read_file(path: Path) -> dict[str, object]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}") from None
    for name in values:
        if name not in Settings.__struct_fields__:
            raise unknown_setting(str(path), name, Settings.__struct_fields__)
    return values
