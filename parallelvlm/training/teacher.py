"""The first stage of training: the target's answers about each scene, kept on disk."""

import hashlib
import shutil
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from parallelvlm.drafting.block.context import tap_layers
from parallelvlm.errors import ParallelVLMError, VideoError
from parallelvlm.models import Vlm
from parallelvlm.resuming.digests import quick_digest
from parallelvlm.system.folders import list_files, list_videos
from parallelvlm.training.budget import Budget, Pace
from parallelvlm.training.inputs import SceneVideos
from parallelvlm.training.recipe import DataRecipe
from parallelvlm.training.records import begin_data
from parallelvlm.training.scenes import FEW_HELD_OUT, Take, make_shard, plan_takes, read_take, rendered_takes
from parallelvlm.training.shards import Example, read_shard
from parallelvlm.video import Video


def _digest(videos: Path, takes: list[Take]) -> str:
    """It tells one set of takes from another. `SceneVideos` checks the whole of each video that was used."""
    contents = {video: quick_digest(videos / video) for video in {take.video for take in takes}}
    return hashlib.sha256(str([(take.name, contents[take.video]) for take in takes]).encode()).hexdigest()[:16]


class Answers:
    def __init__(
        self, target: Vlm, videos: Path | None, path: Path, recipe: DataRecipe, accelerator: Any, trained_on: str | None
    ) -> None:
        """With no `videos`, the scenes are rendered. `trained_on` is the `digest` that any training began with."""
        self._target, self._videos, self._recipe, self._accelerator = target, videos, recipe, accelerator
        self.path, self.is_rendered = path, videos is None
        self.taps = tap_layers(len(target.stack.layers), recipe.taps)
        self.takes = self._plan(videos, trained_on) if videos else rendered_takes()
        self.digest = _digest(videos, self.takes) if videos else None
        self._unreadable: set[str] = set()
        self._scene_videos = SceneVideos(path, accelerator.process_index)
        # More takes or more videos only add files, so they may change between runs.
        settings = {name: value for name, value in asdict(recipe).items() if name != "takes"}
        begin_data(path, target, settings, accelerator)

    def _plan(self, videos: Path, trained_on: str | None) -> list[Take]:
        """A stored run may have counted sidecars as videos, which moves the held-out ones. It keeps that plan."""
        usual, with_sidecars = (plan_takes(listed(videos), self._recipe.takes) for listed in (list_videos, list_files))
        if usual == with_sidecars:
            return usual
        if trained_on:
            return with_sidecars if _digest(videos, with_sidecars) == trained_on else usual
        return max(usual, with_sidecars, key=lambda takes: sum(self._shard(take).exists() for take in takes))

    def check_videos(self) -> None:
        """Refuses stored answers about a video that has since changed."""
        if self._videos:
            stored = [take for take in self.takes if self._shard(take).exists()]
            self._scene_videos.check({self._shard(take): self._videos / take.video for take in stored})

    def _shard(self, take: Take) -> Path:
        return self.path / f"{take.name}.safetensors"

    def video_of(self, scene: str) -> Video:
        return read_take(self._videos, next(take for take in self.takes if take.name == scene), self._recipe.num_frames)

    def _answer(self, take: Take) -> None:
        if self._shard(take).exists() or take.video in self._unreadable:
            return
        recipe = self._recipe
        if self._videos:
            self._scene_videos.record(self._shard(take), self._videos / take.video)
        try:
            video = read_take(self._videos, take, recipe.num_frames)
            make_shard(self._target, video, take, self.taps, recipe.answers, recipe.max_new_tokens, self._shard(take))
        except VideoError as error:
            self._unreadable.add(take.video)
            warnings.warn(f"skipping {take.video}: {error}", stacklevel=1)

    def write(self) -> None:
        accelerator = self._accelerator
        mine = self.takes[accelerator.process_index :: accelerator.num_processes]
        missing = [take for take in mine if not self._shard(take).exists()]
        quiet = not (missing and accelerator.is_main_process)
        for take in tqdm(
            missing, "answering", len(mine), initial=len(mine) - len(missing), unit="scene", disable=quiet
        ):
            self._answer(take)
        accelerator.wait_for_everyone()

    def write_within(self, budget: Budget, pace: Pace, scenes: int | None) -> None:
        """Keeps as many takes as leave time to train on them, or the number that training has already begun with."""
        held_out, training = ([take for take in self.takes if take.held_out == side] for side in (True, False))
        self.takes = [held_out[0], training[0], *held_out[1:FEW_HELD_OUT], *training[1:]][:scenes]
        if scenes:
            self.write()
            return
        accelerator, processes, tokens, stored = self._accelerator, self._accelerator.num_processes, 0, 0
        with tqdm(desc="answering", unit="token", unit_scale=True, disable=not accelerator.is_main_process) as bar:
            for done in range(processes, len(self.takes) + processes, processes):
                began, turn = time.monotonic(), self.takes[done - processes : done]
                for take in turn[accelerator.process_index :: processes]:
                    self._answer(take)
                accelerator.wait_for_everyone()
                files = [self._shard(take) for take in turn if self._shard(take).exists()]
                fresh = sum(len(example.top_ids) for file in files for example in read_shard(file))
                tokens, stored = tokens + fresh, stored + sum(file.stat().st_size for file in files)
                bar.update(fresh)
                another = time.monotonic() - began + (tokens + fresh) * pace.training / processes
                spare = min(budget.left() - another, shutil.disk_usage(self.path).free - stored)  # half of the disk
                if budget.least(spare) < 0 and done > 1:
                    break
        self.takes = self.takes[:done]

    def read(self) -> tuple[list[Example], list[Example]]:
        """The training answers, and the held-out ones."""
        sides: tuple[list[Example], list[Example]] = ([], [])
        for take in self.takes:
            if self._shard(take).exists():
                sides[take.held_out].extend(each for each in read_shard(self._shard(take)) if len(each.anchors))
        training, held_out = sides
        if not (training or held_out):
            raise ParallelVLMError(f"no video in {self._videos or 'the rendered set'} gave an answer to learn from")
        if not (training and held_out):
            warnings.warn("too few videos could be read to hold one out; acceptance will look too high", stacklevel=1)
        return training or held_out, held_out or training
