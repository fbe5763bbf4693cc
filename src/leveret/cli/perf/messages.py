"""A run of messages: publish, wait for what is on its way, and account for the rest."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from leveret.cli.address import Address
from leveret.cli.errors import CommandError
from leveret.cli.perf.connections import TICK_NS, InterruptedWaitError, Link
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.summary import Summary
from leveret.cli.text import print_notice
from leveret.client.perf.consumer import Consumer
from leveret.client.perf.pacer import NEVER_NS, Pacer
from leveret.client.perf.publisher import Publisher
from leveret.client.perf.template import TemplateBuilder
from leveret.client.perf.tracker import MessageTracker
from leveret.protocols.amqp091 import methods


class MessageRun:
    def __init__(self, stage: RunContext) -> None:
        self._stage, self._workload, self._network = stage, stage.workload, stage.network
        self._ledger = MessageTracker(stage.workload)
        self._summary = Summary()
        self._publishers: list[Publisher] = []
        self._consumers: dict[Consumer, Link] = {}
        self._producer_links: list[Link] = []
        self._wants_answers = bool(stage.workload.confirm or stage.workload.tx)
        self._progress = 0
        self._progress_ns = self._looked_ns = self._end_ns = 0
        self._blocked_for: str | None = None
        self._is_cut_short = False

    def run(self) -> Summary:
        stage, summary = self._stage, self._summary
        self._network.carry_out(stage.admin, stage.topology.set_up())
        self._connect_producers()
        self._connect_consumers()
        if not self._workload.backlog:
            self._start_consumers()
        start_ns = stage.meter.start(self._counts, self._ledger, self._workload.warmup)
        self._progress_ns = self._looked_ns = start_ns
        try:
            try:
                self._publish(start_ns)
                self._drain()
            finally:
                stage.meter.finish(summary, self._end_ns or time.monotonic_ns())
            self._find_the_missing()
        except CommandError as error:
            summary.error = str(error)
        with suppress(CommandError):
            self._network.hang_up([*self._producer_links, *set(self._consumers.values())])
        self._enter_faults()
        if self._is_cut_short and not (summary.error or summary.failed_checks()):
            summary.error = f"publishing stood still after {self._ledger.published:,} messages"
        return summary

    def _connect(self, address: Address, role: str, index: int) -> Link:
        name = f"{self._stage.topology.name} {role} {index + 1}"
        return self._network.connect(address, name, self._workload.channels)

    def _connect_producers(self) -> None:
        stage, workload, ledger = self._stage, self._workload, self._ledger
        templates = TemplateBuilder(workload, stage.topology)
        seats = math.ceil(workload.consumers * workload.channels / workload.queues)
        members = 1 if workload.fan_out > 1 else workload.producers * workload.channels
        for index in range(workload.producers):
            link = self._connect(stage.producer_address, "producer", index)
            self._producer_links.append(link)
            for number in range(1, workload.channels + 1):
                queues = workload.queues_of(len(self._publishers) % members, members)
                template = templates.build(number, link.client.frame_bytes_max, queues)
                account = ledger.add_publisher(queues, seats)
                publisher = Publisher(link.line.output, number, workload, template, ledger, account)
                self._publishers.append(publisher)
                link.line.channels.append(publisher)
                if workload.confirm:
                    link.request((methods.CONFIRM_SELECT, (False,)), number)
                elif workload.tx:
                    link.request((methods.TX_SELECT, ()), number)
            self._network.await_answers(link)

    def _connect_consumers(self) -> None:
        workload, ledger = self._workload, self._ledger
        for index in range(workload.consumers):
            link = self._connect(self._stage.consumer_address, "consumer", index)
            for number in range(1, workload.channels + 1):
                member = len(self._consumers)
                consumer = Consumer(link.line.output, number, workload, ledger, member)
                self._consumers[consumer] = link
                link.line.channels.append(consumer)
                link.request((methods.BASIC_QOS, (0, workload.prefetch, False)), number)
            self._network.await_answers(link)

    def _start_consumers(self) -> None:
        for consumer, link in self._consumers.items():
            link.awaited += consumer.start(self._stage.topology)
        for link in self._consumers.values():
            self._network.await_answers(link)

    def _counts(self) -> dict[str, int]:
        ledger = self._ledger
        counts = {"published": ledger.published}
        if self._wants_answers:
            counts["confirmed"] = ledger.answered - ledger.nacked
        if self._consumers:
            counts["received"] = ledger.received
        return counts

    def _publish(self, start_ns: int) -> None:
        network, ledger = self._network, self._ledger
        pacer = Pacer(self._workload, ledger, self._publishers, start_ns)
        stop_ns, count = self._stage.stop_ns(start_ns), self._workload.count or math.inf
        now_ns = start_ns
        while now_ns < stop_ns and int(ledger.published) < count and not network.interruptions:
            network.exchange(pacer.publish(now_ns))
            now_ns = time.monotonic_ns()
            if now_ns - self._looked_ns >= TICK_NS:
                if pacer.overdue(now_ns) <= 0:
                    self._progress_ns = now_ns
                # A run by the clock outlasts a stall, so as to measure it.
                may_give_up = self._workload.count and stop_ns == NEVER_NS
                if not self._look(now_ns) and may_give_up and not self._moves_when_asked():
                    self._is_cut_short = True
                    break
        if self._workload.rate:
            # Those of the last tick may only have missed this loop's last turn.
            self._summary.behind_schedule = max(0, pacer.overdue(now_ns - TICK_NS))
        if network.interruptions:
            network.interruptions -= 1
            print_notice("Waiting for the messages that are on their way. Ctrl-C again gives up.")
        for publisher in self._publishers:
            publisher.commit()

    def _drain(self) -> None:
        self._progress_ns = stopped_ns = time.monotonic_ns()
        is_done = self._wait_until(self._has_published_all)
        if self._workload.backlog and is_done:
            self._start_consumers()
        if self._consumers and is_done:
            is_done = self._wait_until(lambda: not self._ledger.in_flight())
        self._end_ns = time.monotonic_ns() if is_done else max(stopped_ns, self._progress_ns)
        for consumer in self._consumers:
            consumer.ack_all()

    def _has_published_all(self) -> bool:
        if self._wants_answers:
            return self._ledger.answered == self._ledger.published
        outputs = [link.line.output for link in self._producer_links]
        return not any(output.is_backed_up for output in outputs)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Returns False if nothing has moved for the timeout."""
        while not condition():
            if self._network.interruptions:
                self._network.interruptions = 0
                raise InterruptedWaitError
            self._network.exchange()
            now_ns = time.monotonic_ns()
            is_silent = now_ns - self._looked_ns >= TICK_NS and not self._look(now_ns)
            if is_silent and not self._moves_when_asked():
                return False
        return True

    def _moves_when_asked(self) -> bool:
        """A broker that has only stalled delivers what it holds before it answers a question."""
        producers = self._producer_links
        if any(link.blocked_for is not None or link.line.output.is_backed_up for link in producers):
            return False
        for links in (producers, set(self._consumers.values())):
            for link in links:
                link.request((methods.BASIC_QOS, (0, self._workload.prefetch, False)))
            for link in links:
                self._network.await_answers(link)
        return self._look(time.monotonic_ns())

    def _look(self, now_ns: int) -> bool:
        """Once in a tick. Returns whether anything has moved within the timeout."""
        self._stage.meter.tick(now_ns)
        self._note_blocking(now_ns)
        self._looked_ns, ledger = now_ns, self._ledger
        progress = ledger.published + ledger.answered + ledger.settled
        if progress != self._progress:
            self._progress, self._progress_ns = progress, now_ns
        else:  # The broker may be waiting for an ack that is held back.
            for consumer in self._consumers:
                consumer.ack_all()
        return now_ns - self._progress_ns < self._stage.timeout_s * 1e9

    def _note_blocking(self, now_ns: int) -> None:
        reasons = (link.blocked_for for link in self._producer_links)
        reason = next((each for each in reasons if each is not None), None)
        if reason is not None:
            self._summary.blocked_seconds += (now_ns - self._looked_ns) / 1e9
        if reason != self._blocked_for:
            self._blocked_for = reason
            print_notice(
                "Unblocked." if reason is None else f"The broker blocks publishers: {reason}"
            )

    def _find_the_missing(self) -> None:
        """A message is lost only if the broker has taken it, and holds it in no queue."""
        ledger, summary, network = self._ledger, self._summary, self._network
        silence = f"nothing has moved for {self._stage.timeout_s:g} s"
        if not self._has_published_all() or ledger.in_flight():
            for link in self._producer_links:
                link.refuse_if_blocked()
        if any(link.line.output.is_backed_up for link in self._producer_links):
            raise CommandError(f"{silence}: the broker has stopped reading")
        if self._wants_answers:
            summary.unconfirmed = ledger.published - ledger.answered
        if not self._consumers:
            network.hang_up(self._producer_links)
            summary.lost = self._missing_from_queues()
        elif ledger.in_flight() and (queued := self._queued()):
            raise CommandError(f"{silence}, though the queues hold {queued:,} messages")
        else:
            summary.lost = ledger.in_flight()

    def _queued(self) -> int:
        replies = self._network.replies(self._stage.admin, self._stage.topology.count_messages())
        return sum(methods.QUEUE_DECLARE_OK.decode(reply.payload)[1] for reply in replies)

    def _missing_from_queues(self) -> int:
        """A broker may answer a count before it has enqueued all that it took."""
        missing, since = math.inf, time.monotonic()
        while (now_missing := int(self._ledger.in_flight()) - self._queued()) > 0:
            if now_missing < missing:
                missing, since = now_missing, time.monotonic()
            elif time.monotonic() - since > self._stage.timeout_s:
                return now_missing
            self._network.exchange()
        return 0

    def _enter_faults(self) -> None:
        ledger, summary = self._ledger, self._summary
        summary.nacked, summary.returned = ledger.nacked, ledger.returned
        summary.unexpected = ledger.unexpected
        if self._consumers:
            summary.duplicated = ledger.duplicated
            summary.out_of_order = ledger.out_of_order if self._workload.promises_order else None
