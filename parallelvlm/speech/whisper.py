"""Whisper, run by transformers, on a batch of windows."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from parallelvlm.answer import Cue
from parallelvlm.errors import OptionError, memory_advice
from parallelvlm.models.hub import Repository
from parallelvlm.models.load_report import check_load_report
from parallelvlm.runtime.backends import cpu_backend, keep_threads_within_quota
from parallelvlm.runtime.packing import PackedLinear, Packer, is_plain_linear
from parallelvlm.speech.voice import Window
from parallelvlm.video.sound import RATE
from parallelvlm.video.subtitles import plain_text

MOST_TOKENS = 224  # for a window, as in OpenAI's own decoding
LOOP_COMPRESSION = 2.4  # OpenAI's bound too: text that compresses better is the model repeating itself
LEAST_OVERLAP = 0.3  # seconds of an utterance that a cue must have, to be taken as its words
AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}

# Whisper's `generate` makes transformers warn of transformers' own arguments.
logging.getLogger("transformers.generation.utils").addFilter(
    lambda record: not ("together with generation-related" in str(record.msg) and "suppress_tokens" in str(record.msg))
)


def _pack(model: nn.Module) -> None:
    """On a CPU, moves the linear layers onto the kernels."""
    if backend := cpu_backend(torch.device("cpu"), torch.float32):
        packer = Packer(backend, model, frees_weights=True)
        for module in list(model.modules()):
            for name, child in module.named_children():
                if is_plain_linear(child):
                    setattr(module, name, PackedLinear(packer.pack(child)))


class Whisper:
    def __init__(self, repository: Repository, device: torch.device) -> None:
        self.name = repository.name
        if (kind := repository.config().get("model_type")) != "whisper":
            raise OptionError(f"the speech model must be a Whisper model, and {self.name} is of the type {kind}")
        keep_threads_within_quota()
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        with repository.reading("speech model"):
            files = repository.small_files()
            self._processor: Any = WhisperProcessor.from_pretrained(files.name, **files.keywords)
            model, report = repository.load(WhisperForConditionalGeneration, dtype=dtype)
            check_load_report(self.name, model, report)
            self._model, self._device, self._dtype = model.to(device), device, dtype
        if device.type == "cpu":
            _pack(model)
        settings = model.generation_config
        tokens = getattr(settings, "lang_to_id", {}) if getattr(settings, "is_multilingual", False) else {}
        self._languages: dict[int, str] = {number: token for token, number in tokens.items()}  # such as "<|en|>"

    def _inputs(self, windows: Sequence[Window]) -> dict[str, torch.Tensor]:
        samples = [window.sound.samples for window in windows]
        inputs = self._processor.feature_extractor(
            samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        return dict(inputs.to(self._device, self._dtype))

    @torch.inference_mode()
    def language_token(self, code: str | None, windows: Sequence[Window]) -> str | None:
        """The token for `code`, or else for what it hears in the fullest window. None if it knows only English."""
        token = f"<|{'jw' if code == 'jv' else code}|>"
        if code and token not in (self._languages.values() or ["<|en|>"]):
            raise OptionError(f"{self.name} does not know the language {code}")
        if code or not self._languages:
            return token if self._languages else None
        fullest = max(windows, key=lambda window: window.spoken_seconds)
        return self._languages[int(self._model.detect_language(self._inputs([fullest])["input_features"]))]

    @torch.inference_mode()
    def transcribe(self, windows: Sequence[Window], language: str | None) -> Iterator[Cue]:
        task = {"language": language, "task": "transcribe"} if language else {}
        limit = {"max_length": min(MOST_TOKENS, self._model.config.max_target_positions // 2)}
        with memory_advice("transcribing", "choose a smaller speech_model"):
            written = self._model.generate(
                **self._inputs(windows), **task, **limit, num_beams=1, return_timestamps=True, return_segments=True
            )
        for window, segments in zip(windows, written["segments"], strict=True):
            for segment in segments:
                text = plain_text(self._processor.tokenizer.decode(segment["tokens"], **AS_WRITTEN))
                start, end = (window.sound.start + float(segment[edge]) for edge in ("start", "end"))
                if cue := as_spoken(Cue(start, end, text), window):
                    yield cue


def as_spoken(cue: Cue, window: Window) -> Cue | None:
    """Without the silence at its ends. None if nobody speaks during it, or if it is a loop or has no word."""
    data = cue.text.encode()
    if not any(map(str.isalnum, cue.text)) or len(data) > LOOP_COMPRESSION * len(zlib.compress(data)):
        return None
    shared = [(max(start, cue.start), min(end, cue.end)) for start, end in window.utterances]
    spoken = [(start, end) for start, end in shared if end - start >= min(LEAST_OVERLAP, (cue.end - cue.start) / 2)]
    return Cue(round(max(spoken[0][0], 0), 2), round(max(spoken[-1][1], 0), 2), cue.text) if spoken else None
