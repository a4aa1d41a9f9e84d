"""How far each lossy option moves the model's output from float32's, and how much faster it is.

The exact model answers each video. Every variant is then fed those tokens, and its distribution for each next token is
compared with the exact model's.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm import ParallelVLMError, Video
from parallelvlm.answer import Stats
from parallelvlm.engine import call
from parallelvlm.engine.core import Engine
from parallelvlm.engine.sampling import Sampler
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.benchmarks.suites import GGUF_KINDS
from parallelvlm.eval.methods import Inputs
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models.template import first_turn
from parallelvlm.options import (
    QUESTION,
    WEIGHT_BITS,
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    MemoryOptions,
    PromptOptions,
    RedundancyOptions,
    WeightOptions,
    check_choice,
)
from parallelvlm.prompts.messages import Conversation
from parallelvlm.prompts.session import VideoSession
from parallelvlm.runtime.stack import run_to_end
from parallelvlm.system.timer import Timer

STOCK = "stock-bf16"
PEER = "llama.cpp:"  # and then a kind of file
HEADER = (
    "variant",
    "KL",
    "same top token",
    "visual tokens",
    "first token, s",
    "sooner",
    "tokens/s",
    "faster",
    "total, s",
)


class Decoded(NamedTuple):
    token_ids: list[int]
    logits: Tensor  # [tokens, vocabulary]
    stats: Stats


class Comparison(NamedTuple):
    divergence: float  # the mean KL divergence from the exact distribution, in nats
    same_top_token: float  # a share of the tokens
    stats: Stats | None  # of our own
    rate: float | None  # in tokens a second. transformers is not timed


class Variant(NamedTuple):
    precision: str = "exact"
    redundancy: RedundancyOptions = RedundancyOptions()
    weights: str | None = None


def variant_named(name: str) -> Variant:
    """The name is such as fast, or fast+skip-static+prune=0.5."""
    parts = dict(part.partition("=")[::2] for part in name.split("+"))
    try:
        weights = parts.keys() & WEIGHT_BITS
        if parts.keys() - {"fast", "skip-static", "prune", *weights} or len(weights) > 1:
            raise ValueError
        rate = float(parts["prune"]) if "prune" in parts else None
    except ValueError:
        kinds = "stock-bf16, llama.cpp:KIND, or fast, int8 or int4, skip-static and prune=RATE joined by +"
        raise OptionError(f"a variant is {kinds}; got {name!r}") from None
    redundancy = RedundancyOptions("skip-static" in parts, rate)
    return Variant("fast" if "fast" in parts else "exact", redundancy, next(iter(weights), None))


class ForcingPicker:
    """Keeps the logits. It writes `answer`, or with none, what the sampler picks."""

    def __init__(self, sampler: Sampler, answer: Sequence[int]) -> None:
        self._sampler, self._answer = sampler, answer
        self.logits: list[Tensor] = []
        self.max_new_tokens = sampler.max_new_tokens

    def pick(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, float]:
        self.logits.append(logits)
        return (self._answer[len(answer)], 0.0) if self._answer else self._sampler.pick(logits, answer)

    def finish_reason(self, answer: Sequence[int]) -> str | None:
        return "length" if len(answer) == self.max_new_tokens else None


def decode(
    engine: Engine, video: Video, redundancy: RedundancyOptions, tokens: int, forced: Sequence[int] = ()
) -> Decoded:
    """Writes so many tokens: the `forced` ones, or else greedily."""
    timer = Timer()
    turn = first_turn(QUESTION, None)
    session = VideoSession(engine, Conversation.about(video, FrameOptions()), redundancy, turn, PromptOptions())
    options = GenerationOptions(tokens, tokens, do_sample=False)
    request = session.request(*session.lay_out(turn, timer), options, timer)
    request.picker = picker = ForcingPicker(request.sampler, forced)
    (answer,) = call.run(call.Call(engine, request))
    return Decoded(answer.token_ids, torch.stack(picker.logits), answer.stats)


@torch.no_grad()
def stock_logits(model: Any, inputs: Inputs, answer: list[int]) -> Tensor:
    ids = torch.tensor([answer[:-1]], dtype=torch.long)
    tails = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": torch.zeros_like(ids)}
    longer = {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
    logits: Tensor = model(**{**inputs, **longer}, logits_to_keep=len(answer)).logits[0]
    return logits


def compare(exact: Tensor, other: Tensor, stats: Stats | None, rate: float | None = None) -> Comparison:
    exact, other = exact.double().log_softmax(-1), other.double().log_softmax(-1)
    divergence = (exact.exp() * (exact - other)).sum(-1).mean()
    same_top_token = (exact.argmax(-1) == other.argmax(-1)).double().mean()
    return Comparison(float(divergence), float(same_top_token), stats, stats.tokens_per_second if stats else rate)


class Peer:
    """llama.cpp's language model on the exact model's visual tokens, so that only weights and arithmetic differ."""

    def __init__(self, pool: ModelPool, folder: Path) -> None:
        from parallelvlm.eval.benchmarks import gguf_files

        if pool.checkpoint.family.axes > 1:
            raise OptionError("llama.cpp can be given the visual tokens of SmolVLM2 and LLaVA-OneVision only")
        self._path = folder / "model.gguf"
        gguf_files.write_language_model(pool.load_stock(pool.checkpoint), self._path)

    def compare(self, kind: str, embeddings: Tensor, exact: Decoded) -> Comparison:
        """Runs llama.cpp with flash attention or without, whichever is faster."""
        from parallelvlm.eval.benchmarks import llamacpp

        path, cells, runs = llamacpp.quantize(self._path, kind), len(embeddings) + len(exact.token_ids), []
        for flash_attention in (False, True):
            with ExitStack() as cleanup:
                runs.append(
                    llamacpp.Context(path, cells, 1, flash_attention, cleanup).forced(embeddings, exact.token_ids)
                )
        logits, seconds = min(runs, key=lambda run: run[1])
        return compare(exact.logits, logits, None, (len(logits) - 1) / seconds)


def measure(
    pool: ModelPool, videos: list[Video], names: list[str], tokens: int, peer: Peer | None = None
) -> dict[str, list[Comparison]]:
    """Compares each variant with the exact model on each video. The first entry is the exact model itself."""
    variants = {name: variant_named(name) for name in names if name != STOCK and not name.startswith(PEER)}

    @cache
    def engine(precision: str, weights: str | None) -> Engine:
        checkpoint = replace(pool.checkpoint, weights=WeightOptions(weights=weights))
        target = checkpoint.load(pool.device, pool.dtype, precision=precision)
        if target.precision != precision:
            raise ParallelVLMError(f'precision="{precision}" is not available here, so it cannot be measured')
        loaded = Engine(target, DraftOptions("none"), MemoryOptions(0))
        decode(loaded, Video(videos[0].frames[:1]), RedundancyOptions(), 1)  # warms up
        return loaded

    @lru_cache(1)
    def reference(index: int) -> Decoded:
        return decode(engine("exact", None), videos[index], RedundancyOptions(), tokens)

    @lru_cache(1)
    def embeddings(index: int) -> Tensor:
        target = engine("exact", None).target
        return run_to_end(target.encode(target.layout(videos[index], QUESTION, None), Timer())).embeddings

    bfloat16 = pool.load_stock(pool.checkpoint, torch.bfloat16) if STOCK in names else None

    def comparison(name: str, index: int) -> Comparison:
        video, exact = videos[index], reference(index)
        if name == STOCK:
            return compare(exact.logits, stock_logits(bfloat16, pool.inputs(video, QUESTION), exact.token_ids), None)
        if peer and name.startswith(PEER):
            return peer.compare(name.removeprefix(PEER), embeddings(index), exact)
        decoded = exact
        if variant := variants.get(name):
            decoded = decode(
                engine(variant.precision, variant.weights), video, variant.redundancy, tokens, exact.token_ids
            )
        return compare(exact.logits, decoded.logits, decoded.stats)

    return harness.take_turns({name: partial(comparison, name) for name in ("exact", *names)}, range(len(videos)))


def rows(results: Mapping[str, list[Comparison]]) -> Iterator[list[str]]:
    exact_seconds = mean(each.stats.first_token_seconds for each in results["exact"] if each.stats)
    exact_rate = mean(each.rate or 0 for each in results["exact"])
    for name, own in results.items():
        start, decoding, total = ["-"] * 3, ["-"] * 2, "-"
        if stats := [each.stats for each in own if each.stats]:
            visual_tokens = mean(each.visual_tokens for each in stats)
            seconds = mean(each.first_token_seconds for each in stats)
            start = [f"{visual_tokens:.0f}", f"{seconds:.2f}", f"{exact_seconds / seconds:.2f}x"]
            total = f"{mean(each.total_seconds for each in stats):.1f}"
        if rate := mean(each.rate or 0 for each in own):
            decoding = [f"{rate:.1f}", f"{rate / exact_rate:.2f}x"]
        divergence, same = mean(each.divergence for each in own), mean(each.same_top_token for each in own)
        yield [name, f"{divergence:.5f}", f"{same:.1%}", *start, *decoding, total]


def run(arguments: argparse.Namespace) -> Report:
    names = arguments.variants.split(",")
    for kind in (kinds := [name.removeprefix(PEER) for name in names if name.startswith(PEER)]):
        check_choice("a kind of llama.cpp's", kind, GGUF_KINDS)
    if kinds:
        harness.require_llama_cpp()
    videos = harness.load_videos(arguments)
    pool = ModelPool(arguments.model, "cpu", "float32")
    with TemporaryDirectory() as folder:
        results = measure(pool, videos, names, arguments.max_new_tokens, Peer(pool, Path(folder)) if kinds else None)
    footer = (
        f"Teacher-forced on {len(videos) * arguments.max_new_tokens} tokens, with no drafter. The figures are means."
    )
    return Report(pool.device, [Table.of(HEADER, rows(results)), footer])
