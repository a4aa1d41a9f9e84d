"""One line on a terminal that keeps changing, with messages above it. In a log, it is written now and then."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from parallelvlm.console.terminal import note
from parallelvlm.errors import printable

LOG_SECONDS = 60


class StatusLine(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, disable=not sys.stderr.isatty())
        self._due = time.monotonic() + LOG_SECONDS

    def show(self, text: str) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(printable(text))
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + LOG_SECONDS
            self.say(text)

    def say(self, line: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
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
            with self._bar, warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: self.say(f"warning: {message}")
                yield self
        finally:
            logging.getLogger(logger).removeHandler(self)
