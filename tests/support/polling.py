"""Waits for a condition that another thread or process makes true."""

import time


def wait_until(condition, timeout_seconds=60):
    """Polls `condition` and returns its first true result, or fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.02)
    return result
