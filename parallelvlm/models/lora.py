"""LoRA adapters, and peft's other kinds that change weights. peft is imported only when there is one."""

import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.models.added_tokens import added_ids, resize_vocabulary, saved_size, trained_ids
from parallelvlm.models.families import Family
from parallelvlm.models.hub import REPAIR, Repository
from parallelvlm.models.renaming import current_name
from parallelvlm.system.storage import read_json

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MISFIT = ".*(missing|unexpected) adapter keys"  # peft only warns, and the model would answer as if it had no adapter


def _check_kind(name: str, config: Any) -> None:
    """These act on the prompt, or on a part of it, inside peft's own `generate`."""
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise OptionError(f"{name} is a prompt-tuning or activated adapter; only those that change weights can run")


def unwrapped(model: Any) -> Any:
    """The model inside a `PeftModel`. Its adapted layers stay as they are, and run as themselves."""
    if not type(model).__module__.startswith("peft."):
        return model
    for name, config in model.peft_config.items():
        _check_kind(f"the adapter {name!r}", config)
    return model.base_model.model


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    settings: dict[str, Any]  # adapter_config.json

    @classmethod
    def _read(cls, repository: Repository) -> "Adapter | None":
        path = repository.find("adapter_config.json")
        return cls(repository, read_json(Path(path), REPAIR)) if path else None

    @classmethod
    def find(cls, repository: Repository) -> "Adapter | None":
        with suppress(OSError, ValueError):  # there is no such repository
            return cls._read(repository)
        return None

    @classmethod
    def open(cls, repository: Repository) -> "Adapter":
        try:
            if adapter := cls._read(repository):
                return adapter
        except (OSError, ValueError) as error:
            repository.explain_failed_fetch(error)
        raise ParallelVLMError(f"{repository.name} is not an adapter: no adapter_config.json was found there")

    def base(self) -> Repository:
        """The model that it was trained on."""
        problem = "does not name its base model"
        if isinstance(name := self.settings.get("base_model_name_or_path"), str) and name:
            base = Repository.of(name, self.repository.hub.at(self.settings.get("revision")))
            try:
                base.config()
                return base
            except ParallelVLMError as error:
                problem = f"names a base model that cannot be opened ({error})"
        remedy = "give that as the model, and this as the adapter"
        raise ParallelVLMError(f"the adapter {self.repository.name} {problem}; {remedy}")

    def config(self) -> Any:
        from peft import PeftConfig

        with self.repository.reading("adapter"):
            config = PeftConfig.from_pretrained(self.repository.name, **self.repository.keywords)
        _check_kind(self.repository.name, config)
        return config

    def _folder(self) -> str:
        """The adapter's folder, fetched if need be.

        Given a hub id, peft would ask the hub despite `local_files_only`.
        """
        if not (path := next(filter(None, map(self.repository.find, WEIGHT_FILES)), None)):
            raise ParallelVLMError(f"the adapter {self.repository.name} has no {WEIGHT_FILES[0]}")
        return str(Path(path).parent)

    def _tensors(self) -> dict[str, Tensor]:
        from peft import load_peft_weights

        return dict(load_peft_weights(self._folder(), "cpu"))

    def vocabulary_size(self, family: Family, tokenizer: Any) -> int:
        """How many rows the embedding and the head need. `tokenizer` is the adapter's own, or None."""
        with self.repository.reading("adapter"):
            size, used = saved_size(self._tensors()), trained_ids(self.settings)
            if size is None:
                used += added_ids(tokenizer) if tokenizer is not None else []
                size = max([family.config.get_text_config().vocab_size, *(token + 1 for token in used)])
        if (highest := max(family.placeholder_ids)) >= size:
            problem = f"the adapter {self.repository.name} has weights for {size} tokens"
            raise ParallelVLMError(f"{problem}, but the model uses token ids up to {highest}; is it for another model?")
        return size

    def _config_for(self, family: Family) -> Any:
        """A config from before transformers renamed the family's modules may name them in full, or by a pattern."""
        config, keys = self.config(), self._tensors()
        today = partial(current_name, family)
        modules = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys if ".lora_" in key}
        if modules != set(map(today, modules)):
            if isinstance(config.target_modules, str):
                config.target_modules = modules
            config.target_modules = set(map(today, config.target_modules))
            config.modules_to_save = config.modules_to_save and list(map(today, config.modules_to_save))
            for patterns in (config.rank_pattern, config.alpha_pattern):
                patterns.update({today(name): value for name, value in patterns.items()})
            if isinstance(tokens := config.trainable_token_indices, dict):
                config.trainable_token_indices = {today(name): ids for name, ids in tokens.items()}
        return config

    def applied_to(self, model: Any, family: Family) -> Any:
        """It is merged, unless the weights are quantised: those would round most of it away.

        The model takes the vocabulary size of `family`, which must be the adapter's.
        """
        from peft import PeftModel

        source = self.repository
        with source.reading("adapter"), warnings.catch_warnings():
            resize_vocabulary(model, family.config.get_text_config().vocab_size)
            options = {"config": self._config_for(family), "key_mapping": dict(family.renamed)}
            warnings.filterwarnings("error", MISFIT)
            try:
                adapted: Any = PeftModel.from_pretrained(model, self._folder(), **options)
            except UserWarning as warning:
                problem = f"the adapter {source.name} has weights for other layers than the model has"
                raise ParallelVLMError(f"{problem}; was it made for {model.name_or_path}?") from warning
            if getattr(model, "is_quantized", False):
                return unwrapped(adapted)
            _untie(adapted)
            return adapted.merge_and_unload()


def _untie(adapted: nn.Module) -> None:
    """A small model's head shares its weights with the embedding. Merging into one must not change the other."""
    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for module in adapted.modules():
        base: Any = module._modules.get("base_layer")
        if uses[id(getattr(base, "weight", None))] > 1:
            base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
