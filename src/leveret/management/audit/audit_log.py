"""Listens to a node's events, writes them to the log, and keeps them on disk.

Each category has files and a share of the size of its own, so a flood of one pushes no other out.
A failure to write never stops the broker: the lines wait in memory, and searches find them there.
"""

import asyncio
import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from leveret.broker.broker import Broker
from leveret.broker.events.actor import BROKER, Actor
from leveret.broker.events.event import CHANGE, LOGIN, LOSS, OPERATOR, TEMPORARY, Event
from leveret.broker.events.throttle import Throttle
from leveret.management.audit.entries import AuditEntry, entry_of, id_prefix, log_line
from leveret.management.audit.files import AuditFiles, sync_and_remove
from leveret.management.audit.retention import Retention
from leveret.management.audit.search import Search
from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, PhaseTask, Timer

# The share of the size that each category has. Connections are logged, and not kept.
_SHARES = {OPERATOR: 0.35, LOSS: 0.25, CHANGE: 0.25, TEMPORARY: 0.1, LOGIN: 0.05}
_DURABLE = (OPERATOR, LOSS, CHANGE)  # These are written at once, synced, and copied to all nodes.
_KEPT_IN_FLOOD_PER_TICK = 500
_TICK_MS = 1000
_SUMMARY_MS = 10_000
_IDLE_TICK_MS = 3_600_000
_DAY_MS = 86_400_000
_LEVELS = {
    "user.authentication.failure": logging.WARNING,
    "node.crashed": logging.WARNING,
    "parking.dropped": logging.WARNING,
    "node.started": logging.DEBUG,  # The server has lines of its own for these two.
    "node.stopped": logging.DEBUG,
}

_log = logging.getLogger("leveret.audit")


