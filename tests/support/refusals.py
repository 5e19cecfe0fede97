import contextlib
import time

import pytest

from safefetch import Blocked


@contextlib.contextmanager
def refused(reason, match=None):
    with pytest.raises(Blocked, match=match) as caught:
        yield caught
    assert caught.value.reason == reason


@contextlib.contextmanager
def ends_within(seconds):
    """For deadlines. Give it room: it tells "ended" from "would have gone on", not speed."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


def wait_until(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
