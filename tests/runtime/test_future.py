"""Futures, and the coroutines that await them in the scheduler or in asyncio."""

import asyncio

import pytest

from leveret.runtime.future import (
    Future,
    OperationCancelledError,
    OperationError,
    failed,
    next_turn,
    wait_all,
)
from leveret.runtime.scheduler import Scheduler


class ManualHost:
    """A host whose turns the test runs, and whose threads are the caller's."""

    def now_ms(self):
        return 0

    def request_turn(self):
        pass

    def wake_at(self, when_ms):
        pass

    def offload(self, work, finish):
        work()
        finish()


@pytest.fixture
def scheduler():
    return Scheduler(ManualHost())


def completed(value):
    future = Future()
    future.set_result(value)
    return future


async def value_of(future):
    return await future


def test_a_coroutine_that_need_not_wait_is_done_at_once(scheduler):
    assert scheduler.spawn(value_of(completed(7))).result() == 7
    assert scheduler.is_idle()


def test_a_coroutine_resumes_in_a_turn_and_not_inside_the_call_that_wakes_it(scheduler):
    awaited = Future()
    spawned = scheduler.spawn(value_of(awaited))

    awaited.set_result("answer")
    assert not spawned.done
    scheduler.run_turn()

    assert spawned.result() == "answer"


def test_next_turn_takes_one_turn(scheduler):
    steps = []

    async def count():
        for step in range(3):
            steps.append(step)
            await next_turn()

    scheduler.spawn(count())
    scheduler.run_turn()

    assert steps == [0, 1]


def test_an_operation_error_fails_the_future(scheduler):
    awaited, error = Future(), OperationError()
    spawned = scheduler.spawn(value_of(awaited))

    awaited.fail(error)
    scheduler.run_turn()

    assert spawned.error is error
    assert scheduler.spawn(value_of(failed(error))).error is error


def test_any_other_exception_reaches_whoever_runs_the_step(scheduler):
    with pytest.raises(KeyError):
        scheduler.spawn(value_of(failed(KeyError())))

    awaited = Future()
    scheduler.spawn(value_of(awaited))
    awaited.fail(KeyError())
    with pytest.raises(KeyError):
        scheduler.run_turn()


def test_wait_ignores_errors(scheduler):
    first, second = Future(), Future()

    async def wait():
        await first.wait()
        await wait_all([None, first, second])

    spawned = scheduler.spawn(wait())
    for future in (first, second):
        assert not spawned.done
        future.fail(OperationError())
        scheduler.run_turn()

    assert spawned.result() is None


@pytest.mark.parametrize("is_woken", [False, True])
def test_a_cancelled_coroutine_cleans_up_and_does_no_more(scheduler, is_woken):
    awaited, events = Future(), []

    async def act():
        try:
            await awaited
            events.append("acted")
        finally:
            events.append("cleaned up")

    spawned = scheduler.spawn(act())
    if is_woken:
        awaited.resolve()
    spawned.cancel()
    scheduler.run_turn()

    assert events == ["cleaned up"]
    assert isinstance(spawned.error, OperationCancelledError)
    assert awaited.error is None


def test_a_coroutine_that_cancels_itself_stops_at_its_next_wait(scheduler):
    events = []

    async def act():
        await next_turn()
        spawned.cancel()
        events.append("finished its step")
        await next_turn()
        events.append("went on")

    spawned = scheduler.spawn(act())
    scheduler.run_turn()
    scheduler.run_turn()

    assert events == ["finished its step"]
    assert isinstance(spawned.error, OperationCancelledError)


def test_a_thread_returns_its_value_or_its_error(scheduler):
    assert scheduler.run_in_thread(lambda: 7).result() == 7
    assert isinstance(scheduler.run_in_thread(lambda: 1 // 0).error, ZeroDivisionError)


def test_a_join_waits_for_both_and_keeps_an_error():
    first, second, error = Future(), Future(), OperationError()
    both = first.join(second)

    first.fail(error)
    assert not both.done
    second.resolve()

    assert (both.done, both.error) == (True, error)


def test_complete_with_copies_the_value_or_the_error():
    source, follower, error = Future(), Future(), OperationError()
    follower.complete_with(source)
    source.set_result(7)
    assert follower.result() == 7

    follower = Future()
    follower.complete_with(failed(error))
    assert follower.error is error


def test_asyncio_awaits_a_future_and_can_give_up_on_it():
    async def run():
        future = Future()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)
        assert not future.done
        asyncio.get_running_loop().call_soon(future.set_result, 7)
        return await future

    assert asyncio.run(run()) == 7
