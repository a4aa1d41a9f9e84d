"""Run a suite of benchmarks: by default, stock transformers beside each drafter."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks.report import Report
from parallelvlm.eval.benchmarks.suites import SUITES
from parallelvlm.eval.method_names import method_names
from parallelvlm.eval.tables import machine_line
from parallelvlm.options import DraftOptions, check_integer, check_text

DEFAULT_SUITE = "answers"
LEAST = {"max_new_tokens": 2} | dict.fromkeys(
    ("num_frames", "repeats", "requests", "batch_sizes", "clients", "scenes", "visual_tokens"), 1
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"With no suite's name, as in `%(prog)s VIDEO...` or `%(prog)s --synthetic SHAPE`, it runs {DEFAULT_SUITE}."
        " `%(prog)s SUITE --help` lists a suite's arguments."
    )
    suites = parser.add_subparsers(title="suites", dest="suite", metavar="SUITE")
    for name, declare in SUITES.items():
        declare(suites.add_parser(name, help=declare.__doc__, description=declare.__doc__))


def with_default_suite(argv: Sequence[str]) -> list[str]:
    """Puts the default suite's name into a `bench` command line that has none, which argparse cannot do."""
    words = list(argv)
    if words[:1] == ["bench"] and not {*SUITES, "-h", "--help"}.intersection(words[1:2]):
        words.insert(1, DEFAULT_SUITE)
    return words


def _check_output(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise OptionError(f"cannot write the file {path}")
    if path.exists() and path.suffix != ".json":  # as in `--json clip.mp4`
        raise OptionError(f"{path} exists and is not a .json file, so it will not be overwritten")


def _check(arguments: argparse.Namespace) -> None:
    """Checks whichever of the common arguments the suite has, before anything slow is imported."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for name, least in LEAST.items():
        value = given.get(name, least)
        for number in value if isinstance(value, list) else [value]:
            check_integer(name, number, least)
    if "methods" in given:
        method_names(arguments.methods, arguments.method_choices)
    if "question" in given:
        check_text("the question", arguments.question)
    for name in given.keys() & {"json", "timeline"}:
        _check_output(Path(given[name]))
    shared.given(arguments, DraftOptions)
    for video in given.get("videos", ()):
        from parallelvlm.video.source import Source  # --synthetic has no video, and must run without PyAV

        if not Path(video).is_dir():
            Source(video)


def measure(arguments: argparse.Namespace) -> Report | int | None:
    """Runs a suite. One that has printed its own results gives its exit status, or None."""
    _check(arguments)
    quiet_loading()
    name = "synthetic" if getattr(arguments, "synthetic", None) else arguments.suite.replace("-", "_")
    result: Report | int | None = import_module(f"{__package__}.{name}").run(arguments)
    return result


def run(arguments: argparse.Namespace) -> int:
    if not isinstance(result := measure(arguments), Report):
        return result or 0
    from parallelvlm.eval import machine

    print(result, "", machine_line(machine.describe(result.device)), sep="\n")
    return 0
