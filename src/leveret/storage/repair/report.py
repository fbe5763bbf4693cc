"""What a check found, in the operator's words."""

from collections import Counter
from dataclasses import dataclass, field


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass
class Finding:
    """One problem, and what follows from it."""

    problem: str
    effects: list[str] = field(default_factory=list)


@dataclass
class Report:
    """All the findings, and the totals of what is lost and what is readable."""

    findings: list[Finding] = field(default_factory=list)
    lost: Counter[str] = field(default_factory=Counter)  # Counts of messages, by queue name.
    lost_uncounted: bool = False  # More may be lost, in parts that cannot be read.
    queues: int = 0
    messages: int = 0

    def add(self, problem: object, *effects: str) -> Finding:
        self.findings.append(Finding(str(problem), list(effects)))
        return self.findings[-1]

    def add_loss(self, finding: Finding, queue: str, count: int) -> None:
        """Count messages of a queue as lost because of a finding."""
        self.lost[queue] += count
        finding.effects.append(f"queue {queue!r}: {pluralize(count, 'message')} lost")

    def contents(self) -> str:
        return f"{pluralize(self.messages, 'message')} in {pluralize(self.queues, 'queue')}"

    def lines(self) -> list[str]:
        lines: list[str] = []
        for finding in self.findings:
            lines.append(finding.problem)
            lines.extend(f"  {effect}" for effect in finding.effects)
        losses = [
            f"{pluralize(count, 'message')} of queue {queue!r}"
            for queue, count in sorted(self.lost.items())
            if count
        ]
        if self.lost_uncounted:
            losses.append("whatever the unreadable parts held, which cannot be counted")
        lines.append(f"Lost: {'; '.join(losses) or 'no message'}.")
        lines.append(f"Readable: {self.contents()}.")
        return lines
