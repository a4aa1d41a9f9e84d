"""Times a new drafter in the engine, beside plain decoding and beside the drafter that needs no training."""

from collections.abc import Sequence

from parallelvlm.drafting.block.model import BlockModel
from parallelvlm.engine.call import Call, run
from parallelvlm.engine.core import Engine
from parallelvlm.engine.request import Request
from parallelvlm.models import Vlm
from parallelvlm.options import DraftOptions, GenerationOptions, MemoryOptions
from parallelvlm.system.timer import Timer
from parallelvlm.training import questions
from parallelvlm.training.shards import Example
from parallelvlm.video import Video


def decode_speed_ups(
    target: Vlm, model: BlockModel, video: Video, examples: Sequence[Example], tokens: int
) -> dict[str, float]:
    """Over plain decoding, on the prompts of these examples. The methods take turns."""
    engines = {
        "none": Engine(target, DraftOptions("none"), MemoryOptions()),
        "block": Engine(target, DraftOptions("auto"), MemoryOptions(), {"block": model}),
    }
    if not target.int4.obstacle and target.int4.fits:
        engines["quantized"] = Engine(target, DraftOptions("quantized"), MemoryOptions())
    layout, seconds = target.layout(video, questions.DESCRIBE[0], None), dict.fromkeys(engines, 0.0)
    opening = layout.ids[: layout.end].tolist()

    def answer(engine: Engine, ids: list[int], count: int) -> float:
        sampler = engine.sampler(ids, GenerationOptions(count, count, do_sample=False))
        request = Request(layout, ids, sampler, sampler, Timer(), ("held out",))
        return run(Call(engine, request))[0].stats.decode_seconds

    for engine in engines.values():  # builds its prefix, and on a GPU its graphs
        answer(engine, layout.ids.tolist(), min(tokens, 8))
    for example in examples:
        for name, engine in engines.items():
            seconds[name] += answer(engine, opening + example.tokens[: example.given].tolist(), tokens)
    return {name: seconds["none"] / own for name, own in seconds.items() if name != "none"}
