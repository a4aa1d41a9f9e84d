"""Checkpoints from the hub or a folder. Whatever can be refused is refused before any weight is fetched."""

import os
import warnings
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.quantizers.auto import AutoHfQuantizer

from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.models.families import FAMILIES, Family, family_of, unsupported
from parallelvlm.models.generation_config import check_generation_config, with_end_of_turn
from parallelvlm.models.hub import Repository
from parallelvlm.models.load_report import check_load_report
from parallelvlm.models.lora import Adapter
from parallelvlm.models.quantized.formats import Format, LackingKernels, format_of
from parallelvlm.models.quantized.matrices import HALF_TYPES, StoredMatrices
from parallelvlm.models.quantized.replacing import Replacement, ReplacingConfig
from parallelvlm.models.renaming import with_current_skip_list
from parallelvlm.models.template import template_problem, with_template
from parallelvlm.models.vlm import Vlm
from parallelvlm.options import DTYPES, WEIGHT_BITS, HubOptions, WeightOptions, check_choice
from parallelvlm.runtime.backends import cpu_backend
from parallelvlm.runtime.cards import card_problem, default_device
from parallelvlm.runtime.weights import mark_private

DeviceMap = str | dict[str, int | str | torch.device] | None
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one holds a vocabulary
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
WEIGHT_FILES = [f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in (".index.json", "")]


def choose_device(device: str | torch.device, name: str = "device") -> torch.device:
    if device == "auto":
        return default_device()
    try:
        chosen = torch.device(device)
        if problem := card_problem(chosen):
            raise OptionError(f"{name} {device!r} is not available: {problem}")
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise OptionError(f"{name} {device!r} is not available: {first_line(error)}") from error
    return chosen


