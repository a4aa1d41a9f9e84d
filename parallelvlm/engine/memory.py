"""What a request holds during its prefill, beside what the layer stack does."""

from collections.abc import Sequence

from parallelvlm.drafting.registry import DrafterRegistry
from parallelvlm.models import Vlm
from parallelvlm.runtime.memory import Need

SHAPE_HEAD_COPIES = 3  # of each of its taps: for the request, for the prefix, and the visual rows of the latter


def needs_beside_stack(target: Vlm, drafters: DrafterRegistry, visual_taps: Sequence[int] = ()) -> list[Need]:
    deepstack = target.tower.deepstack_layers
    frame_cache = 1 + deepstack  # copies of the prompt's hidden states, as are the other terms
    shape_head = SHAPE_HEAD_COPIES * len(visual_taps)
    return [target.stack.states_need(deepstack + frame_cache + shape_head), *drafters.needs()]
