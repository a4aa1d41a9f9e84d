"""Which visual rows a drafter sees: scores from the verifier, then frames, then tokens within them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from parallelvlm.runtime.memory import Need
from parallelvlm.runtime.prompt import Prompt
from parallelvlm.runtime.stack import TextStack
from parallelvlm.runtime.state import SequenceState

SCORING_ROWS = 64  # the attention selector looks from at most this many text rows
NOVELTY_FLOOR = 0.01  # among exact duplicates, the scores still decide


@dataclass(frozen=True)
class PruneScores:
    """What the target hands to a drafter during prefill. All on the CPU."""

    frames: Tensor  # [visual rows]: the frame of each
    scores: Tensor | None  # [visual rows]; None for evenly spaced rows
    likeness: Tensor  # [frames, frames]: 1 for duplicates


def guide_layer(layers: int) -> int:
    """The index of the layer whose output is scored: the 20th, or as deep in a model of fewer than 28."""
    return max(1, min(20, round(layers * 20 / 28))) - 1


def question_rows(prompt: Prompt) -> Tensor:
    """The text after the video: the only text that has seen all of it. Failing that, the last row."""
    rows = len(prompt.ids)
    return torch.arange(min(int(prompt.visual.nonzero().max()) + 1, rows - 1), rows)


def uv_scores(stack: TextStack, prompt: Prompt, hidden: Tensor, text: Tensor) -> Tensor:
    """UV-Prune: how much closer each visual row has come to the text rows since the embeddings."""
    before, after = prompt.embeddings, hidden.to(stack.device)
    # A sum of cosines is one product with the sum of the unit vectors.
    directions = normalize(torch.stack([before[text], after[text]]).float(), dim=-1).sum(1)
    return stack.uv_scores(before, after, prompt.visual.nonzero()[:, 0].to(stack.device), directions)


def attention_scores(stack: TextStack, layer: int, prompt: Prompt, inputs: Tensor, keys: Tensor) -> Tensor:
    """The baseline: the question's attention to each visual row in a layer that has just run on `inputs`."""
    text, count = question_rows(prompt)[-SCORING_ROWS:], keys.shape[1]
    earlier = count - len(prompt.ids)  # rows that the sequence had before this prompt
    attention = stack.layers[layer].attention
    assert attention
    arguments = (inputs[text], *stack.rotation(prompt.positions[:, text]))
    queries = stack.layers[layer].queries(*(tensor.to(keys.device) for tensor in arguments))
    future = (torch.arange(count) > earlier + text[:, None]).to(keys.device)
    total = keys.new_zeros(count, dtype=torch.float32)
    for index, head in enumerate(queries):
        logits = (head @ keys[index * len(keys) // len(queries)].T).float().mul_(attention.spec.scale)
        total += logits.masked_fill_(future, -math.inf).softmax(-1).sum(0)
    return total[earlier:][prompt.visual]


def selector_needs(stack: TextStack, selector: str) -> list[Need]:
    """The attention selector keeps a layer's inputs, and one head's mask, logits and weights."""
    return [stack.states_need(1), Need(stack.device, SCORING_ROWS * (1 + 4 + 4))] if selector == "attention" else []


def frame_likeness(prompt: Prompt, chunk_rows: int) -> Tensor:
    """The mean cosine between the same patches of two frames, less what all patches have in common."""
    embeddings, count = prompt.embeddings, int(prompt.frames.max()) + 1
    rows = prompt.visual.nonzero().view(count, -1).to(embeddings.device)  # [frames, patches]
    chunks = rows.split(max(1, chunk_rows // count), 1)  # since they pass through float32
    mean = sum(embeddings[chunk].sum((0, 1), dtype=torch.float32) for chunk in chunks) / rows.numel()
    total = embeddings.new_zeros(count, count, dtype=torch.float32)
    for chunk in chunks:
        frames = normalize(embeddings[chunk].float().sub_(mean), dim=-1).flatten(1)
        total += frames @ frames.T
    return total / rows.shape[1]


class TokenScorer:
    """A tap on the target's prefill that gives the scores once the guide layer has run."""

    def __init__(self, stack: TextStack, prompt: Prompt, state: SequenceState, selector: str) -> None:
        self._stack, self._prompt, self._state, self._selector = stack, prompt, state, selector
        self._layer = guide_layer(len(stack.layers))
        if selector == "attention":  # which a recurrent layer does not have
            attending = (index for index, layer in enumerate(stack.layers) if layer.attention)
            self._layer = min(attending, key=lambda index: abs(index - self._layer))
        self._inputs = prompt.embeddings

    def __call__(self, layer: int, hidden: Tensor) -> PruneScores | None:
        prompt = self._prompt
        if layer == self._layer - 1 and self._selector == "attention":
            self._inputs = hidden.clone()
        if layer != self._layer:
            return None
        if self._selector == "even":
            return PruneScores(prompt.frames[prompt.visual], None, torch.eye(int(prompt.frames.max()) + 1))
        if self._selector == "uv":
            scores = uv_scores(self._stack, prompt, hidden, question_rows(prompt)).cpu()
        else:
            scores = attention_scores(self._stack, layer, prompt, self._inputs, self._state.keys(layer)).cpu()
        return PruneScores(prompt.frames[prompt.visual], scores, frame_likeness(prompt, self._stack.chunk_rows).cpu())


def evenly(count: int, total: int) -> Tensor:
    return (2 * torch.arange(count) + 1) * total // (2 * max(count, 1))


def choose_frames(guide: PruneScores, count: int, tokens_each: int) -> Tensor:
    """Greedily, the frames whose best tokens rank highest, each discounted by its likeness to those chosen."""
    total = len(guide.likeness)
    if guide.scores is None:
        return evenly(count, total)
    ranks = (guide.scores.argsort().argsort() + 1) / len(guide.scores)  # in (0, 1], whatever the selector's scale
    worth = ranks.view(total, -1).topk(tokens_each).values.mean(1)
    novelty, chosen = torch.ones(total), []
    for _ in range(count):
        frame = int((worth * novelty.nan_to_num().clamp(min=NOVELTY_FLOOR)).argmax())
        chosen.append(frame)
        worth[frame] = -1
        novelty = torch.minimum(novelty, 1 - guide.likeness[frame])
    return torch.tensor(chosen)


def frames_to_keep(frames: int, keep_ratio: float) -> int:
    """Half of the pruning, on a log scale, falls on frames: a tenth of the tokens come from a third of them."""
    return math.ceil(frames * math.sqrt(keep_ratio))


def prune(guide: PruneScores, keep_ratio: float, frame_count: int | None = None) -> Tensor:
    """[visual rows]: True for those kept."""
    keep = torch.zeros(len(guide.frames), dtype=torch.bool)
    if keep_ratio == 0:
        return keep
    budget = max(1, round(len(keep) * keep_ratio))
    frame_count = frame_count or frames_to_keep(len(guide.likeness), keep_ratio)
    frames = choose_frames(guide, frame_count, math.ceil(budget / frame_count))
    candidates = torch.isin(guide.frames, frames).nonzero()[:, 0]
    best = evenly(budget, len(candidates)) if guide.scores is None else guide.scores[candidates].topk(budget).indices
    keep[candidates[best]] = True
    return keep
