"""The settings, and where they come from: options, then variables, then a file, then defaults."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import msgspec
from msgspec import Meta
from platformdirs import user_state_dir

from leveret.broker.limits import BrokerLimits
from leveret.storage.limits import MIB, StorageLimits

VARIABLE_PREFIX = "LEVERET_"

_Text = Annotated[str, Meta(min_length=1, pattern=r"\A[^\x00-\x1f]*\Z")]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Amount = Annotated[int, Meta(ge=0, le=1 << 60)]


class SettingError(Exception):
    pass


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    data_dir: _Text = msgspec.field(default_factory=lambda: user_state_dir("leveret"))
    bind: _Text = "127.0.0.1"
    amqp_port: _Port = 5672
    log_level: Literal["debug", "info", "warning", "error"] = "info"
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
        variable = VARIABLE_PREFIX + name.upper()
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
            raise SettingError(f"{origin} cannot be {value!r}: {problem}") from None
    values = {name: value for name, (value, _) in given.items()}
    settings = msgspec.convert(values, Settings, strict=False)
    settings.data_path()  # Fails now rather than at its first use.
    return settings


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
