"""The models that the methods of `eval` and `bench` run on."""

import argparse
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from parallelvlm import Video, VideoSpecDecoder
from parallelvlm.console import arguments as shared
from parallelvlm.drafting.pairs import known_drafter
from parallelvlm.drafting.registry import drafter_for
from parallelvlm.drafting.source import DraftSource
from parallelvlm.errors import OptionError
from parallelvlm.eval.method_names import FAST, STOCK_WAYS
from parallelvlm.eval.methods import CompiledStock, Inputs, Method, run_decoder, run_stock, stock_inputs
from parallelvlm.models.loading import Checkpoint, choose_device, choose_dtype
from parallelvlm.options import DraftOptions, HubOptions, WeightOptions

LOOKUP_TOKENS = 3  # for stock prompt lookup, where every further row costs a CPU dearly


@dataclass
class ModelPool:
    """Loads each model when a method first needs it, and shares it among the methods."""

    model: str
    device_name: str | torch.device = "auto"
    dtype_name: str = "auto"
    precision: str = "exact"
    device_map: str | None = None
    draft_model: str | None = None
    draft_device: str | None = None
    draft_options: dict[str, Any] = field(default_factory=dict)
    hub: HubOptions = field(default_factory=HubOptions)
    weights: WeightOptions = field(default_factory=WeightOptions)
    prefill_cache_mb: float | None = 0  # so that no method is timed on frames that it has seen
    _decoders: dict[str, VideoSpecDecoder] = field(default_factory=dict, init=False)  # by precision

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace, **changes: Any) -> "ModelPool":
        """The command has the model's flags, and may have those for drafting and for a device map."""
        values = {
            "device_name": arguments.device,
            "dtype_name": arguments.dtype,
            "precision": arguments.precision,
            **{name: getattr(arguments, name, None) for name in ("device_map", "draft_model", "draft_device")},
            "draft_options": shared.given(arguments, DraftOptions),
            "hub": shared.chosen(arguments, HubOptions),
            "weights": shared.chosen(arguments, WeightOptions),
        }
        return cls(arguments.model, **values | changes)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint.open(self.model, self.hub, self.weights)
        checkpoint.check_template()  # or a model with none would fail on each sample in turn
        return checkpoint

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.device_name)

    @cached_property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.dtype_name, self.device, self.checkpoint.family.config)

    def _given(self, drafter: str) -> str | None:
        suits = self.draft_model and drafter_for(DraftSource(self.checkpoint, self.draft_model)) == drafter
        return self.draft_model if suits else None

    @property
    def small(self) -> str | None:
        return self._given("small") or known_drafter(self.checkpoint.name)

    def load_stock(self, checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
        return checkpoint.load_stock(dtype or self.dtype, device_map=self.device_map or {"": self.device})

    @cached_property
    def stock(self) -> Any:
        return self.load_stock(self.checkpoint)

    def _base_decoder(self, precision: str) -> VideoSpecDecoder:
        if precision not in self._decoders:
            options: dict[str, Any] = {"precision": precision, "prefill_cache_mb": self.prefill_cache_mb}
            options |= self.draft_options
            if self.device.type != "cpu" and self.checkpoint.is_loaded_as_stock:  # so they share the weights
                self._decoders[precision] = VideoSpecDecoder(self.stock, self.checkpoint.processor, "none", **options)
            else:
                has_map = self.device_map and self.device.type != "cpu"
                options |= {"device_map": self.device_map} if has_map else {"device": self.device}
                self._decoders[precision] = VideoSpecDecoder.from_pretrained(
                    self.checkpoint, "none", dtype=self.dtype, **options
                )
        return self._decoders[precision]

    @property
    def weight_bytes(self) -> int:
        """The bytes that a decoder reads in a step, which are the same at either precision."""
        return self._base_decoder(next(iter(self._decoders), self.precision)).weight_bytes

    def inputs(self, video: Video, question: str) -> Inputs:
        return stock_inputs(self.checkpoint.processor, video, question)

    def method(self, name: str) -> Method:
        """Raises a ParallelVLMError if this model has no such drafter."""
        if (name.removesuffix(FAST) == "small" or name.endswith("-assistant")) and not self.small:
            raise OptionError("no small drafter is known for this model; name one with --draft-model")
        if name in STOCK_WAYS:
            return self._stock_method(name)
        return partial(run_decoder, self.decoder(name))

    @cached_property
    def _stock_in_bfloat16(self) -> Any:
        return self.stock if self.dtype == torch.bfloat16 else self.load_stock(self.checkpoint, torch.bfloat16)

    def _stock_method(self, name: str) -> Method:
        model = self._stock_in_bfloat16 if "-bf16" in name else self.stock
        if name.endswith("-assistant") and self.small:
            assistant = self.load_stock(self.checkpoint.open_sibling(self.small), model.dtype)
            return partial(run_stock, model, assistant_model=assistant)
        if name.endswith("-lookup"):
            return partial(run_stock, model, prompt_lookup_num_tokens=LOOKUP_TOKENS)
        return CompiledStock(model) if name.endswith("-compiled") else partial(run_stock, model)

    def decoder(self, name: str, **options: Any) -> VideoSpecDecoder:
        """Makes a method's decoder. `auto` may use the draft models of all that were made before at its precision."""
        if name.endswith(FAST) and self.device.type != "cpu":
            raise OptionError('precision="fast" is for CPUs')
        precision = "fast" if name.endswith(FAST) else self.precision
        name = name.removesuffix(FAST)
        draft_model = self.draft_model if name == "auto" else self.small if name == "small" else self._given(name)
        device = self.draft_device if draft_model and draft_model == self.small else None
        decoder = self._base_decoder(precision).with_drafter(name, draft_model, draft_device=device, **options)
        self._decoders[precision] = decoder
        return decoder
