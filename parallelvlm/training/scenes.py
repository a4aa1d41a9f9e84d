"""From a folder of videos to shards of the target's answers."""

import hashlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting.block.context import VISUAL_ROWS, video_context
from parallelvlm.drafting.pruning import PruneScores, TokenScorer, prune
from parallelvlm.engine.sampling import Sampler
from parallelvlm.models import PromptLayout, Vlm
from parallelvlm.options import FrameOptions, GenerationOptions
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.prompt import TEXT
from parallelvlm.runtime.stack import Recorder
from parallelvlm.stats import Monitor
from parallelvlm.training import prompts
from parallelvlm.training.answers import Reply, answer_all
from parallelvlm.training.shards import write_shard
from parallelvlm.video import Video, VideoFile
from parallelvlm.video.source import Source

HELD_OUT_EVERY = 8
HELD_OUT_ANSWERS = 24


class Take(NamedTuple):
    """One scene to make. Take 0 of a video is all of it, and later ones are stretches."""

    video: str  # relative to the folder
    number: int
    held_out: bool

    @property
    def name(self) -> str:
        digest = hashlib.sha256(self.video.encode(errors="surrogateescape")).hexdigest()[:12]
        return f"{'held-out' if self.held_out else 'train'}-{digest}-{self.number}"


def plan_takes(videos: Sequence[str], each: int) -> list[Take]:
    """Every eighth video is held out. A lone video has to serve on both sides, with other subjects."""
    held_out = videos[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY] or videos[-1:]
    training = [video for video in videos if video not in held_out] or videos
    takes = [Take(video, 0, True) for video in held_out]
    return takes + [Take(video, number, False) for number in range(each) for video in training]


def read_take(folder: Path, take: Take, num_frames: int) -> Video:
    source = Source(folder / take.video)
    file = VideoFile(source, FrameOptions(num_frames))
    if take.number:
        chance = random.Random(take.name)
        start = chance.uniform(0, file.timestamps[-1] / 2)
        end = next((time for time in file.timestamps if time > start + file.duration / 4), None)
        frames = chance.randint(max(1, num_frames // 2), num_frames)
        file = VideoFile(source, FrameOptions(frames, None, start, end))
    return file.load()


def prefill_video(model: Vlm, video: Video, taps: Sequence[int]) -> tuple[PromptLayout, KVCache, PruneScores, Tensor]:
    """The cache up to the end of the video, the pruning scores, and the taps at every row."""
    layout = model.layout(video, prompts.DESCRIBE[0], None)
    prompt, cache = model.encode(layout, Monitor(), lambda *_: None), model.stack.new_cache(len(layout.ids))
    scorer, recorder, guides = TokenScorer(model.stack, prompt, cache, "uv"), Recorder(taps), []

    def tap(layer: int, hidden: Tensor) -> None:
        recorder(layer, hidden)
        guides.append(scorer(layer, hidden))

    model.stack.prefill(prompt, cache, tap)
    cache.length = layout.end
    return layout, cache, next(filter(None, guides)), recorder.states()


def make_shard(
    model: Vlm, video: Video, take: Take, taps: Sequence[int], answers: int, length: int, path: Path
) -> None:
    layout, cache, guide, states = prefill_video(model, video, taps)
    keep = layout.frames == TEXT
    # Longer videos will fill the cap, so the drafter has to have seen anything up to it.
    keep[~keep] = prune(guide, min(1, random.Random(take.name).uniform(0.25, 1) * VISUAL_ROWS / layout.visual_tokens))
    rows = video_context(layout, keep, VISUAL_ROWS)

    replies = []
    count = min(answers, HELD_OUT_ANSWERS) if take.held_out else answers
    for index, request in enumerate(prompts.requests(count, take.held_out, take.name)):
        ids = model.template.opening(video, request.question, None)[0]
        ids += model.template.answer_ids(request.opening) if request.opening else []
        seed = random.Random(f"{take.name} {index}").getrandbits(32)
        options = GenerationOptions(length, do_sample=False)
        if request.temperature:
            options = GenerationOptions(length, None, True, request.temperature, top_k=50, top_p=1, seed=seed)
        sampler = Sampler(model.model.generation_config, options, ids, model.tokenizer, model.stack.vocabulary)
        replies.append(Reply(ids[layout.end :], sampler, request.blind))
    answer_all(model.stack, cache, layout, taps, replies)
    about: dict[str, object] = {"video": take.video, "timestamps": video.timestamps, "taps": list(taps)}
    write_shard(path, states[rows], torch.ne(layout.frames[rows], TEXT), replies, about)
