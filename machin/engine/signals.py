"""Deferring Ctrl-C and SIGTERM until a step is over."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` on the first signal, and deliver it when the block ends.

    A second signal is delivered at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = {
        n: handler for n, handler in previous.items() if handler not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(number: int, frame: Any) -> None:
        received.append(number)
        restore()
        notify()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
    if received:
        sys.stdout.flush()  # the default action of SIGTERM flushes nothing
        signal.raise_signal(received[0])
