"""The settings, and where they come from: options, then variables, then a file, then defaults."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import msgspec
from msgspec import Meta
from platformdirs import user_state_dir

from leveret.broker.access import passwords
from leveret.broker.limits import BrokerLimits
from leveret.broker.options import DEFAULT_VHOST, BrokerOptions
from leveret.storage.limits import MIB, StorageLimits

VARIABLE_PREFIX = "LEVERET_"

_ALSO_RABBITMQ_VARIABLES = ("default_user", "default_pass", "default_vhost")
_HASHING = {"argon2": passwords.ARGON2, "sha256": passwords.SHA256, "sha512": passwords.SHA512}

_Text = Annotated[str, Meta(min_length=1, pattern=r"\A[^\x00-\x1f]*\Z")]
_Name = Annotated[str, Meta(min_length=1, max_length=255)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Amount = Annotated[int, Meta(ge=0, le=1 << 60)]


class SettingError(Exception):
    pass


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
    transaction_bytes_max: Annotated[int, Meta(ge=0, le=1 << 30)] = (
        BrokerLimits().transaction_bytes_max
    )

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
    for name, (value, origin) in given.items():
        try:
            msgspec.convert({name: value}, Settings, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at ")[0]
            if choices := _choices(name):
                problem = f"choose one of {', '.join(choices)}"
            shown = "that" if name == "default_pass" else repr(value)
            raise SettingError(f"{origin} cannot be {shown}: {problem}") from None
    values = {name: value for name, (value, _) in given.items()}
    settings = msgspec.convert(values, Settings, strict=False)
    settings.data_path()  # Fails now rather than at its first use.
    _require_consistent(settings, set(given))
    return settings


def _require_consistent(settings: Settings, given: set[str]) -> None:
    if settings.default_user != "guest" and "default_pass" not in given:
        raise SettingError("default_user needs default_pass too")
    for name in ("tls_key", "tls_client_ca", "tls_only"):
        if getattr(settings, name) and not settings.tls_certificate:
            raise SettingError(f"{name} needs tls_certificate too")
    if settings.tls_client_certificate == "required" and not settings.tls_client_ca:
        raise SettingError("tls_client_certificate = 'required' needs tls_client_ca too")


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
            likely = get_close_matches(name, Settings.__struct_fields__, 1)
            hint = f"; did you mean {likely[0]!r}?" if likely else ""
            raise SettingError(f"{path} has the unknown setting {name!r}{hint}")
    return values
