"""Decides whether an exception may have left shared state half changed.

A traceback lists the functions that the exception cut short, in the compiled build too. If one of
them changes what clients share, the broker must stop. If they only parse, check or read, it is
enough to end the connection or request. This costs nothing until something raises.
"""

import inspect
import re
from collections.abc import Callable
from fnmatch import translate
from typing import Final, TypeVar

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.runtime.future import OperationError
from leveret.runtime.scheduler import Scheduler
from leveret.storage.errors import StorageError

_T = TypeVar("_T")

# Patterns for "module:function", below `leveret`. What is in these changes shared state...
CHANGING: Final = (
    "broker.*",
    "cluster.definitions.applier:*",
    "cluster.reconciler:*",
    "cluster.definitions.transient_queues:*",
    "cluster.replication.*",
    "cluster.forwarding.*",
    "protocols.mqtt.realm:*",
    "protocols.mqtt.retained:*",
    "protocols.mqtt.sessions:*",
    "protocols.mqtt.wills:*",
    "runtime.future:*",
    "runtime.scheduler:*",
    "storage.*",
)
# ... except these, which meet a peer's input first, and leave every change to another function.
CHECKING: Final = (
    "*:require_*",
    "*:_require_*",
    "broker.access.logins:with_*",
    "broker.access.passwords:*",
    "broker.access.permissions:*",
    "broker.access.users:can_access_vhost",
    "broker.access.users:has_permission",
    "broker.arguments:*",
    "broker.binding:*",
    "broker.broker:put_definition",
    "broker.session.client:__init__",
    "broker.session.client:queue",
    "broker.definitions.declarations:*",
    "broker.queue.due_times:*",
    "broker.errors:*",
    "broker.routing.exchange:*",
    "broker.faults:*",
    "broker.queue.backoff:*",
    "broker.queue.message_keys:*",
    "broker.inspection.bodies:*",
    "broker.inspection.browse:*",
    "broker.inspection.delayed:*",
    "broker.inspection.diagnosis:*",
    "broker.inspection.explain:*",
    "broker.session.unacked:find",
    "broker.routing.*:match",
    "broker.routing.headers:_follow",
    "broker.routing.headers:_relevant_headers",
    "broker.definitions.parameters:validate",
    "broker.patterns:*",
    "broker.definitions.policy:*",
    "broker.definitions.removals:pending",
    "broker.definitions.removals:wait_until_free",
    "broker.session.publisher:*",
    "broker.queue.options:*",
    "broker.queue.features.registry:*",
    "broker.queue.*:is_enabled",
    "broker.routing.router:*",
    "broker.session.subscription:__init__",
    "broker.session.session:_find_getter",
    "broker.session.session:settle",
    "broker.session.*_operations:*",
    "broker.session.session:get_message",
    "broker.session.session:subscribe",
    "broker.session.transaction:add_publish",
    "broker.definitions.vhost:bind",
    "broker.definitions.vhost:find_binding",
    "broker.definitions.vhost:declare_*",
    "broker.definitions.vhost:exchange",
    "broker.definitions.vhost:_declare_queue",
    "broker.definitions.vhost:get_or_create_queue",
    "broker.definitions.local_registry:bind",
    "broker.definitions.vhost:queue",
    "broker.definitions.vhost:parse_queue_options",
    "cluster.replication.maintenance:*",
    "cluster.replication.frames:*",
    "cluster.replication.link:*",
    "cluster.forwarding.frames:*",
    "cluster.forwarding.message_reader:*",
    "cluster.forwarding.link:*",
    "runtime.future:__await__",
    "runtime.future:next_turn",
    "runtime.future:result",
    "runtime.future:then",
    "runtime.future:wait*",
    "runtime.scheduler:spawn",
)


def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join([translate(f"leveret.{pattern}") for pattern in patterns]))


_CHANGING: Final = _any_of(CHANGING)
_CHECKING: Final = _any_of(CHECKING)


def stop_if_fatal(scheduler: Scheduler, error: BaseException) -> bool:
    """Stop the broker if `error` has cut a change short. Returns whether the broker has stopped.

    Whoever catches an unexpected exception around a call into the broker must call this.
    """
    if isinstance(error, StorageError) or _interrupted_a_change(error):
        scheduler.fail(error)
    return scheduler.failure is not None


def call_guarded(scheduler: Scheduler, call: Callable[[], _T]) -> _T:
    """Call into the broker, and stop it on a fatal error before the caller can swallow that."""
    if scheduler.failure is not None:
        raise RefusalError(ReplyCode.INTERNAL_ERROR, "the broker has stopped; see its log")
    try:
        return call()
    except BaseException as error:
        stop_if_fatal(scheduler, error)
        raise


def _interrupted_a_change(error: BaseException) -> bool:
    if isinstance(error, OperationError):  # Such an error is raised before any change.
        return False
    # The first entry is the function that has caught it, which goes on.
    entry = None if error.__traceback__ is None else error.__traceback__.tb_next
    is_in_core_coroutine = False
    while entry is not None:
        code = entry.tb_frame.f_code
        name = f"{entry.tb_frame.f_globals.get('__name__')}:{code.co_name}"
        is_in_core_coroutine = is_in_core_coroutine or name.startswith("leveret.runtime.runner:")
        # A coroutine of asyncio only waits for changes, and may be cancelled while it does.
        only_waits = code.co_flags & inspect.CO_COROUTINE and not is_in_core_coroutine
        is_function = code.co_name.isidentifier() and not only_waits
        if is_function and _CHANGING.match(name) and not _CHECKING.match(name):
            return True
        entry = entry.tb_next
    return False
