"""Opens an EAGLE-3 checkpoint, and refuses one that is damaged or was made for another target."""

import pickle

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from parallelvlm.drafting.eagle.config import EagleConfig
from parallelvlm.drafting.eagle.eagle3 import LAYER, Eagle3Network
from parallelvlm.drafting.eagle.model import EagleModel
from parallelvlm.drafting.eagle.network import Weights
from parallelvlm.drafting.source import DraftSource, Load
from parallelvlm.errors import ParallelVLMError, first_line
from parallelvlm.models import Vlm
from parallelvlm.models.hub import REPAIR, Repository
from parallelvlm.runtime.stack import TextStack

FOR_TRAINING = ("t2d", "verifier_lm_head", "verifier_norm")
COMPARED_ROWS = 64  # of two embeddings


def _read(repository: Repository) -> dict[str, Tensor]:
    """Many are published as PyTorch's own file. Only tensors are read from it, so no code in it can run."""
    try:
        if paths := repository.safetensors_files():
            return {name: tensor for path in paths for name, tensor in load_file(path).items()}
        if path := repository.find("pytorch_model.bin"):
            return dict(torch.load(path, "cpu", weights_only=True))
    except (OSError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, KeyError) as error:
        repository.explain_failed_fetch(error)
        raise ParallelVLMError(f"cannot read the drafter {repository.name}: {first_line(error)}; {REPAIR}") from error
    raise ParallelVLMError(f"{repository.name} has no model.safetensors or pytorch_model.bin")


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with the names that `speculators` gives them."""
    renamed = {name.removeprefix("model.").replace("midlayer", LAYER): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in renamed.items() if name.partition(".")[0] not in FOR_TRAINING}


def _draft_tokens(offsets: Tensor | None, vocabulary: int) -> Tensor:
    """The target's id for each of the head's outputs. `d2t` has the distance from the one to the other."""
    if offsets is None:
        return torch.arange(vocabulary)
    tokens = offsets.cpu().long() + torch.arange(len(offsets))
    if not (len(tokens) and 0 <= tokens.min() <= tokens.max() < vocabulary):
        raise ValueError(f"d2t leads outside the vocabulary of {vocabulary} tokens")
    return tokens


def _is_targets(embedding: Tensor, target: TextStack) -> bool:
    """Most checkpoints that have an embedding have a copy of their target's, which need not be held twice."""
    ids = torch.linspace(0, len(embedding) - 1, COMPARED_ROWS).long()
    own, wanted = embedding[ids].float().cpu(), target.embed(ids).float().cpu()
    return own.shape == wanted.shape and torch.allclose(own, wanted, rtol=0.01, atol=1e-5)


def open_eagle(source: DraftSource) -> Load:
    name = "that was given" if source.is_loaded else source.repository.name
    text = source.target.family.config.get_text_config()
    try:
        config = EagleConfig.of(source.settings, text.num_hidden_layers)
        if problem := config.mismatch(text):
            raise ParallelVLMError(
                f"the EAGLE-3 drafter was made for {config.target_name or 'another model'}: {problem}"
            )
        tensors = _renamed(source.model.state_dict() if source.is_loaded else _read(source.repository))
        width, vocabulary = config.shape.hidden_size, config.shape.vocab_size
        has_own_head = "d2t" in tensors or "lm_head.weight" in tensors or width != config.target_width
        has_own_embedding = "embed_tokens.weight" in tensors or width != config.target_width
        tokens = _draft_tokens(tensors.pop("d2t", None), vocabulary)
        weights = Weights(tensors)
        head = weights.take("lm_head.weight", len(tokens), width) if has_own_head else None
        embedding = weights.take("embed_tokens.weight", vocabulary, width) if has_own_embedding else None
        network = Eagle3Network(config, weights)
        weights.check_all_taken()
    except ParallelVLMError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, StrictDataclassError) as error:
        problem = f"its config.json lacks or misnames {error}" if isinstance(error, KeyError) else first_line(error)
        raise ParallelVLMError(f"the EAGLE-3 drafter {name} cannot be loaded: {problem}") from error

    def load(target: Vlm) -> EagleModel:
        network.share_positions(target.stack.spec)
        is_shared = embedding is None or _is_targets(embedding, target.stack)
        return EagleModel(
            network, target.stack, None if is_shared else embedding, None if head is None else (head, tokens)
        )

    return load
