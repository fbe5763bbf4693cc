import time

# Generous, because it is only ever spent by a test that is about to fail.
DEADLINE_S = 30


def wait_until(condition, pause=time.sleep):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {DEADLINE_S} s"
        pause(0.005)
    return result