class AuditLog:
    """This node's entries, and its copies of those of other nodes."""

    def __init__(self, broker: Broker, folder: Path, retention: Retention) -> None:
        self._broker, self._scheduler = broker, broker.scheduler
        self.retention = retention
        self._files = {category: AuditFiles(folder, category) for category in _SHARES}
        self._throttle = Throttle()
        # How many throttled events this tick has kept, by whether they removed messages.
        self._kept_in_flood = Counter[bool]()
        self._run_id, self._numbers = secrets.token_hex(4), itertools.count()
        # Set in a cluster. It sends the other nodes this node's new lines, by category.
        self.copy_to_peers: Callable[[dict[str, list[bytes]]], None] | None = None
        self._uncopied: dict[str, list[bytes]] = {}
        self.write_error: str | None = None
        self._write_task = PhaseTask(self._scheduler, STORE, partial(self._write, _DURABLE))
        self._timer = Timer(self._scheduler, self._tick, steady=True)
        self._has_started = self._is_tick_due = False
        self._summarised_at_ms = self._scheduler.now_ms
        self._syncing: Future = Future(done=True)
        self._searching = asyncio.Lock()  # Parallel searches would take the journal's threads.

    def open(self) -> None:
        """Start to listen, and record how the node's last run ended."""
        try:
            for files in self._files.values():
                files.load()
        except OSError as error:
            self._on_write_error(error)
        self._broker.events.listeners.append(self._on_event)
        if not self._broker.store.stopped_cleanly:
            reason = "it did not stop cleanly, or starts from a backup; transient queues are gone"
            self._on_node_event("node.crashed", BROKER.because(reason))

    def on_started(self) -> None:
        """Record that the node is ready. A start that fails has neither this entry nor a stop."""
        self._has_started = True
        self._on_node_event("node.started", BROKER)

    def close(self, *, is_clean: bool) -> None:
        """Write and sync all that is held. This blocks."""
        if is_clean and self._has_started:
            self._on_node_event("node.stopped", BROKER)
        self._summarise()
        self._broker.events.listeners.remove(self._on_event)
        self._timer.close()
        self._write_task.close()
        self._write(tuple(_SHARES))
        for files in self._files.values():
            files.close()
        with suppress(OSError):
            sync_and_remove(*self._take_files_to_sync_and_remove())

    def add_copies(self, lines_by_category: dict[str, list[bytes]]) -> None:
        """Keep the lines of another node. A later release may have more categories."""
        if self.is_kept():
            for category, lines in lines_by_category.items():
                for line in lines:
                    self._files.get(category, self._files[CHANGE]).add(line)
            self._write(_DURABLE)
            self._request_tick()

    def is_kept(self) -> bool:
        return bool(self.retention.bytes_max and self.retention.days)

    def lost(self) -> int:
        """Return how many entries could neither be written nor held, since the node started."""
        return sum(files.lost for files in self._files.values())

    def sizes(self) -> dict[Path, int]:
        """Write what is held, and return how much of each file is written."""
        self._write(tuple(_SHARES))
        return {file.path: file.size for files in self._files.values() for file in files.files}

    def oldest_kept_ms(self) -> int:
        return self._scheduler.wall_ms() - self.retention.days * _DAY_MS

    async def search(self, search: Search) -> list[AuditEntry]:
        """Return this node's matches, the newest first. Raise `OSError` if a file is unreadable."""
        async with self._searching:
            everything = self._files.values()
            sized = [(file, file.size) for files in everything for file in files.files]
            unwritten = [line for files in everything for line in files.unwritten]
            return await self._scheduler.run_in_thread(partial(search.run, sized, unwritten))

    def _on_node_event(self, action: str, actor: Actor) -> None:
        self._broker.events.emit(Event(action, actor, name=self._broker.node_name))

    def _on_event(self, event: Event) -> None:
        if not self._is_tick_due:
            self._request_tick()
        if self._throttle.admit(event, self._scheduler.now_ms):
            entry = self._entry(event)
            _write_to_log(entry, _LEVELS.get(event.action, logging.INFO))
            self._keep(entry, event.category)
        elif event.category == CHANGE or self._keeps_despite_flood(event):
            self._keep(self._entry(event), event.category)

    def _keeps_despite_flood(self, event: Event) -> bool:
        """Return whether to keep a temporary queue's event that has no line in the log.

        Someone may miss lost messages, or a queue whose name a client has chosen.
        """
        has_loss = bool(event.messages)
        if not has_loss and (event.action != "queue.deleted" or event.name.startswith("amq.")):
            return False
        self._kept_in_flood[has_loss] += 1
        return self._kept_in_flood[has_loss] <= _KEPT_IN_FLOOD_PER_TICK

    def _entry(self, event: Event) -> AuditEntry:
        now_ms = self._scheduler.wall_ms()
        entry_id = f"{id_prefix(now_ms)}-{next(self._numbers):010x}-{self._run_id}"
        return entry_of(event, entry_id, now_ms, self._broker.node_name)

    def _keep(self, entry: AuditEntry, category: str) -> None:
        if category not in _SHARES or not self.is_kept():
            return
        line = msgspec.json.encode(entry) + b"\n"
        self._files[category].add(line)
        if category not in _DURABLE:
            return
        if self.copy_to_peers is not None:
            self._uncopied.setdefault(category, []).append(line)
        if category == OPERATOR:  # The answer to a request need not wait for a turn.
            self._write((OPERATOR,))
        else:
            self._write_task.schedule()

    def _write(self, categories: tuple[str, ...]) -> None:
        uncopied, self._uncopied = self._uncopied, {}
        if uncopied and self.copy_to_peers is not None:
            self.copy_to_peers(uncopied)
        now_ms, is_full = self._scheduler.wall_ms(), self._broker.store.space.is_critical
        for category in categories:
            files = self._files[category]
            # The last of the disk's space is for the journal, and for the acts that matter most.
            if files.unwritten and (not is_full or category in (OPERATOR, LOSS)):
                try:
                    files.write(now_ms, *self._limits(category))
                except OSError as error:
                    self._on_write_error(error)
            files.limit_unwritten()

    def _limits(self, category: str) -> tuple[int, int]:
        """Return the bytes and the milliseconds that a category may keep."""
        return int(self.retention.bytes_max * _SHARES[category]), self.retention.days * _DAY_MS

    def _on_write_error(self, error: OSError) -> None:
        if self.write_error is None:
            _log.error("Cannot write the audit log: %s. Entries wait in memory.", error.strerror)
        self.write_error = error.strerror or type(error).__name__

    def _request_tick(self) -> None:
        self._is_tick_due = True
        self._timer.set_if_sooner(self._scheduler.now_ms + _TICK_MS)

    def _tick(self) -> None:
        """Write what can wait, sync, and remove old files. An idle node does so once an hour."""
        self._kept_in_flood.clear()
        if self._scheduler.now_ms - self._summarised_at_ms >= _SUMMARY_MS:
            self._summarise()
        self._write(tuple(_SHARES))
        has_unwritten = any(files.unwritten for files in self._files.values())
        if self.write_error is not None and not has_unwritten:
            self.write_error = None
            _log.info("The audit log is written again.")
        is_busy = has_unwritten or not self._syncing.done or bool(self._throttle.allowances)
        if self._syncing.done:
            to_sync, to_remove = self._take_files_to_sync_and_remove()
            if to_sync or to_remove:
                work = partial(sync_and_remove, to_sync, to_remove)
                self._syncing = self._scheduler.run_in_thread(work)
                self._syncing.then(self._on_synced)
        self._is_tick_due = is_busy
        self._timer.set(self._scheduler.now_ms + (_TICK_MS if is_busy else _IDLE_TICK_MS))

    def _take_files_to_sync_and_remove(self) -> tuple[list[Path], list[Path]]:
        to_sync, to_remove = [], []
        for category, files in self._files.items():
            files.trim(self._scheduler.wall_ms(), *self._limits(category))
            unsynced, obsolete = files.take_files_to_sync_and_remove()
            to_sync += unsynced if category in _DURABLE else []
            to_remove += obsolete
        return to_sync, to_remove

    def _on_synced(self) -> None:
        if isinstance(self._syncing.error, OSError):
            self._on_write_error(self._syncing.error)

    def _summarise(self) -> None:
        """Log how many events of each kind have had no line since the last summary."""
        self._summarised_at_ms = now_ms = self._scheduler.now_ms
        for allowance, count, messages in self._throttle.take_left_out(now_ms):
            actor = Actor(allowance.user, "", reason="too many for a line each")
            details: dict[str, object] = {"of": allowance.action, "count": count}
            event = Event("events.summarised", actor, details=details, messages=messages or None)
            entry = self._entry(event)
            _write_to_log(entry, _LEVELS.get(allowance.action, logging.INFO))
            if allowance.category != CHANGE:
                self._keep(entry, allowance.category)


def _write_to_log(entry: AuditEntry, level: int) -> None:
    if _log.isEnabledFor(level):
        _log.log(level, "%s", log_line(entry), extra={"event": entry})
