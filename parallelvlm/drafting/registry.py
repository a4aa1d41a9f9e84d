"""The drafters at hand, and what each is expected to cost on a given video."""

from parallelvlm.draft_models import DraftModels
from parallelvlm.drafting import DraftContext, Drafter
from parallelvlm.drafting.block.drafter import BlockDrafter
from parallelvlm.drafting.costs import PassCosts, Tally, time_passes
from parallelvlm.drafting.itself import SelfWriter
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.policy import Chain, DraftPolicy, TreeRecord
from parallelvlm.drafting.pruning import frames_to_keep
from parallelvlm.drafting.small import SmallWriter
from parallelvlm.engine.prefix import Prefix
from parallelvlm.locating.features import HeadFeatures
from parallelvlm.models import PromptLayout, Vlm
from parallelvlm.options import DraftOptions

# Priors, which measurements replace within a few rounds.
AGREEMENT = {"small": 0.75, "self": 0.85}
CROWDING = {"apart": 1.0, "same accelerator": 1.4, "same cpu": 2.0}


class DrafterRegistry:
    """Lives as long as its decoder, so that what one answer showed serves the next."""

    def __init__(self, target: Vlm, models: DraftModels, options: DraftOptions) -> None:
        small, self._block, self._head = models
        self._target, self._small, self._options = target, small, options
        at_hand = {"lookup", "self", *(name for name in ("small", "block") if getattr(models, name))}
        self._names = at_hand if options.drafter == "auto" else at_hand & {options.drafter}
        self._agreement = {name: Tally(prior) for name, prior in AGREEMENT.items()}
        self._records = {name: TreeRecord() for name in ("block", "lookup")}
        self._costs = PassCosts(
            time_passes(target.stack) if self._names else {1: 1.0}
        )  # plain decoding chooses nothing
        if small and "small" in self._names:
            self._small_step = time_passes(small.stack, (1,))[1] / self._costs.step_seconds
        self.selector = options.selector if self._names - {"lookup"} else None  # None if no drafter sees the video

    def scene(self, layout: PromptLayout) -> Prefix:
        scene = Prefix(layout, self._target.stack.new_cache(0), self._options.keep_ratio)
        scene.block = BlockDrafter(self._block) if self._block and "block" in self._names else None
        scene.sight = HeadFeatures(self._head.taps, layout) if self._head else None
        return scene

    def policy(self, scene: Prefix) -> DraftPolicy:
        return DraftPolicy(self._options, self._costs, scene.block, self._target.ranks)

    def start(self, policy: DraftPolicy, context: DraftContext, scene: Prefix, hidden_seconds: float) -> None:
        """`hidden_seconds` is how long the target's prefill will still run."""
        stack, chains, ratio = self._target.stack, [], self._options.keep_ratio
        kept_rows = len(context.ids) - (1 - ratio) * scene.layout.visual_tokens
        # A step is bound by the bytes that it reads: the weights, and the cache rows that it attends to.
        row_bytes = scene.cache.nbytes / scene.cache.capacity
        pruned_share = (stack.nbytes + kept_rows * row_bytes) / (stack.nbytes + len(context.ids) * row_bytes)
        shared = CROWDING["same cpu" if stack.device.type == "cpu" else "same accelerator"]

        if "self" in self._names:
            beside = not self._target.turns.needed and self._target.ranks.count == 1  # it runs the target's modules
            chains.append(Chain(SelfWriter(stack), self._agreement["self"], pruned_share, shared, can_overlap=beside))
        # It needs some text to go on from.
        if self._small and "small" in self._names and len(context.ids) > scene.layout.end:
            small, frames = self._small, max(scene.layout.frame_count, 1)
            scene.small = scene.small or SmallWriter(small)
            apart, seconds = small.stack.device != stack.device, 0.0
            if scene.small.cache is None:
                tower_share = small.tower.parameters / self._target.tower.parameters
                seconds = scene.vision_seconds * tower_share * frames_to_keep(frames, ratio) / frames
                seconds += scene.prefill_seconds * small.stack.nbytes / stack.nbytes * kept_rows / len(context.ids)
            startup = max(0.0, seconds - apart * hidden_seconds) / self._costs.step_seconds
            crowding = CROWDING["apart"] if apart else shared
            step = self._small_step * pruned_share
            chains.append(Chain(scene.small, self._agreement["small"], step, crowding, startup))
        trees: list[Drafter] = [scene.block] if scene.block else []
        trees += [LookupDrafter(self._target.family.placeholder_ids)] if "lookup" in self._names else []
        policy.start(context, {drafter: self._records[drafter.name] for drafter in trees}, chains)
