"""The same question through stock transformers and through the decoder, one after the other."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from parallelvlm import Progress, VideoSpecDecoder
from parallelvlm.demos.decoders import Decoders
from parallelvlm.errors import OptionError, memory_advice
from parallelvlm.eval.methods import Inputs, TimedAnswer, run_decoder, run_stock, stock_inputs
from parallelvlm.models.template import first_turn
from parallelvlm.prompts.frame_choice import ChosenVideo, PromptMedia
from parallelvlm.prompts.narration import Narration
from parallelvlm.speech import Transcript

Report = Callable[[str, float | None], None]  # takes a stage and how much of it is done, and raises to stop


class NamedRun(NamedTuple):
    name: str
    run: TimedAnswer


class Race:
    def __init__(self, decoders: Decoders, max_transcript_tokens: int | None) -> None:
        self._decoders, self._max_transcript_tokens = decoders, max_transcript_tokens

    @cached_property
    def _stock(self) -> Any:
        model, tokenizer = self._decoders.stock, self._decoders.tokenizer
        run_stock(model, tokenizer("Ready", return_tensors="pt", return_token_type_ids=False), 2)  # warms up
        return model

    def inputs(self, video: ChosenVideo, heard: Transcript, question: str) -> Inputs:
        """The processor's output for the frames and the text of a chat's first turn."""
        chooser = self._decoders.new_chooser()
        prompt, media = first_turn(question, None), PromptMedia([video])
        narration = Narration([heard], chooser.template, self._max_transcript_tokens, self._decoders.device.type)
        narration.fit(chooser, prompt, media)
        narrated = narration.added_to(prompt)
        (text,), (video,) = narrated.questions, chooser.fitted(narrated.messages, media).videos
        for token in map(str, self._decoders.tokenizer.get_added_vocab()):
            if token in question:
                raise OptionError("Stock transformers would take part of that question for a control token. Reword it.")
            if token in text:
                raise OptionError("Stock transformers would take part of the transcript for a control token.")
        return stock_inputs(chooser.template.processor, video.as_told(), text)

    def run(self, decoder: VideoSpecDecoder, inputs: Inputs, tokens: int, report: Report) -> Iterator[NamedRun]:
        """Both are greedy, and both start from the same `inputs` with nothing cached."""

        def on_progress(progress: Progress) -> None:
            report(f"Racing parallelvlm: {'decoding' if progress.stage == 'decode' else 'encoding'}", None)

        speculative = run_decoder(decoder, inputs, tokens, on_progress=on_progress)
        yield NamedRun("parallelvlm, Fast" if "precision" in speculative.lossy else "parallelvlm", speculative)
        report("Loading stock transformers", None)
        with ExitStack() as hooks, memory_advice("running stock transformers", "lower the number of frames"):
            stock, written = self._stock, [0]

            def after_layer(*_: object) -> None:
                report("Racing stock transformers: " + (f"token {written[0]}" if written[0] else "encoding"), None)

            def after_token(*_: object) -> None:
                written[0] += 1

            # `generate` cannot be stopped while it encodes, so the layers of its towers look for the signal.
            lists = [part for part in stock.modules() if isinstance(part, nn.ModuleList)]
            text_layers = stock.get_decoder().layers
            for layer in [text_layers[-1], *(layer for part in lists if part is not text_layers for layer in part)]:
                hooks.enter_context(layer.register_forward_hook(after_layer))
            hooks.enter_context(stock.lm_head.register_forward_hook(after_token))
            run = run_stock(stock, inputs, tokens)
        yield NamedRun("stock transformers", run)
