"""The `parallelvlm` command. Nothing slow is imported until the arguments have been checked."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from parallelvlm import __version__
from parallelvlm.cli import ask, chat, export, locate, train
from parallelvlm.cli.arguments import Parser
from parallelvlm.cli.terminal import is_first_rank, note
from parallelvlm.demos import app as demo
from parallelvlm.errors import ParallelVLMError
from parallelvlm.eval import bench
from parallelvlm.eval import command as evaluation

COMMANDS = {
    "ask": ask,
    "chat": chat,
    "locate": locate,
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


def main(argv: Sequence[str] | None = None) -> int:
    top = parser()
    arguments = top.parse_args(argv)
    if "run" not in arguments:
        top.print_help()
        return 0
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings(), ExitStack() as silence:
            if not is_first_rank(arguments):
                for redirect in (redirect_stdout, redirect_stderr):
                    silence.enter_context(redirect(io.StringIO()))
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            return int(arguments.run(arguments))
    except ParallelVLMError as error:
        note(f"parallelvlm: error: {error}")
        return 2
    except KeyboardInterrupt:
        note("")
        return 130
    except BrokenPipeError:  # as in `parallelvlm ask | head -1`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def process_main() -> int:
    """`main`, in a process of its own.

    Importing PyTorch and transformers makes a million objects that live to the end. Searching them for cycles, time
    and again and once more at exit, would take two seconds.
    """
    gc.set_threshold(100_000)
    try:
        return main()
    finally:
        gc.freeze()
