"""Acceptance length and decode speed by kind of answer, on questions that no drafter is trained on."""

import argparse
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

from parallelvlm import Answer, Video, VideoSpecDecoder
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.method_names import method_names
from parallelvlm.eval.model_pool import ModelPool

QUESTIONS = {
    "descriptions": (
        "Tell me everything that you see in this clip.",
        "Provide a thorough account of this footage.",
    ),
    "short answers": (
        "What moves in this clip?",
        "What is in the middle of the picture?",
        "Where was this recorded?",
        "What is the first thing that happens?",
        "In a few words, what is this?",
        "What colors are the things in view?",
    ),
    "lists": ("Enumerate what happens, one event on each line.",),
    "JSON": (
        'Give me JSON for this clip, like {"what": "...", "where": "...", "details": ["..."]}.',
        'Produce a JSON object whose keys are "headline", "things" and "place".',
        "Convert what you see into JSON, with one field for the overview and one for the items.",
    ),
    "follow-ups": ("Go on.", "Which part matters most?"),
}


def ask(decoder: VideoSpecDecoder, tokens: int, turn: tuple[Video, tuple[str, str]]) -> tuple[str, Answer]:
    video, (kind, question) = turn
    options: dict[str, Any] = {"max_new_tokens": tokens, "do_sample": False}
    if kind != "follow-ups":
        return kind, decoder.generate(video, question, **options)
    chat = decoder.chat(video)
    chat.ask(QUESTIONS["short answers"][0], **options)
    return kind, chat.ask(question, **options)


def rows(results: Mapping[str, list[tuple[str, Answer]]]) -> Iterator[list[object]]:
    """The first method is the baseline, and has no row."""
    first, *others = results
    for kind, name in product(QUESTIONS, others):
        baseline, own = ([answer for its_kind, answer in results[side] if its_kind == kind] for side in (first, name))
        tokens = sum(answer.stats.new_tokens - 1 for answer in own)
        passes = sum(answer.stats.target_passes for answer in own)
        plain, drafted = (sum(answer.stats.decode_seconds for answer in side) for side in (baseline, own))
        equal = sum(one.token_ids == other.token_ids for one, other in zip(baseline, own, strict=True))
        rates = (f"{tokens / passes:.2f}", f"{plain / drafted:.2f}x") if passes else ("", "")
        yield [kind, name, tokens, *rates, f"{equal} of {len(own)}"]


def run(arguments: argparse.Namespace) -> Report:
    names = method_names(arguments.methods)
    if len(names) < 2:
        raise OptionError("--methods needs a baseline and at least one more, as in none,auto")
    videos = harness.load_videos(arguments)
    pool = ModelPool.from_arguments(arguments, prefill_cache_mb=None)
    methods = {name: partial(ask, pool.decoder(name), arguments.max_new_tokens) for name in names}
    questions = [(kind, question) for kind, own in QUESTIONS.items() for question in own]
    results = harness.take_turns(methods, list(product(videos, questions)))
    header = ["kind", "method", "tokens", "tokens/pass", "decode", f"equal to {names[0]}'s"]
    return Report(pool.device, [Table.of(header, rows(results))])
