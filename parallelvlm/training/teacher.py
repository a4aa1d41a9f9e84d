"""The first stage of training: the target's answers about a folder of videos, kept on disk."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from parallelvlm.drafting.block.context import tap_layers
from parallelvlm.errors import ParallelVLMError, VideoError
from parallelvlm.models import Vlm
from parallelvlm.training import folder
from parallelvlm.training.recipe import DataRecipe
from parallelvlm.training.records import begin_data
from parallelvlm.training.scenes import Take, make_shard, plan_takes, read_take
from parallelvlm.training.shards import Example, read_shard
from parallelvlm.video import Video


class Answers:
    def __init__(self, target: Vlm, videos: Path, path: Path, recipe: DataRecipe, accelerator: Any) -> None:
        self._target, self._videos, self._recipe, self._accelerator = target, videos, recipe, accelerator
        self.path = path
        self.taps = tap_layers(len(target.stack.layers), recipe.taps)
        self._takes = {take.name: take for take in plan_takes(folder.list_videos(videos), recipe.takes)}
        # More takes or more videos only add files, so they may change between runs.
        settings = {name: value for name, value in asdict(recipe).items() if name != "takes"}
        begin_data(path, target, settings, accelerator)

    def _shard(self, take: Take) -> Path:
        return self.path / f"{take.name}.safetensors"

    def video_of(self, scene: str) -> Video:
        return read_take(self._videos, self._takes[scene], self._recipe.num_frames)

    def write(self) -> None:
        recipe, accelerator, skipped = self._recipe, self._accelerator, set()
        mine = list(self._takes.values())[accelerator.process_index :: accelerator.num_processes]
        missing = [take for take in mine if not self._shard(take).exists()]
        quiet = not (missing and accelerator.is_main_process)
        for take in tqdm(
            missing, "answering", len(mine), initial=len(mine) - len(missing), unit="scene", disable=quiet
        ):
            if take.video in skipped:
                continue
            try:
                video = self.video_of(take.name)
                make_shard(
                    self._target, video, take, self.taps, recipe.answers, recipe.max_new_tokens, self._shard(take)
                )
            except VideoError as error:
                skipped.add(take.video)
                warnings.warn(f"skipping {take.video}: {error}", stacklevel=1)
        accelerator.wait_for_everyone()

    def read(self) -> tuple[list[Example], list[Example]]:
        """The training answers, and the held-out ones."""
        sides: tuple[list[Example], list[Example]] = ([], [])
        for take in self._takes.values():
            if self._shard(take).exists():
                sides[take.held_out].extend(each for each in read_shard(self._shard(take)) if len(each.anchors))
        training, held_out = sides
        if not (training or held_out):
            raise ParallelVLMError(f"no video in {self._videos} gave an answer to learn from")
        if not (training and held_out):
            warnings.warn("too few videos could be read to hold one out; acceptance will look too high", stacklevel=1)
        return training or held_out, held_out or training
