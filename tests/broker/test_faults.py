"""Which exceptions count as having interrupted a change, above all those from coroutines."""

import asyncio

import pytest

from leveret.broker.faults import stop_if_fatal
from leveret.runtime.future import Future

SOURCE = """
async def operation(awaited):
    await awaited
    raise KeyError
"""


def operation_in(module):
    """Return a coroutine function that fails after one await, and seems to be in that module."""
    names = {"__name__": f"leveret.{module}"}
    exec(SOURCE, names)
    return names["operation"]


@pytest.mark.parametrize(
    ("module", "is_fatal"),
    [
        ("broker.session.transaction", True),
        ("cluster.replication.anything", True),
        ("broker.session.queue_operations", False),
        ("protocols.amqp091.topology", False),
    ],
)
def test_a_spawned_coroutine_is_judged_like_a_function(node, module, is_fatal):
    scheduler = node.host.scheduler

    with pytest.raises(KeyError) as caught:
        scheduler.spawn(operation_in(module)(Future(done=True)))

    assert stop_if_fatal(scheduler, caught.value) == is_fatal


def test_a_task_of_asyncio_may_time_out_while_it_awaits_a_future(node):
    async def run():
        async with asyncio.timeout(0):
            try:
                await operation_in("cluster.replication.anything")(Future())
            except asyncio.CancelledError as error:
                stop_if_fatal(node.host.scheduler, error)
                raise

    with pytest.raises(TimeoutError):
        asyncio.run(run())

    assert node.host.scheduler.failure is None


def test_a_fault_in_a_callback_of_a_future_is_fatal(node):
    future = Future()
    future.then(lambda: 1 // 0)

    with pytest.raises(ZeroDivisionError) as caught:
        future.resolve()

    assert stop_if_fatal(node.host.scheduler, caught.value)