def choose_dtype(dtype: str | torch.dtype, device: torch.device, config: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    if name != "auto" or device.type == "cpu":
        return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(name, torch.float32)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16  # there bfloat16 has no fused attention, so memory would grow with the prompt's square
    declared = (config.dtype, config.get_text_config().dtype)
    return next((half for half in declared if half in HALF_TYPES.values()), torch.bfloat16)


def _base_and_adapter(given: Repository) -> tuple[Repository, Repository, Adapter | None]:
    """The model, where its small files are, and an adapter if that is what was given.

    Some trainers leave a config.json beside an adapter, so it takes weights to make a model.
    """
    try:
        given.config()
    except ParallelVLMError:
        if not (adapter := Adapter.find(given)):
            raise
    else:
        with given.reading("config"):
            files = given.small_files()
            if not Adapter.find(files) or any(map(given.find, WEIGHT_FILES)):
                return given, files, None
        adapter = Adapter.open(given)
    base = adapter.base()
    with base.reading("config"):
        return base, base.small_files(), adapter


def _load_processor(model: Repository, files: Repository) -> Any:
    with model.reading("tokenizer or processor", files.name):
        if not any(map(files.find, TOKENIZER_FILES)):  # transformers would make up an empty one
            problem = f"{model.name} has no tokenizer files, such as tokenizer.json"
            raise ParallelVLMError(f"{problem}; copy them from the model that it was made from")
        return with_template(AutoProcessor.from_pretrained(files.name, **files.keywords))


def _processor_for(adapter: Adapter, model: Repository, files: Repository) -> tuple[Any, Any]:
    """The processor, and the adapter's own tokenizer or None. Training may have changed the template or the tokens."""
    with adapter.repository.reading("tokenizer or processor"):
        own = adapter.repository.small_files()
        if not any(map(own.find, TOKENIZER_FILES)):
            return _load_processor(model, files), None
        if any(map(own.find, PROCESSOR_FILES)):
            processor = with_template(AutoProcessor.from_pretrained(own.name, **own.keywords))
        else:
            processor = _load_processor(model, files)
            processor.tokenizer = AutoTokenizer.from_pretrained(own.name, **own.keywords)
    return processor, processor.tokenizer


def _check_vocabulary(name: str, family: Family, tokenizer: Any) -> None:
    """A token that was added and is never used, such as one for padding, may lie beyond the embedding."""
    size = family.config.get_text_config().vocab_size
    if (highest := max(tokenizer.vocab_size - 1, *family.placeholder_ids)) >= size:
        problem = f"the config.json of {name} has vocab_size={size}, but the model uses token ids up to {highest}"
        raise ParallelVLMError(f"{problem}; set it to the number of rows in the embedding")


@dataclass(frozen=True)
class Checkpoint:
    """A model's config and processor, with its weights still to come."""

    repository: Repository
    family: Family
    processor: Any
    files: Repository  # where its small files are, and its weights too once they have been fetched
    weights: WeightOptions = field(default_factory=WeightOptions)
    adapter: Adapter | None = None

    @classmethod
    def open(
        cls, source: str | os.PathLike[str], hub: HubOptions | None = None, weights: WeightOptions | None = None
    ) -> "Checkpoint":
        (model, files, adapter), weights = _base_and_adapter(Repository.of(source, hub)), weights or WeightOptions()
        if weights.adapter is not None:
            if adapter:
                raise OptionError(
                    f"{source} is an adapter already; give its base model with the adapter {weights.adapter}"
                )
            adapter = Adapter.open(Repository.of(weights.adapter, model.hub.at()))
        if adapter:
            adapter.config()
        if (model_type := str(model.config().get("model_type"))) not in FAMILIES:
            raise unsupported(f"{model_type} of {model.name}")
        with model.reading("config"):
            family = family_of(AutoConfig.from_pretrained(files.name, **files.keywords))
            if generation_config := files.find("generation_config.json"):
                check_generation_config(Path(generation_config))
        processor, own = _processor_for(adapter, model, files) if adapter else (_load_processor(model, files), None)
        _check_vocabulary(model.name, family, processor.tokenizer)
        if adapter:
            family.config.get_text_config().vocab_size = adapter.vocabulary_size(family, own)
        checkpoint = cls(model, family, processor, files, weights, adapter)
        if getattr(checkpoint.processor, "chat_template", None):  # `generate_from_inputs` needs none
            checkpoint.check_template()
        return checkpoint

    @classmethod
    def of(cls, model: Vlm) -> "Checkpoint":
        """The checkpoint for a model that the caller has loaded."""
        source = Repository.of(model.name)
        return cls(source, model.family, model.processor, source)

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def quantization(self) -> dict[str, Any]:
        """The settings of a checkpoint that is stored quantised. Else it is empty."""
        configs = (self.family.config, self.family.config.get_text_config())
        return dict(next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), {}))

    @property
    def is_loaded_as_stock(self) -> bool:
        """Whether, on a GPU, a decoder and transformers can share one copy of its weights."""
        return not (self.quantization or self.weights.weights)

    def sibling(self, source: str | os.PathLike[str]) -> Repository:
        """A draft model's files, with this one's token and cache."""
        return Repository.of(source, self.repository.hub.at())

    def open_sibling(self, source: str | os.PathLike[str]) -> "Checkpoint":
        """A small draft model, which loads as this one does, but for the revision and the adapter."""
        return Checkpoint.open(source, self.repository.hub.at(), replace(self.weights, adapter=None))

    def check_template(self) -> None:
        """Refuses a chat template that cannot write a question about a video."""
        if problem := template_problem(self.processor):
            remedy = "copy chat_template.jinja from the model that it was made from"
            raise ParallelVLMError(f"the chat template of {self.name} {problem}; {remedy}")

    def load_stock(self, dtype: torch.dtype, **placement: Any) -> Any:
        """The model as transformers runs it, with any adapter applied. It stops where the engine does."""
        settings = self.quantization
        if settings and not AutoHfQuantizer.supports_quant_method(settings):  # transformers would ignore its scales
            problem = f"{self.name} is quantised with {settings.get('quant_method')}, which transformers cannot load"
            raise ParallelVLMError(f'{problem}; give the model that it was made from, with weights="int4" or "int8"')
        options = {"config": self._quantised_config(), "quantization_config": self.weights.quantization_config}
        return self._finished(self._load_weights(dtype=dtype, **options, **placement))

    def _load_weights(self, **options: Any) -> Any:
        """The model as transformers loads it, unless its weights do not fit its config."""
        options["attn_implementation"] = self.weights.attn_implementation
        given = {key: value for key, value in options.items() if value is not None}
        with self.repository.reading("weights"):
            model, report = self.repository.load(AutoModelForImageTextToText, ignore_mismatched_sizes=True, **given)
        check_load_report(self.name, model, report)
        return model

    def _finished(self, model: Any) -> Any:
        model.generation_config = with_end_of_turn(model.generation_config, self.family, self.processor.tokenizer)
        return self.adapter.applied_to(model, self.family) if self.adapter else model

    def load(
        self,
        device: torch.device,
        wanted: torch.dtype,
        device_map: DeviceMap = None,
        tensor_parallel: bool = False,
        precision: str = "exact",
    ) -> Vlm:
        placement: dict[str, Any] = {"device_map": {"": device}} if device.type != "cpu" else {}
        offloaded = None
        if device_map is not None:  # transformers joins a checkpoint's experts, so to offload them it writes them anew
            offloaded = TemporaryDirectory(prefix="parallelvlm-offload-")
            placement = {"device_map": device_map, "offload_folder": offloaded.name}
        if tensor_parallel:
            if self.adapter:
                raise OptionError("tensor_parallel takes no adapter; merge it with peft, and give the saved model")
            placement = {"distributed_config": DistributedConfig(tp_size=self._ranks())}
        bits = WEIGHT_BITS.get(self.weights.weights or "")
        try:
            model = self._load_for_kernels(device, wanted, placement, bits)
        except LackingKernels as lack:
            if bits:
                raise OptionError(f'weights="{self.weights.weights}" cannot be used with {lack}') from None
            problem = f"parallelvlm has no kernels for {lack}, so {self.name} runs on that format's own library"
            warnings.warn(f"{problem}, which can be several times slower; see docs/models.md", stacklevel=3)
            model = self.load_stock(wanted, **placement or {"device_map": {"": device}})
        if offloaded:
            weakref.finalize(model, offloaded.cleanup)
        mark_private(model)
        adapter = self.adapter.repository.name if self.adapter else None
        options: dict[str, Any] = {"dtype": wanted, "precision": precision, "adapter": adapter, "weight_bits": bits}
        return Vlm(model, self.processor, owns_model=True, **options)

    def _load_for_kernels(
        self, device: torch.device, dtype: torch.dtype, placement: dict[str, Any], bits: int | None
    ) -> Any:
        """Raises LackingKernels if it is quantised in a way that needs another library."""
        is_packed = not placement and cpu_backend(device, dtype)
        bits = None if is_packed else bits  # those kernels round each matrix as they pack it
        with ExitStack() as closing, self.repository.reading("weights", self.files.name):
            format = self._format(device, placement, rounds=bool(bits))
            matrices = StoredMatrices(self._weight_files() if is_packed or format or bits else (), format, closing)
            if (format or bits) and not matrices.names:
                raise LackingKernels("weights that are not in safetensors files")
            # Weights that will be packed back into 16 bits need never be widened all at once. A merge would be rounded.
            half, wide = matrices.half_type(self.family.wide_vectors) if is_packed and not self.adapter else (None, {})
            if format or bits:
                replacement = Replacement(matrices, self.family, bits)
                options = {
                    "config": self._plain_config(matrices),
                    "quantization_config": ReplacingConfig(replacement.replace),
                }
                replacement.fill(model := self._load_weights(dtype=half or dtype, **options, **placement))
                del model.config.quantization_config  # it holds the files
            else:
                model = self._load_weights(dtype=half or dtype, **placement)
        for name, values in wide.items():
            model.get_decoder().get_parameter(name[name.index("layers.") :]).data = values
        return self._finished(model)

    def _format(self, device: torch.device, placement: dict[str, Any], rounds: bool) -> Format | None:
        if given := self.weights.quantization_config:
            raise LackingKernels(f"a quantization_config of {dict(given).get('quant_method', 'bitsandbytes')}")
        if not (self.quantization or rounds):
            return None
        if "distributed_config" in placement:
            raise LackingKernels("quantised layers under tensor_parallel")
        if not rounds and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise LackingKernels("quantised layers on cards before Ampere")
        return format_of(self.quantization) if self.quantization else None

    def _ranks(self) -> int:
        if "WORLD_SIZE" not in os.environ:
            raise OptionError("tensor_parallel needs a process for each device: start the program with torchrun")
        ranks, heads = int(os.environ["WORLD_SIZE"]), self.family.config.get_text_config().num_key_value_heads
        if heads % ranks:
            raise OptionError(f"{ranks} processes cannot share the {heads} key-value heads of {self.name} evenly")
        return ranks

    def _weight_files(self) -> list[str]:
        return self.files.safetensors_files() or self.repository.safetensors_files()

    def _quantised_config(self) -> Any:
        """The config of a checkpoint that is stored quantised, with current names in its skip list. Else None."""
        if not self.quantization:
            return None
        with self.repository.reading("weights", self.files.name):
            config = AutoConfig.from_pretrained(self.files.name, **self.files.keywords)
            config.quantization_config = with_current_skip_list(self.quantization, self.family, self._weight_files())
        return config

    def _plain_config(self, matrices: StoredMatrices) -> Any:
        """The config as if the checkpoint were not quantised. A quantised head cannot be tied to the embedding."""
        config = AutoConfig.from_pretrained(self.files.name, **self.files.keywords)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
            if any(name.endswith("lm_head") for name in matrices.quantized):
                part.tie_word_embeddings = False
        return config


def local_tokenizer(model: Any) -> Any:
    """The tokenizer that was saved with a loaded model, if it is on this machine."""
    with suppress(OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
        if set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()):  # with no files, an empty one is made up
            return tokenizer
    return None
