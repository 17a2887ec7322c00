"""Ctrl-C, pressed by a timer."""

import contextlib
import signal

import pytest
from harness import using_threads


@contextlib.contextmanager
def interrupted(threads=1):
    """Presses Ctrl-C inside a native call, and requires that the call ends with it.

    Signals that arrive during a call which does not poll are merged into one. So a handler that
    finds Python at the same instruction twice running has been called from within.
    """
    places = [None]

    def handler(number, frame):
        places.append((frame, frame.f_lasti))
        if places[-1] == places[-2]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with using_threads(threads), pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
