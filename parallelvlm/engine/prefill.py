"""The target's prefill, which lets the drafters start at the guide layer and carries on."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from parallelvlm.drafting.pruning import TokenScorer
from parallelvlm.engine.prefix import Prefix
from parallelvlm.models import Vlm
from parallelvlm.runtime import ops
from parallelvlm.runtime.prompt import Prompt, shared_prefix
from parallelvlm.stats import Monitor


def prefill(
    model: Vlm,
    scene: Prefix,
    ids: list[int],
    selector: str | None,
    start_drafters: Callable[[float], None],
    monitor: Monitor,
    prompt: Prompt | None = None,
) -> tuple[Tensor, int]:
    """Brings the scene's cache up to `ids`. Returns the logits after them, and how many rows were there already.

    `start_drafters` is called once, as early as can be, with the seconds of prefill still to come.
    `prompt` is the encoded layout, if the caller has it already.
    """
    stack, layout, cache = model.stack, scene.layout, scene.cache
    layers = len(stack.layers)
    reused = shared_prefix(scene.held, ids[:-1])
    if reused < layout.end:
        reused = 0
    del scene.held[reused:]
    cache.length = reused

    listeners = [listener for listener in (scene.block, scene.sight) if listener]
    for listener in listeners:
        listener.rewind(reused)

    def listen(layer: int, hidden: Tensor) -> None:
        for listener in listeners:
            listener.tap(layer, hidden)

    def report(layer: int, hidden: Tensor) -> None:
        listen(layer, hidden)
        monitor.report("prefill", layer + 1, layers)

    if reused or not layout.end:  # only text is left
        start_drafters(0.0)
        with monitor.span("target", "prefill"):
            logits = stack.extend(ids[reused:], reused + layout.shift, cache, report)
            ops.synchronize(stack.device)
        scene.held = list(ids)
        return logits, reused

    prompt = prompt or model.encode(layout, monitor, partial(monitor.report, "vision"))
    scorer = TokenScorer(stack, prompt, cache, selector) if selector else None
    scene.vision_seconds, began = monitor.seconds("vision"), monitor.now()

    def hand_over(layer: int, hidden: Tensor) -> None:
        if scorer and (guide := scorer(layer, hidden)):
            elapsed = monitor.now() - began
            scene.guide, scene.prefill_seconds = guide, elapsed * layers / (layer + 1)
            start_drafters(scene.prefill_seconds - elapsed)
        report(layer, hidden)

    if not scorer:
        start_drafters(0.0)
    with monitor.span("target", "prefill"):
        logits = stack.prefill(prompt, cache, hand_over)
        if len(ids) > cache.length:  # a resumed conversation goes on past its first question
            logits = stack.extend(ids[cache.length :], cache.length + layout.shift, cache, listen)
        ops.synchronize(stack.device)
    scene.held = list(ids)
    return logits, 0
