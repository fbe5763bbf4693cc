"""Virtual time, and an asyncio event loop for each simulated process.

All loops run on one thread, in the order of one clock, which skips idle time. Freezing or killing a
process only means that its loop is not run.
"""

import asyncio
from heapq import heappop, heappush

_TIMER_LATENESS = 1e-6  # Rounding must not make a timer early.


class Clock:
    """The time in seconds since the simulation began, and the events that are yet to happen."""

    def __init__(self):
        self.now = 0.0
        self.events_scheduled = 0
        self._events = []

    def call_later(self, delay, callback, *arguments):
        self.events_scheduled += 1
        heappush(self._events, (self.now + delay, self.events_scheduled, callback, arguments))

    def run_until(self, future, events_max):
        """Run events until the future is done, or until that many have been scheduled."""
        events = self._events
        try:
            while not future.done() and self.events_scheduled < events_max:
                self.now, _, callback, arguments = heappop(events)
                callback(*arguments)
        finally:
            asyncio._set_running_loop(None)


class _Handle:
    """A scheduled callback. asyncio's own handle costs several times as much."""

    __slots__ = ("arguments", "callback")

    def __init__(self, callback, arguments):
        self.callback = callback
        self.arguments = arguments

    def cancel(self):
        self.callback = self.arguments = None


class EventLoop(asyncio.AbstractEventLoop):
    """The event loop of one process. An iteration takes `step` seconds. Time starts at `origin`.

    `on_error` is given each exception that nothing in the process catches.
    """

    def __init__(self, clock, name, on_error, step=0.0, origin=0.0):
        self.name = name
        self.is_frozen = False
        self._clock = clock
        self._on_error = on_error
        self._step = step
        self._origin = origin
        self._ready = []
        self._is_busy = False  # An iteration is running or scheduled.
        self._is_killed = False
        self._overdue_timers = []
        self._overdue_input = []

    # For the simulation

    def post(self, callback, *arguments):
        """Run a callback for input from outside the process."""
        self._wake(_Handle(callback, arguments), self._overdue_input)

    def freeze(self):
        self.is_frozen = True

    def thaw(self, random):
        """Run again. Sockets are ready in any order, and either before or after the timers."""
        timers, sockets = self._overdue_timers, self._overdue_input
        random.shuffle(sockets)
        self._ready += timers + sockets if random.random() < 0.5 else sockets + timers
        self._overdue_timers, self._overdue_input = [], []
        self.is_frozen, self._is_busy = False, True
        self._clock.call_later(0, self._iterate)

    def kill(self):
        """Never run again. Callbacks are kept, so that no `finally` block of a task runs either."""
        self.is_frozen = self._is_killed = True

    # For asyncio

    def time(self):
        return self._clock.now + self._origin

    def call_soon(self, callback, *arguments, context=None):
        handle = _Handle(callback, arguments)
        self._ready.append(handle)
        if not self._is_busy:
            self._is_busy = True
            self._clock.call_later(self._step, self._iterate)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        handle = _Handle(callback, arguments)
        self._clock.call_later(max(delay, 0) + _TIMER_LATENESS, self._fire, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.time(), callback, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            return function(*arguments)

        return self.create_task(run())

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        if not self._is_killed and "exception" in context:
            self._on_error(context["exception"])

    def _fire(self, handle):
        if handle.callback is not None:
            self._wake(handle, self._overdue_timers)

    def _wake(self, handle, overdue):
        if self.is_frozen:
            overdue.append(handle)
            return
        self._ready.append(handle)
        if not self._is_busy:
            self._is_busy = True
            self._iterate()

    def _iterate(self):
        if self.is_frozen:
            return
        asyncio._set_running_loop(self)
        handles, self._ready = self._ready, []
        for handle in handles:
            if handle.callback is not None:
                try:
                    handle.callback(*handle.arguments)
                except Exception as error:
                    self._on_error(error)
        if self._ready:
            self._clock.call_later(self._step, self._iterate)
        else:
            self._is_busy = False
