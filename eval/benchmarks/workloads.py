"""Random models at real shapes, and each kind of pass over them as a function to time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm import VideoSpecDecoder
from parallelvlm.drafting import Draft
from parallelvlm.drafting.block.checkpoint import block_model
from parallelvlm.drafting.block.config import BlockConfig
from parallelvlm.drafting.block.context import VISUAL_ROWS, tap_layers
from parallelvlm.drafting.block.network import BlockNetwork
from parallelvlm.drafting.device import continuation
from parallelvlm.drafting.itself import SelfDrafter
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.pruning import evenly
from parallelvlm.engine.accept import accept
from parallelvlm.engine.batch import tree_of
from parallelvlm.engine.device_sampling import device_sampler
from parallelvlm.engine.sampling import Sampler
from parallelvlm.eval.benchmarks.random_models import random_model, random_processor
from parallelvlm.eval.benchmarks.shapes import ModelPair
from parallelvlm.kernels.plan import describe_pass
from parallelvlm.models.families import family_of
from parallelvlm.options import GenerationOptions
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends import packer_for, text_stack
from parallelvlm.runtime.graphs import Replay, can_capture
from parallelvlm.runtime.int4 import Int4Copy
from parallelvlm.runtime.stack import TextStack
from parallelvlm.runtime.state import Segment, SequenceState

TEXT_TOKENS = 100  # a question and part of an answer
VERIFIED_ROWS = (4, 8, 16, 32, 64)
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
BLOCK_LAYERS, BLOCK_SIZE = 5, 16  # as in DFlash's published drafters, which also have the target's layer shape
WINDOW = 4  # tokens that a chain drafter writes in a round
ATTENTION_ROUNDS = 8  # over all layers in one graph, so that its launch is a small part of the time


class Workload(NamedTuple):
    run: Callable[[], object]
    times: int = 1  # how many of the thing to be timed it does


def stack_of(model: Any) -> TextStack:
    spec = family_of(model.config).decoder(model)
    return text_stack(spec, packer_for(model, spec, model.dtype, frees_weights=False))


class SyntheticModels:
    """Random ids stand in for visual tokens: the language model's cost is the same."""

    def __init__(self, pair: ModelPair, device: torch.device, dtype: torch.dtype, keep_ratio: float) -> None:
        self.model, self.shape = random_model(pair.target, device, dtype), pair.target
        self.decoder = VideoSpecDecoder(self.model, random_processor(pair.target), "none", keep_ratio=keep_ratio)
        self.stack, self._keep_ratio = stack_of(self.model), keep_ratio
        copy = Int4Copy(self.stack)
        if not copy.obstacle:
            copy.advance()
        self._copy = copy.stack
        self._small = stack_of(random_model(pair.small, device, dtype))
        self._heads, target = pair.target.text.heads, pair.target.text
        dflash = {"mask_token_id": 0, "block_size": BLOCK_SIZE}
        sections = {"dflash_config": dflash | {"target_layer_ids": tap_layers(target.layers, BLOCK_LAYERS)}}
        shape = (BLOCK_LAYERS, target.mlp_width, target.heads, target.key_heads, target.head_size)
        with device:
            network = BlockNetwork(BlockConfig.for_target(self.model.config.get_text_config(), *shape, sections))
        self._tapped_width = network.fc.in_features
        self._block = block_model(network, self.stack)
        options = GenerationOptions(seed=0)
        self._sampler = Sampler(self.model.generation_config, options, range(TEXT_TOKENS), None, target.vocabulary)
        self._picker = device_sampler(self.stack, self._sampler)

    def prefill(self, visual_tokens: int) -> None:
        self.ids: list[int] = torch.randint(self.stack.vocabulary, (visual_tokens + TEXT_TOKENS,)).tolist()
        self._kept = evenly(round(visual_tokens * self._keep_ratio), visual_tokens)
        self._state = self.stack.new_state()
        self._state.mark(visual_tokens)
        self._state.mark(len(self.ids))  # each round goes back to here
        self.stack.extend(self.ids, self._state)
        self._video = self._state.split(visual_tokens)

    @property
    def step_bytes(self) -> int:
        """What a plain step has to read: the weights and the cache."""
        return self.stack.step_bytes + self.stack.row_bytes * len(self.ids)

    def tree(self, rows: int) -> Draft:
        return Draft(self.ids[: rows - 1], [node // 2 for node in range(rows - 1)])

    def verify(self, stack: TextStack, draft: Draft) -> Tensor:
        ids, mask = tree_of(draft, self.ids[-1], stack.device)
        return stack.step(ids, [self._state.begin(len(ids), mask)])

    def _round(self, draft: Draft) -> None:
        """One round as the engine runs it. It keeps a path that is not the first rows, as a tree's seldom is."""
        answer, logits = self.ids[-1:], self.verify(self.stack, draft)
        if picker := self._picker:
            queued = picker.queue(logits, torch.tensor([*answer, *draft.tokens]), draft.mask(), answer)
            accept(draft, logits, answer, self._sampler, picker.read(*ops.to_host(*queued)))
        else:
            accept(draft, ops.to_host(logits)[0], answer, self._sampler)
        self._state.commit([0, 2] if draft else [0])
        self._state.rewind(len(self.ids))

    def _batch_round(self, states: Sequence[SequenceState]) -> None:
        """A plain step of several answers about the video, each with its own sampling."""
        answer = self.ids[-1:]
        ids = torch.tensor(answer * len(states))
        logits = self.stack.step(ids, [state.begin(1) for state in states]).split(1)
        if picker := self._picker:
            ops.to_host(*(part for row in logits for part in picker.queue(row, ids[:1], None, answer)))
        else:
            for row in ops.to_host(*logits):
                accept(Draft(), row, answer, self._sampler)
        for state in states:
            state.commit()
            state.rewind(len(self.ids))

    def batches(self) -> dict[str, Workload]:
        states, text = [self.stack.new_state(self._video) for _ in range(BATCH_SIZES[-1])], self._state.snapshot()
        for state in states:
            state.restore(text, text.length)
        return {f"batch of {size}, a step": Workload(partial(self._batch_round, states[:size])) for size in BATCH_SIZES}

    def _write(self, stack: TextStack, state: SequenceState, seen: Tensor | None) -> None:
        """A window of tokens, with one wait at its end."""
        extend = partial(stack.extend, state=state.scratch(SelfDrafter.scratch_rows, seen))
        list(islice(continuation(stack, extend, self.ids[-1:], [], self._sampler), WINDOW))

    def passes(self) -> dict[str, Workload]:
        """Each includes the host's part of it."""
        pruned, small = (self._state, self._kept), self._small.new_state()
        self._small.extend(self.ids[: len(self._kept) + TEXT_TOKENS], small)
        states = torch.randn(VISUAL_ROWS + TEXT_TOKENS, self._tapped_width, device=self.stack.device)
        memory, lookup = self._block.remember([], states), LookupDrafter(())
        lookup.commit(self.ids[-TEXT_TOKENS:] * 2)
        copy = self._copy
        return {
            "plain step": Workload(partial(self._round, Draft())),
            **{f"verify {rows} rows": Workload(partial(self._round, self.tree(rows))) for rows in VERIFIED_ROWS},
            "lookup, a tree of 15": Workload(partial(lookup.propose, 15)),
            "self, a token": Workload(partial(self._write, self.stack, *pruned), WINDOW),
            **({"quantized, a token": Workload(partial(self._write, copy, *pruned), WINDOW)} if copy else {}),
            "small, a token": Workload(partial(self._write, self._small, small, None), WINDOW),
            "block, a tree of 15": Workload(
                lambda: self._block.queue(self._block.remember(memory, states[:3]), 1, 15, None, None).read()
            ),
        }

    def attentions(self) -> dict[str, Workload]:
        """Attention alone, layer after layer, so that no cache is still in L2. On CUDA both sides are graphs."""
        from parallelvlm.kernels import gpu

        attending = [index for index, layer in enumerate(self.stack.layers) if layer.attention]
        mixer, device = self.stack.layers[attending[0]].attention, self.stack.device
        assert mixer
        rounds = ATTENTION_ROUNDS if can_capture(device) else 1
        layers = attending * rounds

        def triton(segment: Segment, plan: Tensor, caches: Tensor, queries: Tensor) -> list[Tensor]:
            shape = (mixer.key_heads, mixer.spec.scale, segment.span.slots is not None)
            return [gpu.attention(queries, plan, caches[layer], *shape) for layer in layers][-1:]

        def pytorch(segment: Segment, queries: Tensor) -> list[Tensor]:
            """It is given only the video, which lies in one buffer."""
            video = (segment.prefix[layer][:, :, : self._video.rows] for layer in layers)
            seen = video if segment.span.slots is None else (each.index_select(2, kept) for each in video)
            return [ops.attention(queries.transpose(0, 1), keys, values, mixer.spec.scale) for keys, values in seen][
                -1:
            ]

        workloads: dict[str, Workload] = {}
        kept, pruned = self._kept.to(device), self._state.scratch(1, self._kept)
        for name, state, rows in (
            ("1 row", self._state, 1),
            ("16 rows", self._state, 16),
            ("1 row, pruned", pruned, 1),
        ):
            segment = state.begin(rows)
            queries = torch.randn(rows, self._heads, mixer.spec.head_size, dtype=self.stack.dtype, device=device)
            where = (describe_pass([segment.span]).to(device), torch.tensor(segment.describe(), device=device))
            for side, function in (
                ("Triton", partial(triton, segment, *where)),
                ("PyTorch", partial(pytorch, segment)),
            ):
                replay = Replay(function, device, can_capture(device))
                workloads[f"attention, {name}: {side}"] = Workload(partial(replay, queries), rounds)
        return workloads
