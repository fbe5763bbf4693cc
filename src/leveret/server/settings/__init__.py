"""The broker's settings. docs/settings.md lists them, and a test keeps it in step."""

from leveret.server.settings.checks import split_address
from leveret.server.settings.sources import (
    SettingSources,
    is_secret,
    load_settings,
    misspelt_variables,
    settings_from_keywords,
    unknown_setting,
)
from leveret.server.settings.values import BUILT_IN_PLUGINS, SettingError, Settings

__all__ = [
    "BUILT_IN_PLUGINS",
    "SettingError",
    "SettingSources",
    "Settings",
    "is_secret",
    "load_settings",
    "misspelt_variables",
    "settings_from_keywords",
    "split_address",
    "unknown_setting",
]
