"""Stop a training between two steps, at a signal or at an error in a callback."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ppl_models import processes
from ppl_models.errors import InputError


class Stop:
    """A request to stop. An error waits here until the run has been saved."""

    def __init__(self) -> None:
        self.is_signalled = False
        self.error: BaseException | None = None

    def is_requested(self) -> bool:
        """In any process. All of them must ask."""
        return bool(processes.summed([self.is_signalled or self.error is not None])[0])

    def has_error(self) -> bool:
        """In any process. All of them must ask."""
        return bool(processes.summed([self.error is not None])[0])

    def raise_any_error(self) -> None:
        if self.has_error():
            raise self.error or InputError("A callback failed in another process.")

    @contextmanager
    def at_signals(self) -> Iterator[None]:
        """A second Ctrl-C acts as it would have without this block.

        A second SIGTERM does not: a scheduler sends one to each process, and a launcher another.
        """
        is_main = threading.current_thread() is threading.main_thread()
        handled = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in handled}

        def request(*_: object) -> None:
            self.is_signalled = True
            signal.signal(signal.SIGINT, before[signal.SIGINT])

        for number in handled:
            signal.signal(number, request)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
