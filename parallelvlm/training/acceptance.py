"""Tokens per target pass on stored greedy answers: a drafter runs as it would, and the answer is the verdict."""

from collections.abc import Callable, Generator, Sequence

from torch import Tensor

from parallelvlm.drafting import Draft
from parallelvlm.drafting.block.model import BRANCHES, BlockModel, rejection_of
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.training.shards import Example

TREE_SIZE = 7

# Runs the target on a draft below the token at an index of the example, and gives its taps at each row.
Verifier = Callable[[Example, int, Draft], Tensor]
# Yields a draft below the answer's first token, and another each time that it is sent the rows that were kept.
Proposer = Callable[[Example], Generator[Draft, list[int], None]]


def block_proposer(model: BlockModel, chain: bool = False, verifier: Verifier | None = None) -> Proposer:
    """Trees of TREE_SIZE nodes, or the block's greedy chain. Without a `verifier` the relay is off."""
    size, branches = (model.config.block_size - 1, 1) if chain else (TREE_SIZE, BRANCHES)

    def drafts(example: Example) -> Generator[Draft, list[int], None]:
        anchor, rejection = example.given, None
        memory = model.remember(model.remember([], example.context(model.config.visual_rows)), example.states[:anchor])
        while True:
            draft = model.draft(memory, int(example.tokens[anchor]), size, rejection, branches=branches)
            rows = yield draft
            if verifier and model.network.relay:
                rejection = rejection_of(draft, rows[-1], verifier(example, anchor, draft))
            memory = model.remember(memory, example.states[anchor : anchor + len(rows)])
            anchor += len(rows)

    return drafts


def lookup_proposer(size: int, chain: bool = False) -> Proposer:
    def drafts(example: Example) -> Generator[Draft, list[int], None]:
        lookup, tokens, known = LookupDrafter(()), example.tokens.tolist(), example.given + 1
        lookup.commit(tokens[:known])
        while True:
            tree = lookup.propose(8 * size if chain else size)
            rows = yield Draft.chain([tree.tokens[row - 1] for row in tree.likeliest(0)[:size]]) if chain else tree
            lookup.commit(tokens[known : known + len(rows)])
            known += len(rows)

    return drafts


def tokens_per_pass(proposer: Proposer, examples: Sequence[Example]) -> float:
    tokens = passes = 0
    for example in examples:
        drafts, left = proposer(example), example.tokens[example.given + 1 :].tolist()
        draft = next(drafts)
        while left:
            rows = [0]
            while len(rows) < len(left) and (child := draft.child(rows[-1], left[len(rows) - 1])):
                rows.append(child)
            left, tokens, passes = left[len(rows) :], tokens + len(rows), passes + 1
            draft = drafts.send(rows) if left else draft
    return tokens / max(passes, 1)
