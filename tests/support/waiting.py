import time

# Generous, because it is only ever spent by a test that is about to fail.
DEADLINE_S = 30


def wait_until(condition, pause=time.sleep):
    """Poll until `condition()` is true, and return what it gave."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < DEADLINE_S, f"the condition did not hold within {DEADLINE_S} s"
        pause(min(0.005 + waited / 10, 0.05))
    return result
