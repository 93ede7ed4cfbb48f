"""Turn Ctrl-C and SIGTERM into a request to stop once the step in hand is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second Ctrl-C acts as it would have without this.

    A second SIGTERM does not: a scheduler sends one to each process, and a launcher another.
    """
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.getsignal(number) for number in handled}

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, before[signal.SIGINT] or signal.SIG_DFL)

    for number in handled:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
