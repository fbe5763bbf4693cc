"""The result of applying policies to a queue or an exchange."""

from typing import Any

from leveret.broker.records import PolicyRecord

# If two sources set one of these keys, the stricter value applies.
LIMIT_KEYS = (
    "expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit", "history-bytes",
    "delivery-rate",
)  # fmt: skip
LOWERED_KEYS = (*LIMIT_KEYS, "consumer-timeout")  # An operator policy can only lower these.


class EffectivePolicy:
    """The policy and the operator policy that apply to something, and their merged definition."""

    def __init__(self, policy: PolicyRecord | None, operator_policy: PolicyRecord | None) -> None:
        self.policy = policy
        self.operator_policy = operator_policy
        self.definition: dict[str, Any] = dict(policy.definition) if policy else {}
        self.consumer_timeout_max_ms: int = 0  # 0 is no limit.
        if operator_policy is not None:
            self.consumer_timeout_max_ms = operator_policy.definition.get("consumer-timeout", 0)
            for key, value in operator_policy.definition.items():
                in_both = key in LOWERED_KEYS and key in self.definition
                self.definition[key] = stricter(self.definition[key], value) if in_both else value


def stricter(first: Any, second: Any) -> Any:
    """Return the lower of two limits. A negative delivery limit means no limit."""
    return max(first, second) if min(first, second) < 0 else min(first, second)
