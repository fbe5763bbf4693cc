import time

# Generous, because it is only ever spent by a test that is about to fail.
DEADLINE_S = 30


def wait_until(condition, pause=time.sleep, deadline_s=DEADLINE_S):
    """Poll until `condition()` is true, and return what it gave."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < deadline_s, f"the condition did not hold within {deadline_s} s"
        pause(min(0.005 + waited / 10, 0.05))
    return result
