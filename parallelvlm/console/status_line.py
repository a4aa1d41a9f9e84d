"""Lines on a terminal that keep changing, with messages above them. In a log, they are written now and then."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

from parallelvlm.console.terminal import note
from parallelvlm.errors import printable

LOG_SECONDS = 60


class StatusLine(logging.Handler):
    def __init__(self, count: int) -> None:
        super().__init__()
        lines = range(count) if sys.stderr.isatty() else ()
        self._bars = [tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, position=line) for line in lines]
        self._due = time.monotonic() + LOG_SECONDS

    def show(self, texts: Sequence[str]) -> None:
        for bar, text in zip(self._bars, texts, strict=False):
            bar.set_description_str(printable(text))
        if not self._bars and time.monotonic() >= self._due:
            self._due = time.monotonic() + LOG_SECONDS
            self.say(" | ".join(texts))

    def say(self, line: str) -> None:
        with suppress(OSError), tqdm.external_write_mode(sys.stderr):  # the terminal may have been closed
            note(line)

    def result(self, line: str) -> None:
        """To stdout."""
        with tqdm.external_write_mode(sys.stdout):
            print(line, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(f"{time.strftime('%H:%M:%S')} {record.getMessage()}")

    @contextmanager
    def showing(self, logger: str) -> Iterator["StatusLine"]:
        """Meanwhile that logger's messages, and warnings, go above the line."""
        logging.getLogger(logger).addHandler(self)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: self.say(f"warning: {message}")
                yield self
        finally:
            logging.getLogger(logger).removeHandler(self)
            for bar in reversed(self._bars):
                bar.close()
