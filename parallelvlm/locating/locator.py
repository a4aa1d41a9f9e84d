"""One shape from start to end: prefill, the head's guess if it is asked for, and the target on what is left."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from parallelvlm.drafting import DraftContext
from parallelvlm.engine.core import WHAT_TO_LOWER, Engine, Transcript
from parallelvlm.engine.speculate import speculate
from parallelvlm.errors import Cancelled, OptionError, ParallelVLMError, memory_advice
from parallelvlm.locating.form import ConstrainedSampler, Form
from parallelvlm.locating.head import ShapeHead
from parallelvlm.locating.notation import notation_of, question_for
from parallelvlm.locating.shapes import Location, ShapeOptions
from parallelvlm.options import GenerationOptions
from parallelvlm.session import VideoSession
from parallelvlm.stats import Monitor
from parallelvlm.video import Reindexed


def head_for(engine: Engine, options: ShapeOptions) -> ShapeHead | None:
    head = engine.models.head
    if not options.one_pass:
        return None
    if not head:
        raise OptionError("one_pass needs a shape head as draft_model; `parallelvlm train --shapes` makes one")
    head.check(options.wanted)
    return head


def locate(engine: Engine, subject: VideoSession, query: str, options: ShapeOptions, monitor: Monitor) -> Location:
    try:
        with engine.target.turns.turn, memory_advice("locating", WHAT_TO_LOWER):
            return _locate(engine, subject, query, options, monitor)
    except Reindexed:  # a damaged file had other frames than it promised
        subject.load()
        return locate(engine, subject, query, options, monitor)
    finally:
        subject.release()


def _locate(engine: Engine, subject: VideoSession, query: str, options: ShapeOptions, monitor: Monitor) -> Location:
    target, shape, head = engine.target, options.wanted, head_for(engine, options)
    question, (first, stop) = question_for(target, query, shape)
    layout = subject.layout(question, monitor)
    assert layout.grid
    notation = notation_of(target.family, layout.grid)
    form = Form(target.template, notation, shape)
    ids = [*layout.ids.tolist(), *form.opening]
    if (room := target.family.room_after(len(ids))) < form.longest:
        raise ParallelVLMError(f"{shape} takes {form.longest} tokens and the context has {room} left; use fewer frames")
    sampler = engine.sampler(ids, GenerationOptions(form.longest, do_sample=False))

    scene = subject.scene(layout, ids)
    if head:
        del scene.held[len(layout.ids) - first :]  # the query's states are not kept, so its rows run again
    context = DraftContext(ids, sampler, scene.layout, scene.keep, scene.cache, monitor)
    logits, reused = engine.read(scene, context)
    transcript = Transcript(target, scene, context)
    transcript.tick()

    sure: dict[int, float] = {}
    if head:
        assert scene.sight
        with monitor.span("drafter", "draft"):
            asked = scene.sight.query(first + len(form.opening), stop + len(form.opening))
            guess = target.ranks.agree(head.guess(scene.sight.visual, layout.grid, asked, shape))
        sure = {index: value for index, (value, odds) in enumerate(zip(*guess, strict=True)) if odds >= options.guard}
        transcript.tick()

    coordinates, drafts = sure, engine.options.drafter != "none"
    if len(sure) < shape.coordinates:
        form.fill({index: notation.number(index % shape.dimensions, value) for index, value in sure.items()})
        scribe = ConstrainedSampler(form, sampler, drafts)
        for verdict in speculate(target.stack, scene.cache, logits, layout.shift, scribe, scribe, monitor):
            transcript.add(verdict)
            with suppress(Cancelled) if verdict.finish_reason else nullcontext():  # too late to cancel
                monitor.report("decode", len(transcript.tokens), form.longest)
        numbers = enumerate(scribe.numbers or ())
        coordinates = {index: number / notation.extents[index % shape.dimensions] for index, number in numbers} | sure

    drafter = "head" if head else "form" if drafts else "none"
    stats = transcript.stats(drafter, "sequential", reused, layout.visual_tokens if head else 0)
    stats = replace(stats, lossy=(*stats.lossy, "one_pass")) if head else stats
    points = shape.grouped([coordinates[index] for index in range(shape.coordinates)])
    return Location(shape.kind, points, not head, shape.coordinates - len(sure) if head else 0, stats)
