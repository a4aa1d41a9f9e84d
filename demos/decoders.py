"""Loads the demo's models. Precision is fixed when a model is loaded, so each precision has a copy of its own."""

import argparse
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.console import arguments as shared
from parallelvlm.console.waiting import flops_a_second
from parallelvlm.decoder import chooser_of, transcriber_of
from parallelvlm.demos.model_info import describe
from parallelvlm.demos.settings import Settings
from parallelvlm.kernels.cpu.int8 import Int8Backend
from parallelvlm.models.loading import Checkpoint, choose_device, choose_dtype
from parallelvlm.models.quantized.formats import LackingKernels, format_of
from parallelvlm.options import PRECISIONS, DraftOptions
from parallelvlm.prompts.frame_choice import FrameChooser
from parallelvlm.runtime.backends import cpu_backend


def _can_be_fast(checkpoint: Checkpoint, device: torch.device) -> bool:
    """Whether the fast precision is available, as far as can be told without loading the model again."""
    kernels = cpu_backend(device, torch.float32)
    if not kernels or checkpoint.weights.quantization_config:
        return False
    try:
        Int8Backend(kernels)
        if checkpoint.quantization:
            format_of(checkpoint.quantization)
    except (OSError, LackingKernels):
        return False
    return True


def _shares_weights(device: torch.device) -> bool:
    """On a CPU a decoder repacks its weights, so stock transformers needs a copy of its own."""
    return device.type != "cpu"


class Decoders:
    """`arguments` are the command's. Only the precision that they ask for is loaded at once."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self.device = arguments, choose_device(arguments.device)
        self.checkpoint = shared.open_checkpoint(arguments)
        self.dtype = choose_dtype(arguments.dtype, self.device, self.checkpoint.family.config)
        first = self._load(arguments.precision)
        flops_a_second(self.device, self.dtype)  # which is measured once, so do it while no job is running
        self.transcriber = transcriber_of(first)
        self.tokenizer = first.processor.tokenizer
        self.info = describe(self.checkpoint, first, arguments.drafter, arguments.draft_model)
        self.first_precision = first.precision
        switchable = self.first_precision == arguments.precision and _can_be_fast(self.checkpoint, self.device)
        self.precisions = PRECISIONS if switchable else (self.first_precision,)
        self._loaded, self._lock = {self.first_precision: first}, threading.Lock()
        self._drafting = lru_cache(4)(
            lambda precision, drafter, keep_ratio: self._loaded[precision].with_drafter(drafter, keep_ratio=keep_ratio)
        )

    def new_chooser(self) -> FrameChooser:
        """Makes a chooser for one job, since a chooser keeps every scan that it makes."""
        return chooser_of(self._loaded[self.first_precision])

    @cached_property
    def stock(self) -> Any:
        """The model as transformers runs it."""
        return self.checkpoint.load_stock(self.dtype, device_map=self._arguments.device_map or {"": self.device})

    def _load(self, precision: str) -> VideoSpecDecoder:
        flags = argparse.Namespace(**vars(self._arguments) | {"precision": precision})
        if _shares_weights(self.device) and self.checkpoint.is_loaded_as_stock:
            options = shared.given(flags, DraftOptions)
            options |= {"draft_model": flags.draft_model, "draft_device": flags.draft_device, "precision": precision}
            decoder = VideoSpecDecoder(self.stock, self.checkpoint.processor, **options)
        else:
            decoder = shared.load_decoder(flags, self.checkpoint)
        return decoder.with_drafter("auto")  # which loads the bundled drafter if it suits

    def get(self, settings: Settings, report: Callable[[str], None]) -> VideoSpecDecoder:
        """The other precision is loaded when it is first asked for. Visitors with equal settings get one decoder."""
        with self._lock:
            return self._get(settings, report)

    def _get(self, settings: Settings, report: Callable[[str], None]) -> VideoSpecDecoder:
        precision = settings.precision
        if precision not in self._loaded:
            report(f"Loading the model for {precision.title()}. This happens only once.")
            decoder = self._load(precision)
            if decoder.precision != precision:
                self.precisions = ("exact",)
                raise ParallelVLMError("Fast changes nothing for this model on this machine. Switch back to Exact.")
            self._loaded[precision] = decoder
        return self._drafting(precision, settings.drafter, settings.keep_ratio)
