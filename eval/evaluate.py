"""Runs each method on each sample, a video at a time."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any, NamedTuple

from parallelvlm import Chat, ParallelVLMError, Video, VideoSpecDecoder
from parallelvlm.engine.detokenizer import AnswerText
from parallelvlm.errors import first_line
from parallelvlm.eval.methods import TimedAnswer, stock_inputs
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.eval.sets.sample import Sample
from parallelvlm.models.template import Template, first_turn
from parallelvlm.options import FrameOptions, PromptOptions, RedundancyOptions
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.prompts.frame_choice import FrameChooser, PromptMedia
from parallelvlm.prompts.narration import Narration
from parallelvlm.speech.transcriber import Transcriber
from parallelvlm.video.source import Source

WARM_UP_TOKENS = 4
Ask = Callable[[str, int], TimedAnswer]  # a prompt, and max_new_tokens
Result = dict[str, Any]


class MethodConfig(NamedTuple):
    method: str
    keep_ratio: float
    draft_size: int | None


def sweep(methods: Sequence[str], ratios: Sequence[float], sizes: Sequence[int | None]) -> dict[str, MethodConfig]:
    """Returns each configuration by its name. A method is swept over only what it uses."""
    named = {}
    for method in methods:
        drafts = not method.startswith(("none", "stock"))
        own_ratios = ratios if drafts and not method.startswith("lookup") else ratios[:1]
        own_sizes = sizes if drafts else sizes[:1]
        for ratio, size in product(own_ratios, own_sizes):
            name = method + f" keep={ratio:g}" * (len(own_ratios) > 1) + f" size={size}" * (len(own_sizes) > 1)
            named[name] = MethodConfig(method, ratio, size)
    return named


def _ask_decoder(decoder: VideoSpecDecoder, video: Video, about: dict[str, Any]) -> Ask:
    """The first question goes to a chat. That holds the video's prefix, whatever its size, for the later ones."""
    chats: list[Chat] = []

    def ask(prompt: str, tokens: int) -> TimedAnswer:
        options: dict[str, Any] = {"max_new_tokens": tokens, "do_sample": False}
        if chats:
            return TimedAnswer.of(decoder.generate(video, prompt, **options, **about))
        began, chat = time.perf_counter(), decoder.chat(video, **about)
        preparing, run = time.perf_counter() - began, TimedAnswer.of(chat.ask(prompt, **options))
        chats.append(chat)
        return replace(run, first_token_seconds=run.first_token_seconds + preparing)

    return ask


class Evaluator:
    def __init__(
        self,
        pool: ModelPool,
        named: Mapping[str, MethodConfig],
        frames: FrameOptions,
        speech: SpeechOptions,
        redundancy: RedundancyOptions,
        variables: dict[str, Any] | None = None,
    ) -> None:
        """`variables` are for the chat template."""
        self._pool, self._frames, self._redundancy, self._warm = pool, frames, redundancy, False
        template = Template(pool.checkpoint.processor, pool.checkpoint.family).given(
            PromptOptions(chat_template_kwargs=variables)
        )
        self._chooser, self._variables = FrameChooser(template, pool.device.type), variables
        self._speech, self._transcriber = (
            speech.with_named_model(),
            Transcriber(pool.device, pool.checkpoint.repository.hub),
        )
        self._thinking = template.thinking_after(template.any_prompt())
        self._stock = {
            name: pool.method(each.method) for name, each in named.items() if each.method.startswith("stock")
        }
        self._decoders = {
            name: pool.decoder(each.method, keep_ratio=each.keep_ratio, draft_size=each.draft_size)
            for name, each in named.items()
            if name not in self._stock
        }

    def _read(self, longest: Sample, frames: FrameOptions) -> tuple[Video, Narration]:
        """What a decoder would take of the file for its longest question, so that every method gets the same."""
        chooser, prompt, speech = self._chooser, first_turn(longest.prompt, None), longest.speech(self._speech)
        media = PromptMedia([chooser.choose_for(prompt, longest.path, frames, must_fit=False)])
        file = Source(longest.path) if speech.transcript and longest.path.is_file() else None
        heard = self._transcriber.transcript(file, speech, frames.time_range)
        narration = Narration([heard], chooser.template, speech.max_transcript_tokens, self._pool.device.type)
        if not self._redundancy.skip_static:
            narration.fit(chooser, prompt, media)
            media = chooser.fitted(narration.added_to(prompt).messages, media)
        return media.videos[0].as_told(), narration

    def _about(self, name: str, video: Video) -> Ask:
        """Every method's clock starts at the decoded frames."""
        if name in self._decoders:
            about = asdict(self._redundancy) | {"chat_template_kwargs": self._variables}
            return _ask_decoder(self._decoders[name], video, about)

        def ask(prompt: str, tokens: int) -> TimedAnswer:
            began = time.perf_counter()
            try:
                inputs = stock_inputs(self._pool.checkpoint.processor, video, prompt, **self._variables or {})
                preparing, run = time.perf_counter() - began, self._stock[name](inputs, tokens)
            except Exception as error:  # one sample must not end a long run, however transformers fails on it
                raise ParallelVLMError(f"transformers failed: {first_line(error)}") from error
            return replace(run, first_token_seconds=run.first_token_seconds + preparing)

        return ask

    def _warm_up(self, video: Video) -> None:
        if not self._warm:
            for name in (*self._stock, *self._decoders):
                self._result(self._about(name, Video(video.frames[:1])), "What is this?", WARM_UP_TOKENS, False)
        self._warm = True

    def _result(self, ask: Ask, prompt: str, tokens: int, timed: bool) -> Result:
        try:
            run = ask(prompt, tokens)
        except ParallelVLMError as error:
            return {"error": str(error)}
        written = AnswerText(self._pool.checkpoint.processor.tokenizer, self._thinking)
        return {
            "error": None,
            "text": written.piece(run.token_ids, final=True).strip(),
            **({} if written.reasoning is None else {"reasoning": written.reasoning}),
            "token_ids": run.token_ids,
            "gaps": [float(f"{min(gap, 1e9):.4g}") for gap in run.gaps],
            "drafter": run.drafter,
            "lossy": run.lossy,
            "decoded_tokens": run.decoded,
            "passes": run.passes,
            "first_token_seconds": run.first_token_seconds if timed else None,
            "decode_seconds": run.decode_seconds,
        }

    def run(
        self, samples: Mapping[int, Sample], wanted: Mapping[str, Sequence[int]]
    ) -> Iterator[tuple[int, str, Result]]:
        """The `samples` about one stretch of one video, and which of them each method still has to answer.

        Only the first question has its first token timed: for the others, a decoder has encoded the video already.
        """
        first, video, problem = min(samples), None, ""
        stretch = samples[first].stretch
        frames = replace(self._frames, start=stretch[0], end=stretch[1]) if stretch else self._frames
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                video, narration = self._read(max(samples.values(), key=lambda each: len(each.prompt)), frames)
            except ParallelVLMError as error:
                problem = str(error)
        about = {"warnings": sorted({str(each.message) for each in caught if each.category is UserWarning})}
        if video:
            self._warm_up(video)
        for name, numbers in wanted.items():
            ask = self._about(name, video) if video else None
            for number in numbers:
                sample, result = samples[number], dict[str, Any](error=problem)
                if ask:
                    narrated = narration.added_to(first_turn(sample.prompt, None))
                    result = self._result(ask, narrated.questions[0], sample.max_new_tokens, number == first)
                    result |= {"transcript_cues": len(narrated.cues)} if narrated.cues else {}
                yield number, name, result | about
