"""`leveret.Broker`, which runs a broker inside a Python program."""

import importlib
import os
from pathlib import Path
from typing import Self
from urllib.parse import quote

from leveret.embedding.instance import Instance
from leveret.embedding.loop_thread import LoopThread
from leveret.management.context import Listener
from leveret.server.settings import BUILT_IN_PLUGINS, SettingError, settings_from_keywords

_DEFAULTS: dict[str, object] = {
    "amqp_port": 0,
    "amqps_port": 0,
    "http_port": 0,
    "https_port": 0,
    "metrics_port": "off",
    "memory_alarm_bytes": 1 << 60,  # Most of the process's memory is the host program's.
}

# The plugins are imported here, so that the first start is as quick as the others.
for _module in BUILT_IN_PLUGINS.values():
    importlib.import_module(_module)


class Broker:
    """A broker in this process: `with` runs it on a thread, and `async with` on the current loop.

    Each keyword is a setting. By default it takes free ports on loopback and a temporary data
    directory. No variable or file of settings is read.
    """

    def __init__(self, **settings: object) -> None:
        for name in sorted(settings.keys() & {"log_level", "log_format"}):
            raise SettingError(f"{name} has no effect here: configure the logger 'leveret' instead")
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in settings.items()
            if value is not None
        }
        self._settings = settings_from_keywords(_DEFAULTS | given, "Broker()")
        self._is_temporary = "data_dir" not in given
        self._instance: Instance | None = None
        self._thread: LoopThread | None = None

    @property
    def url(self) -> str:
        """The URL for AMQP clients, with the default user and virtual host."""
        return self.url_for(self._settings.default_vhost)

    @property
    def http_url(self) -> str:
        """The URL of the console and the HTTP API."""
        return self._listener("http", "https").url()

    @property
    def ports(self) -> dict[str, int]:
        """The open ports by protocol, such as "amqp", "amqp/ssl", "mqtt" or "http/web-stomp"."""
        return {
            listener.protocol: listener.port
            for listener in self._running_instance().options.previous_listeners
        }

    @property
    def data_dir(self) -> Path:
        return self._running_instance().settings.data_path()

    def url_for(self, vhost: str) -> str:
        """Return the AMQP URL of a virtual host, with the default user."""
        user, password, path = (
            quote(text, safe="")
            for text in (self._settings.default_user, self._settings.default_pass, vhost)
        )
        url = self._listener("amqp", "amqp/ssl").url()
        return url.replace("://", f"://{user}:{password}@", 1) + path

    def __enter__(self) -> Self:
        instance = self._enter(owns_loop=True)
        try:
            self._thread = LoopThread()
            self._thread.call(instance.start())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        instance, thread = self._running_instance(), self._thread
        try:
            if thread is not None:
                thread.call(instance.stop())
        finally:
            self._instance = self._thread = None
            if thread is not None:
                thread.close()
            instance.remove_files()

    async def __aenter__(self) -> Self:
        instance = self._enter(owns_loop=False)
        try:
            await instance.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        instance = self._running_instance()
        try:
            await instance.stop()
        finally:
            self._instance = None
            instance.remove_files()

    def _enter(self, *, owns_loop: bool) -> Instance:
        if self._instance is not None:
            raise RuntimeError("this Broker is running already")
        self._instance = Instance(
            self._settings, is_temporary=self._is_temporary, owns_loop=owns_loop
        )
        return self._instance

    def _running_instance(self) -> Instance:
        if self._instance is None:
            raise RuntimeError("a Broker runs only inside its 'with' or 'async with' block")
        return self._instance

    def _listener(self, *protocols: str) -> Listener:
        listening = {
            listener.protocol: listener
            for listener in self._running_instance().options.previous_listeners
        }
        return next(listening[protocol] for protocol in protocols if protocol in listening)
