"""Random models at real shapes, and each kind of pass over them as a function to time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

from parallelvlm import ops
from parallelvlm.backends import cpu_backend, text_stack
from parallelvlm.cache import KVCache
from parallelvlm.drafters import Draft
from parallelvlm.drafters.block.config import BlockConfig
from parallelvlm.drafters.block.context import VISUAL_ROWS, tap_layers
from parallelvlm.drafters.block.graphed import block_model
from parallelvlm.drafters.block.network import BlockNetwork
from parallelvlm.drafters.device import continuation
from parallelvlm.drafters.itself import SCRATCH_ROWS
from parallelvlm.drafters.lookup import LookupDrafter
from parallelvlm.eval.shapes import Pair, TextShape
from parallelvlm.graphs import ROW_COUNTS, Replay, can_capture
from parallelvlm.kernels.plan import describe_cache, describe_pass
from parallelvlm.models.families import family_of
from parallelvlm.options import GenerationOptions
from parallelvlm.packing import Packer
from parallelvlm.pruning import evenly
from parallelvlm.sampling import Sampler
from parallelvlm.speculate import accept, verify
from parallelvlm.stack import TextStack

TEXT_TOKENS = 100  # a question and part of an answer
VERIFIED_ROWS = (4, 8, 16, 32, 64)
BLOCK_LAYERS, BLOCK_SIZE = 5, 16  # as in DFlash's published drafters, which also have the target's layer shape
Work = Callable[[], object]


def random_model(model_type: str, shape: TextShape, device: torch.device, dtype: torch.dtype) -> Any:
    """The real class around a language model of this shape. The vision tower is a stump, since it never runs."""
    pairs = shape.width // shape.heads // 2
    text: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "vocab_size": shape.vocabulary,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    vision: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32}
    if model_type == "qwen2_5_vl":
        text["rope_parameters"]["mrope_section"] = [pairs // 4, pairs * 3 // 8, pairs * 3 // 8]
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": shape.width}
    else:
        text["model_type"] = "qwen2"
        vision |= {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=False)
    with device:
        return AutoModelForImageTextToText.from_config(config, dtype=dtype).eval().requires_grad_(False)


def stack_of(model: Any) -> TextStack:
    backend = cpu_backend(model.device, model.dtype)
    packer = Packer(backend, model, ours=False) if backend else None
    return text_stack(model.get_decoder(), model.lm_head, family_of(model.config).axes, packer)


class Rig:
    """Random ids stand in for visual tokens: the language model's cost is the same."""

    def __init__(self, pair: Pair, device: torch.device, dtype: torch.dtype, keep_ratio: float) -> None:
        self.model = random_model(pair.model_type, pair.target, device, dtype)
        self.stack, self._keep_ratio = stack_of(self.model), keep_ratio
        self._small = stack_of(random_model(pair.model_type, pair.small, device, dtype))
        self._heads, target = pair.target.heads, pair.target
        dflash = {"mask_token_id": 0, "block_size": BLOCK_SIZE}
        sections = {"dflash_config": dflash | {"target_layer_ids": tap_layers(target.layers, BLOCK_LAYERS)}}
        shape = (BLOCK_LAYERS, target.mlp_width, target.heads, target.key_heads, target.width // target.heads)
        with device:
            network = BlockNetwork(BlockConfig.for_target(self.model.config.get_text_config(), *shape, sections))
        self._tapped_width = network.fc.in_features
        self._block = block_model(network, self.stack)
        self._sampler = Sampler(self.model.generation_config, GenerationOptions(), [0], None, target.vocabulary)

    def prefill(self, visual_tokens: int) -> None:
        self.ids: list[int] = torch.randint(
            min(self.stack.vocabulary, 100_000), (visual_tokens + TEXT_TOKENS,)
        ).tolist()
        kept = evenly(round(visual_tokens * self._keep_ratio), visual_tokens)
        self._kept = torch.cat([kept, torch.arange(visual_tokens, len(self.ids))]).to(self.stack.device)
        self.cache = self.stack.new_cache(len(self.ids) + ROW_COUNTS[-1] + SCRATCH_ROWS)
        self.stack.extend(self.ids, 0, self.cache)

    @property
    def step_bytes(self) -> int:
        """What a plain step has to read: the weights and the cache."""
        return self.stack.nbytes + self.cache.nbytes * len(self.ids) // self.cache.capacity

    def tree(self, rows: int) -> Draft:
        return Draft(self.ids[: rows - 1], [node // 2 for node in range(rows - 1)])

    def logits(self, stack: TextStack, draft: Draft) -> Tensor:
        self.cache.length = len(self.ids)
        return verify(stack, self.cache, self.ids[-1], len(self.ids), draft, None)

    def _round(self, draft: Draft) -> None:
        """As in the loop, and with a path to keep that is not the first rows, as a tree's seldom is."""
        accept(draft, self.logits(self.stack, draft), [], self._sampler)
        self.cache.keep_path(len(self.ids), [0, 2] if draft else [0])

    def _write(self, stack: TextStack, cache: KVCache, length: int) -> None:
        cache.length = length
        next(continuation(stack, lambda ids: stack.extend(ids, len(self.ids), cache), self.ids[-1:], [], self._sampler))
        ops.synchronize(stack.device)

    def passes(self) -> dict[str, Work]:
        """Each includes the host's part of it."""
        view = self.cache.view(self._kept, self.cache.capacity - SCRATCH_ROWS)
        small_cache = self._small.new_cache(len(self._kept) + 1)
        self._small.extend(self.ids[: len(self._kept)], 0, small_cache)
        states = torch.randn(VISUAL_ROWS + TEXT_TOKENS, self._tapped_width, device=self.stack.device)
        memory, lookup = self._block.remember([], states), LookupDrafter(())
        lookup.commit(self.ids[-TEXT_TOKENS:] * 2)
        return {
            "plain step": partial(self._round, Draft()),
            **{f"verify {rows} rows": partial(self._round, self.tree(rows)) for rows in VERIFIED_ROWS},
            "lookup, a tree of 15": partial(lookup.propose, 15),
            "self, a token": partial(self._write, self.stack, view, view.base),
            "small, a token": partial(self._write, self._small, small_cache, len(self._kept)),
            "block, a tree of 15": lambda: self._block.queue(
                self._block.remember(memory, states[:3]), 1, 15, None, None
            ).read(),
        }

    def attentions(self) -> dict[str, Work]:
        """Attention alone, in every layer in turn, so that no cache is still in L2. On CUDA both sides are graphs."""
        from parallelvlm.kernels import gpu

        layer, device, end = self.stack.layers[0], self.stack.device, len(self.ids)
        caches = ops.to_device(torch.tensor([describe_cache(cache, end) for cache in self.cache.layers]), device)

        def ours(plan: Tensor, pruned: bool, queries: Tensor) -> list[Tensor]:
            return [gpu.attention(queries, plan, cache, layer.key_heads, layer.scale, pruned) for cache in caches][-1:]

        def theirs(pruned: bool, queries: Tensor) -> list[Tensor]:
            seen = (cache.index_select(2, self._kept) if pruned else cache[:, :, :end] for cache in self.cache.layers)
            return [ops.attention(queries.transpose(0, 1), keys, values, layer.scale) for keys, values in seen][-1:]

        work: dict[str, Work] = {}
        for name, rows, pruned in (("1 row", 1, False), ("16 rows", 16, False), ("1 row, pruned", 1, True)):
            queries = torch.randn(rows, self._heads, layer.head_size, dtype=self.stack.dtype, device=device)
            plan = ops.to_device(describe_pass(end - rows, rows, self._kept if pruned else None), device)
            for side, function in (("Triton", partial(ours, plan, pruned)), ("PyTorch", partial(theirs, pruned))):
                work[f"attention, {name}: {side}"] = partial(Replay(function, device, can_capture(device)), queries)
        return work
