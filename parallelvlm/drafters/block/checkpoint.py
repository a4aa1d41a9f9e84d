"""Block drafters on disk: DFlash's and DFlash 2's formats, with our extras beside the standard tensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from parallelvlm.drafters.block.config import FORMAT_VERSION, OURS, BlockConfig
from parallelvlm.drafters.block.graphed import block_model
from parallelvlm.drafters.block.model import BlockModel
from parallelvlm.drafters.block.network import BlockNetwork
from parallelvlm.errors import ParallelVLMError, first_line
from parallelvlm.models.loading import safetensors_files
from parallelvlm.stack import TextStack
from parallelvlm.storage import write_json, write_tensors

BUNDLED = Path(__file__).with_name("bundled")
VOCABULARY = f"{OURS}.vocabulary"
Network = TypeVar("Network", bound=BlockNetwork)


def signature(stack: TextStack) -> list[float]:
    """A few of the target's weights. They tell it from any other model, in whatever type it was loaded."""
    ids = torch.linspace(0, stack.vocabulary // 2, 8).long()
    sample = torch.cat([stack.embed(ids)[:, :2].float().cpu(), stack.head_rows(ids)[:, :2].float().cpu()])
    return [float(f"{value:.4g}") for value in sample.flatten().tolist()]


def same_weights(recorded: list[float], stack: TextStack) -> bool:
    return torch.allclose(torch.tensor(recorded), torch.tensor(signature(stack)), rtol=0.02, atol=1e-5)


@dataclass(frozen=True)
class BlockCheckpoint:
    config: BlockConfig
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, network: BlockNetwork, vocabulary: Tensor) -> "BlockCheckpoint":
        weights = {name: weight.to("cpu", torch.bfloat16) for name, weight in network.state_dict().items()}
        named = {f"{OURS}.{name}" if name.startswith("relay.") else name: weight for name, weight in weights.items()}
        return cls(network.config, named | {VOCABULARY: vocabulary.to("cpu", torch.int32)})

    @classmethod
    def read(cls, source: str, settings: dict[str, Any]) -> "BlockCheckpoint":
        """`source` is a folder or a hub id, and `settings` its config."""
        config = BlockConfig(settings)
        if (version := config.ours.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ParallelVLMError(f"{source} is a drafter of format {version}; upgrade parallelvlm to read it")
        try:
            tensors = {name: tensor for path in safetensors_files(source) for name, tensor in load_file(path).items()}
        except (OSError, SafetensorError) as error:
            raise ParallelVLMError(f"cannot read the drafter {source}: {first_line(error)}") from error
        if not tensors:
            raise ParallelVLMError(f"{source} has no model.safetensors; other weight files are not read")
        return cls(config, tensors)

    @classmethod
    def from_folder(cls, folder: Path) -> "BlockCheckpoint":
        return cls.read(str(folder), json.loads((folder / "config.json").read_text()))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / "model.safetensors", self.tensors, {"format": "pt"})
        write_json(folder / "config.json", self.config.settings)

    def public(self) -> tuple["BlockCheckpoint", list[str]]:
        """Only what the public format has, and what had to be left out."""
        lost = ["the draft vocabulary: other engines will score every token"] * (VOCABULARY in self.tensors)
        lost += ["the relay: the other weights work without it"] * bool(self.config.ours.get("relay_width"))
        lost += ["the cap on visual rows: other engines show the drafter the whole prompt"] * bool(self.config.ours)
        settings = {name: value for name, value in self.config.settings.items() if name != OURS}
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(OURS)}
        return BlockCheckpoint(BlockConfig(settings), tensors), lost

    def mismatch(self, text_config: Any, stack: TextStack | None = None) -> str | None:
        """What it "was made for", if not this target. A published drafter records only the target's shape."""
        settings = self.config.settings | {"hidden_size": self.config.target_width}
        target = self.config.ours.get("target", {})
        made_for = f"was made for {target.get('name') or 'another model'}"
        for ours, theirs in {"hidden_size": "hidden_size", "num_target_layers": "num_hidden_layers"}.items():
            if settings.get(ours) != getattr(text_config, theirs):
                return f"{made_for}: its {ours} is {settings.get(ours)}, not {getattr(text_config, theirs)}"
        if settings.get("vocab_size") != text_config.vocab_size:
            return f"{made_for}: its vocab_size is {settings.get('vocab_size')}, not {text_config.vocab_size}"
        if stack and "signature" in target and not same_weights(target["signature"], stack):
            return f"{made_for}, whose weights differ from this model's"
        return None

    def network(self, kind: type[Network]) -> Network:
        weights = {name.removeprefix(f"{OURS}."): tensor for name, tensor in self.tensors.items()}
        weights = {name.replace("_codebook.weight", "_codebook"): tensor for name, tensor in weights.items()}
        for name in ("vocabulary", "d2t", "t2d", "lm_head.weight", "embed_tokens.weight"):
            weights.pop(name, None)
        try:
            if not isinstance(self.config.value("mask_token_id"), int):
                raise ValueError("it has no mask_token_id")
            with torch.random.fork_rng([]):  # loading leaves the caller's random numbers alone
                network = kind(self.config)
            network.load_state_dict(weights)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            problem = " ".join(str(error).split())[:200]
            raise ParallelVLMError(f"the block drafter's tensors do not fit its config: {problem}") from error
        return network

    def model(self, stack: TextStack) -> BlockModel:
        vocabulary, head = self.tensors.get(VOCABULARY), self.tensors.get("lm_head.weight")
        if "d2t" in self.tensors:  # vLLM's reduced vocabulary: each draft id's distance to the target's
            vocabulary = self.tensors["d2t"] + torch.arange(len(self.tensors["d2t"]))
        elif vocabulary is None and head is not None:
            vocabulary = torch.arange(len(head))
        return block_model(self.network(BlockNetwork), stack, None if vocabulary is None else vocabulary.long(), head)
