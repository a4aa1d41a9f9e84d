"""The `parallelvlm` command. Nothing slow is imported until the arguments have been checked."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from parallelvlm import __version__
from parallelvlm.cli import ask, batch, chat, export, index, locate, search, serve, train, watch
from parallelvlm.console.arguments import Parser
from parallelvlm.console.terminal import is_first_rank, note
from parallelvlm.demos import app as demo
from parallelvlm.errors import ParallelVLMError, is_disk_full, is_out_of_memory, system_reason
from parallelvlm.eval import command as evaluation
from parallelvlm.eval.benchmarks import command as bench

COMMANDS = {
    "ask": ask,
    "chat": chat,
    "locate": locate,
    "batch": batch,
    "index": index,
    "search": search,
    "watch": watch,
    "serve": serve,
    "demo": demo,
    "bench": bench,
    "eval": evaluation,
    "train": train,
    "export": export,
}


def parser() -> argparse.ArgumentParser:
    top = Parser(prog="parallelvlm", description="Answers questions about videos as the model would, only faster.")
    top.add_argument("--version", action="version", version=f"parallelvlm {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return top


def _run(argv: Sequence[str] | None) -> int:
    top = parser()
    arguments = top.parse_args(bench.with_default_suite(sys.argv[1:] if argv is None else argv))
    if "run" not in arguments:
        top.print_help()
        return 0
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with warnings.catch_warnings(), ExitStack() as silence:
        if not is_first_rank(arguments):
            for redirect in (redirect_stdout, redirect_stderr):
                silence.enter_context(redirect(io.StringIO()))
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        return int(arguments.run(arguments))


def _problem(error: Exception) -> str | None:
    """What to tell the user. None for a bug, which keeps its traceback."""
    if isinstance(error, ParallelVLMError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory; free some, or use fewer frames, a smaller file or a smaller model"
    if not (isinstance(error, OSError) or is_disk_full(error)):
        return None
    name, reason = getattr(error, "filename", None), system_reason(error)
    if is_disk_full(error):
        return f"cannot write {name or 'the output'}: {reason}; free some space, and run the same command again"
    return f"{name}: {reason}" if name else reason


def _flush(stream: TextIO | None) -> None:
    if stream is not None:  # it is None if the shell closed it
        stream.flush()


def _drop_unwritten(stream: TextIO) -> None:
    """At exit Python would try to write it again, complain, and change the exit status."""
    try:
        _flush(stream)
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            _flush(sys.stdout)  # a full disk shows only when the buffer is written
    except KeyboardInterrupt:
        note("")
        return 130
    except BrokenPipeError:  # as in `parallelvlm ask | head -1`
        return 141
    except Exception as error:
        if (problem := _problem(error)) is None:
            raise
        with suppress(OSError):  # stderr may be on the same full disk
            note(f"parallelvlm: error: {problem}")
        return 2
    finally:
        for stream in (sys.stdout, sys.stderr):
            _drop_unwritten(stream)


def process_main() -> int:
    """`main`, in a process of its own.

    Importing PyTorch and transformers makes a million objects that live to the end. Searching them for cycles, time
    and again and once more at exit, would take two seconds.
    """
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a table may hold words that the locale cannot spell
    try:
        return main()
    finally:
        gc.freeze()
