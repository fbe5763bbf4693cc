"""Policies: arguments that an operator sets for many queues and exchanges, and can change live."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from leveret.broker.arguments import Arguments
from leveret.broker.definitions.policy_index import PolicyIndex
from leveret.broker.errors import RefusalError, precondition_failed, require_name
from leveret.broker.patterns import PatternTooSlowError, compile_pattern
from leveret.broker.queue.backoff import require_ordered_bounds
from leveret.broker.queue.options import QueueOptions
from leveret.broker.records import PolicyRecord
from leveret.broker.routing.exchange import ALTERNATE_EXCHANGE_ARGUMENT, Exchange
from leveret.message.table import Fields, decode_value, encode_value, join_table, split_table
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost
    from leveret.broker.queue.queue import Queue

_KINDS = {
    "all": ("classic_queues", "quorum_queues", "exchanges"),
    "queues": ("classic_queues", "quorum_queues"),
    "classic_queues": ("classic_queues",),
    "quorum_queues": ("quorum_queues",),
    "streams": (),
    "exchanges": ("exchanges",),
}
# Of two values for one of these, the lower counts. For the others, an argument beats a policy.
_LIMITS = ("expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit")
_QUEUE_KEYS = (
    *_LIMITS,
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "dead-letter-strategy",
    "overflow",
    "consumer-timeout",
    "park",
    "delayed-retry-type",
    "delayed-retry-min",
    "delayed-retry-max",
    "delayed-retry-multiplier",
    "message-deduplication",
    "deduplication-property",
    "cache-ttl",
    "message-groups",
)
_CLUSTER_KEYS = ("ha-mode", "ha-params", "queue-master-locator", "queue-leader-locator")
# RabbitMQ's keys for what Leveret lacks or does not need. They are kept, and do nothing.
_IGNORED_KEYS = (
    "ha-sync-mode", "ha-sync-batch-size", "ha-promote-on-shutdown", "ha-promote-on-failure",
    "queue-mode", "queue-version", "max-in-memory-length", "max-in-memory-bytes",
    "target-group-size", "initial-cluster-size", "max-age", "stream-max-segment-size-bytes",
    "stream-filter-size-bytes", "federation-upstream", "federation-upstream-set",
    "federation-upstream-pattern", "consumer-disconnected-timeout", "member-placement-tag",
)  # fmt: skip
_OPERATOR_KEYS = (
    *_LIMITS, "overflow", "delayed-retry-type", "delayed-retry-min", "delayed-retry-max",
    *_CLUSTER_KEYS, *_IGNORED_KEYS,
)  # fmt: skip
_KEYS = (*_QUEUE_KEYS, ALTERNATE_EXCHANGE_ARGUMENT, *_CLUSTER_KEYS, *_IGNORED_KEYS)
_SLICE_COUNT = 1024


class Policy:
    """Making one refuses an invalid record, with the cause."""

    def __init__(self, record: PolicyRecord) -> None:
        require_name("policy", record.name)
        kinds = _KINDS.get(record.apply_to)
        if kinds is None or (record.operator and "exchanges" in kinds and record.apply_to != "all"):
            raise precondition_failed(f"a policy cannot apply to '{record.apply_to}'").at(
                "apply-to"
            )
        if not -(1 << 63) <= record.priority < 1 << 63:
            refusal = precondition_failed("a policy's priority must fit in 64 bits")
            raise refusal.because("too_large", max=(1 << 63) - 1).at("priority")
        self.record = record
        self.kinds = kinds
        self.pattern = compile_pattern("pattern", record.pattern)
        self.rank = -record.priority, record.name  # The lowest that matches applies.
        _require_valid_definition(record)

    def matches(self, target: Queue | Exchange) -> bool:
        """Whether it would apply there if no other policy outranked it."""
        alone = PolicyIndex()
        alone.add(self)
        return alone.may_match(_kind_of(target), target.name)


def _require_valid_definition(record: PolicyRecord) -> None:
    known = _OPERATOR_KEYS if record.operator else _KEYS
    if not record.definition:
        refusal = precondition_failed("a policy's definition may not be empty")
        raise refusal.because("required").at("definition")
    fields: Fields = {"x-dead-letter-exchange": encode_value("")}  # An argument may supply it.
    for key, value in record.definition.items():
        if key not in known:
            kind = "operator policy" if record.operator else "policy"
            refusal = precondition_failed(f"'{key}' is not a recognised {kind} setting")
            raise refusal.because("unknown_key", key=key).at(f"definition.{key}")
        try:
            fields[key if key == ALTERNATE_EXCHANGE_ARGUMENT else f"x-{key}"] = encode_value(value)
        except (OverflowError, RecursionError, TypeError, ValueError):
            refusal = precondition_failed(f"the value of '{key}' is out of range")
            raise refusal.at(f"definition.{key}") from None
    try:
        arguments = Arguments(join_table(fields), f"policy '{record.name}'")
        arguments.exchange_name(ALTERNATE_EXCHANGE_ARGUMENT)
        QueueOptions(arguments)
        require_ordered_bounds(arguments)
    except RefusalError as error:
        refusal = error.with_detail(error.detail.replace("arg 'x-", "key '", 1))
        refusal.field = error.field.removeprefix("arguments.").removeprefix("x-")
        raise refusal.at("definition") from None


def require_valid_mirroring(definition: dict[str, Any]) -> None:
    """For a policy that is being set. One that an earlier release has stored must still load."""
    mode, given = definition.get("ha-mode"), definition.get("ha-params")
    if mode not in ("all", "exactly", "nodes") and definition.keys() & {"ha-mode", "ha-params"}:
        refusal = precondition_failed("'ha-mode' must be 'all', 'exactly' or 'nodes'")
        raise refusal.because("not_a_choice", choices="all, exactly, nodes").at(
            "definition.ha-mode"
        )
    if mode == "all" and given is not None:
        raise _bad_params("'all' takes no").because("excludes_other", other="ha-mode")
    if mode == "exactly" and not (type(given) is int and given > 0):
        raise _bad_params("'exactly' takes a count above 0 in").because("too_small", min=1)
    is_names = isinstance(given, list) and given and all(isinstance(name, str) for name in given)
    if mode == "nodes" and not is_names:
        raise _bad_params("'nodes' takes a list of names in").because(
            "wrong_type", expected="array"
        )


def _bad_params(rule: str) -> RefusalError:
    return precondition_failed(f"the 'ha-mode' {rule} 'ha-params'").at("definition.ha-params")


class EffectivePolicy:
    """The policy and the operator policy that apply to something, and what they come to."""

    def __init__(self, policy: Policy | None, operator_policy: Policy | None) -> None:
        self.policy = None if policy is None else policy.record
        self.operator_policy = None if operator_policy is None else operator_policy.record
        self.definition: dict[str, Any] = dict(self.policy.definition) if self.policy else {}
        if self.operator_policy is not None:
            for key, value in self.operator_policy.definition.items():
                both = key in _LIMITS and key in self.definition
                self.definition[key] = _lower(self.definition[key], value) if both else value

    def options_for(self, queue: Queue) -> QueueOptions:
        fields = split_table(queue.arguments)
        retries = "delayed-retry-min" in self.definition or "x-delayed-retry-min" in fields
        # An imported policy must not start to discard what RabbitMQ's classic queues kept.
        limits_deliveries = queue.options.quorum or retries
        for key in _QUEUE_KEYS:
            if key not in self.definition or (key == "delivery-limit" and not limits_deliveries):
                continue
            name, value = f"x-{key}", self.definition[key]
            if name not in fields:
                fields[name] = encode_value(value)
            elif key in _LIMITS:
                fields[name] = encode_value(_lower(decode_value(fields[name]), value))
        if "x-dead-letter-exchange" not in fields:
            fields.pop("x-dead-letter-routing-key", None)
        return QueueOptions(Arguments(join_table(fields), queue.description()))


def _lower(first: Any, second: Any) -> Any:
    """A negative delivery limit is no limit."""
    return max(first, second) if min(first, second) < 0 else min(first, second)


def _queue_kind(is_quorum: bool) -> str:
    return "quorum_queues" if is_quorum else "classic_queues"


def _kind_of(target: Queue | Exchange) -> str:
    return "exchanges" if isinstance(target, Exchange) else _queue_kind(target.options.quorum)


class Policies:
    """Those of one virtual host. Of each kind, only the match of highest priority applies."""

    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self.by_name: dict[tuple[bool, str], Policy] = {}  # By whether it is an operator's, too.
        self._indexes = {False: PolicyIndex(), True: PolicyIndex()}  # Likewise.
        self._effective_policies = WeakValueDictionary[
            tuple[Policy | None, Policy | None], EffectivePolicy
        ]()
        self._changed = PolicyIndex()  # Those set or removed since the last pass began.
        self._next_reapply: Future | None = None  # One that has not begun.
        self._last_reapply = Future(True)

    def restore(self, record: PolicyRecord) -> None:
        """Add a stored policy. Call this before any queue is restored."""
        restored = PolicyIndex()
        restored.add(self._add(Policy(record)))
        for exchange in self._vhost.exchanges.values():
            if restored.may_match("exchanges", exchange.name):
                self.apply_to_exchange(exchange)

    def put(self, record: PolicyRecord) -> Future:
        """Done when it is durable and has taken effect. The record's id is ignored."""
        registry = self._vhost.broker.registry
        return self.apply(record) if registry is None else registry.put(Policy(record).record)

    def delete(self, operator: bool, name: str) -> Future:
        registry = self._vhost.broker.registry
        if registry is None:
            return self.remove(operator, name)
        return registry.delete(self.by_name[operator, name].record)

    def apply(self, record: PolicyRecord) -> Future:
        """On this node, as is the next."""
        broker = self._vhost.broker
        current = self.by_name.get((record.operator, record.name))
        record = replace(record, id=broker.store.new_id() if current is None else current.record.id)
        policy = Policy(record)
        if current is not None:
            self._discard(current)
        self._changed.add(self._add(policy))
        return self._schedule_reapply().join(broker.record_store.add(record))

    def remove(self, operator: bool, name: str) -> Future:
        policy = self.by_name.pop((operator, name))
        self._discard(policy)
        return self._schedule_reapply().join(
            self._vhost.broker.record_store.remove(policy.record.id)
        )

    def definition_for(self, is_quorum: bool, name: str) -> dict[str, Any]:
        """What would apply to such a queue."""
        effect = self._effective_policy_for(_queue_kind(is_quorum), name)
        return {} if effect is None else effect.definition

    def preview(self, put: list[Policy], deleted: PolicyRecord | None) -> Policies:
        """Return a copy with these changes, which is only for asking `effect_on`."""
        kept = self.by_name | {(each.record.operator, each.record.name): each for each in put}
        copy = Policies(self._vhost)
        for key, policy in kept.items():
            if deleted is None or key != (deleted.operator, deleted.name):
                copy._add(policy)
        return copy

    def effective_policy(self, target: Queue | Exchange) -> EffectivePolicy | None:
        return self._effective_policy_for(_kind_of(target), target.name) if target.name else None

    def apply_to_queue(self, queue: Queue) -> None:
        effect = self.effective_policy(queue)
        if effect is not queue.policy:
            queue.policy = effect
            queue.configure(queue.declared_options if effect is None else effect.options_for(queue))

    def apply_to_exchange(self, exchange: Exchange) -> None:
        exchange.policy = effect = self.effective_policy(exchange)
        exchange.alternate = exchange.declared_alternate
        if exchange.alternate is None and effect is not None:
            exchange.alternate = effect.definition.get(ALTERNATE_EXCHANGE_ARGUMENT)
        self._vhost.router.version += 1

    def _add(self, policy: Policy) -> Policy:
        self.by_name[policy.record.operator, policy.record.name] = policy
        self._indexes[policy.record.operator].add(policy)
        return policy

    def _discard(self, policy: Policy) -> None:
        self._indexes[policy.record.operator].remove(policy)
        self._changed.add(policy)

    def _effective_policy_for(self, kind: str, name: str) -> EffectivePolicy | None:
        if not self.by_name:
            return None
        operators = None if kind == "exchanges" else self._best_match(kind, name, True)
        pair = self._best_match(kind, name, False), operators
        effect = self._effective_policies.get(pair)
        if effect is None and pair != (None, None):
            effect = self._effective_policies[pair] = EffectivePolicy(*pair)
        return effect

    def _best_match(self, kind: str, name: str, operator: bool) -> Policy | None:
        for policy in self._indexes[operator].candidates(kind, name):
            try:
                if policy.pattern.search(name):
                    return policy
            except PatternTooSlowError:
                # Ending the search keeps many slow patterns from adding up.
                self._vhost.broker.hint_log.warning(
                    "The pattern of policy %r is too slow on %r. Neither it nor a policy of lower"
                    " priority applies there.",
                    policy.record.name,
                    name,
                )
                break
        return None

    def _schedule_reapply(self) -> Future:
        """One pass over the queues and exchanges serves all changes made before it begins."""
        if self._next_reapply is None:
            scheduler = self._vhost.broker.scheduler
            self._next_reapply = self._last_reapply = scheduler.spawn(
                self._reapply(self._last_reapply)
            )
        return self._next_reapply

    def _reapply(self, earlier: Future) -> Procedure:
        yield None
        yield earlier
        changed, self._changed, self._next_reapply = self._changed, PolicyIndex(), None
        scheduler = self._vhost.broker.scheduler
        began_ms = scheduler.now_ms
        everything: list[Exchange | Queue] = [
            *self._vhost.exchanges.values(),
            *self._vhost.queues.values(),
        ]
        for count, target in enumerate(everything, 1):
            if isinstance(target, Exchange):
                if changed.may_match("exchanges", target.name):
                    self.apply_to_exchange(target)
            elif not target.deleted and changed.may_match(
                _queue_kind(target.options.quorum), target.name
            ):
                self.apply_to_queue(target)
            if count % _SLICE_COUNT == 0 or scheduler.has_used_time_slice(began_ms):
                yield None
                began_ms = scheduler.now_ms
