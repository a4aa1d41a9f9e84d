"""Watch cameras, and report when the answer to a question turns to yes, and back."""

import argparse
import os
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import quiet_loading
from parallelvlm.errors import OptionError, printable
from parallelvlm.live.events import checked_questions
from parallelvlm.options import DraftOptions, GenerationOptions, PromptOptions, check_text
from parallelvlm.options.live import EventOptions, WatchOptions

if TYPE_CHECKING:
    from parallelvlm.live.sources import LiveSource

WINDOW = 1  # an event lasts until the last frame that shows it has left the window
CAPTION = "Describe what is happening in one sentence."
NAMED = re.compile(r"([\w .-]+)=(.+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "an address, a camera's number, a file, or - for stdin"
    add("sources", nargs="+", metavar="SOURCE", help=f"{kinds}. NAME=SOURCE names it, and ${{VAR}} keeps a secret")
    add("--when", action="append", required=True, metavar="QUESTION", help="a yes-or-no question; may be repeated")
    shared.add_flags(parser, EventOptions)
    add = parser.add_argument_group("what is done with an event, beside printing it").add_argument
    add("--out", type=Path, metavar="FILE", help="append it to this file, as a line of JSON")
    add("--json", action="store_true", help="print that line in place of words")
    add("--describe", action="store_true", help="add a caption")
    add("--describe-prompt", metavar="TEXT", help=f'what to ask for that (default: "{CAPTION}")')
    add("--snapshots", type=Path, metavar="DIR", help="save its picture here")
    add("--webhook", metavar="URL", help="post it there; ${VAR} keeps a secret")
    group = parser.add_argument_group("frames")
    meaning = "how many of the newest frames the model sees; motion needs several (default: %(default)s)"
    group.add_argument("--window", type=int, default=WINDOW, metavar="N", help=meaning)
    shared.add_flags(group, WatchOptions, without=["window"])
    group = parser.add_argument_group("generation")
    shared.add_flags(group, PromptOptions)
    shared.add_flags(group, GenerationOptions, only=["max_new_tokens"])
    shared.add_model_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser)


def _stdin() -> Any:
    if not sys.stdin or sys.stdin.isatty():
        raise OptionError("the source - is read from a pipe or a redirected file")
    return sys.stdin.buffer


def _source(spelt: str, options: WatchOptions) -> "LiveSource":
    """Its name is made from what was typed, and so has no variable's value in it."""
    from parallelvlm.live.address import is_address, public_name, with_variables
    from parallelvlm.live.sources import live_source

    if spelt != "-" and os.path.exists(spelt):  # noqa: PTH110 - Path's raises on long names
        return live_source(spelt, options)
    if named := NAMED.fullmatch(spelt):
        return _source(named[2], replace(options, name=named[1]))
    if spelt == "-":
        return live_source(_stdin(), replace(options, name=options.name or "stdin"))
    if spelt.isdecimal():
        return live_source(int(spelt), options)
    if (given := with_variables(spelt)) != spelt:
        options = replace(options, name=options.name or (public_name(spelt) if is_address(spelt) else printable(spelt)))
    return live_source(given, options)


def _sources(spelt: list[str], options: WatchOptions) -> list["LiveSource"]:
    """Addresses that differ only in their hidden parts are told apart by their places."""
    if sum(each == "-" or each.endswith("=-") for each in spelt) > 1:
        raise OptionError("only one source can be read from stdin")
    sources = [_source(each, options) for each in spelt]
    names = Counter(source.name for source in sources)
    for number, source in enumerate(sources, 1):
        source.name += f" #{number}" * (names[source.name] > 1)
    return sources


def run(arguments: argparse.Namespace) -> int:
    questions, thresholds = checked_questions(arguments.when), shared.given(arguments, EventOptions)
    watching = shared.given(arguments, WatchOptions) | shared.given(arguments, PromptOptions)
    generation = shared.given(arguments, GenerationOptions)
    shared.given(arguments, DraftOptions)
    caption = CAPTION if arguments.describe and arguments.describe_prompt is None else arguments.describe_prompt
    if caption is not None:
        check_text("--describe-prompt", caption)
    from parallelvlm.live.address import with_variables
    from parallelvlm.live.webhook import Webhook

    webhook = None if arguments.webhook is None else Webhook(with_variables(arguments.webhook))
    sources = _sources(arguments.sources, shared.chosen(arguments, WatchOptions))
    from parallelvlm.console.monitoring import Outputs, monitor
    from parallelvlm.live.records import check_event_file

    if arguments.out:
        check_event_file(arguments.out)
    if arguments.snapshots:
        shared.make_folder(arguments.snapshots)
    quiet_loading()
    decoder = shared.load_decoder(arguments, shared.open_checkpoint(arguments))
    outputs = Outputs(arguments.out, arguments.json, arguments.snapshots, webhook, caption, generation)
    return monitor(decoder, sources, watching, questions, thresholds, outputs)
