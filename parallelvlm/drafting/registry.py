"""The drafters by name, and those that one engine has at hand."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from parallelvlm.drafting.chain import ChainDrafter
from parallelvlm.drafting.costs import PassCosts, Tally, time_passes
from parallelvlm.drafting.history import AnswerHistory
from parallelvlm.drafting.policy import DraftPolicy
from parallelvlm.drafting.protocol import DraftContext, Drafter
from parallelvlm.drafting.pruning import selector_needs
from parallelvlm.drafting.trees import TreeRecord
from parallelvlm.models import Vlm
from parallelvlm.options import DRAFTER_CLASSES, DraftOptions
from parallelvlm.runtime.memory import Need


class DrafterRegistry:
    """It lives as long as its engine, so that what one answer showed about a drafter serves the next."""

    def __init__(self, target: Vlm, models: Mapping[str, Any], options: DraftOptions) -> None:
        """`models` has the loaded model of each drafter that needs one, under that drafter's name."""
        self._target, self._options = target, options
        wanted = [name for name in DRAFTER_CLASSES if options.drafter in ("auto", name)]
        classes: list[type[Drafter]] = [resolve_name(f"{__package__}.{DRAFTER_CLASSES[name]}") for name in wanted]
        self._models = {
            kind: kind.shared_model(target, models.get(kind.name))
            for kind in classes
            if kind.serves(target, models, options.drafter == kind.name)
        }
        self._chains = {kind: Tally(kind.agreement) for kind in self._models if issubclass(kind, ChainDrafter)}
        self._trees = {kind: TreeRecord() for kind in self._models if kind not in self._chains}
        self.costs = PassCosts(time_passes(target.stack) if classes else {1: 1.0})  # plain decoding chooses nothing
        self.history = AnswerHistory()
        self.seeing_video = {kind.name for kind in self._models if kind.sees_video}
        self.scratch_rows = max((kind.scratch_rows for kind in self._models), default=0)

    def needs(self) -> list[Need]:
        """The memory that the drafters, and pruning for them, have yet to take for a request."""
        target, options = self._target, self._options
        needs = selector_needs(target.stack, options.selector) if self.seeing_video else []
        for kind, model in self._models.items():
            needs += kind.needs(target, model, options.keep_ratio)
        return needs

    def policy(self, context: DraftContext, drafts: bool = True) -> DraftPolicy:
        """One request's drafters. If it `drafts` by other means, the trees still follow along for later requests."""
        trees = {kind(self._models[kind], context): record for kind, record in self._trees.items()}
        chains = {kind(self._models[kind], context): tally for kind, tally in self._chains.items() if drafts}
        return DraftPolicy(self._options, self.costs, context, trees, chains, self._target.ranks)
