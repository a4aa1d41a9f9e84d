"""Finds, checks and loads the models that drafters need. What can be refused is refused before the target loads."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from parallelvlm.drafting.block.checkpoint import BUNDLED, REPAIR, BlockCheckpoint
from parallelvlm.drafting.block.config import BlockConfig, is_block_config
from parallelvlm.drafting.block.model import BlockModel
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.locating.head import ShapeHead, is_head_config
from parallelvlm.models import Vlm
from parallelvlm.models.families import family_of
from parallelvlm.models.loading import Checkpoint, choose_device, choose_dtype, local_tokenizer
from parallelvlm.models.pairs import check_pair, known_drafter
from parallelvlm.system.storage import read_json, reading
from parallelvlm.system.user_cache import trained_drafters


class DraftModels(NamedTuple):
    small: Vlm | None = None
    block: BlockModel | None = None
    head: ShapeHead | None = None


def settings_of(draft_model: Any, target: Checkpoint) -> dict[str, Any]:
    """The config of a hub id, a folder or a loaded model."""
    is_loaded = isinstance(draft_model, PreTrainedModel)
    return draft_model.config.to_dict() if is_loaded else target.sibling(draft_model).config()


def kind_of(draft_model: Any, target: Checkpoint) -> str:
    """A field of `DraftModels`."""
    settings = settings_of(draft_model, target)
    return "head" if is_head_config(settings) else "block" if is_block_config(settings) else "small"


def _is_head(draft_model: Any, target: Checkpoint) -> bool:
    try:
        return kind_of(draft_model, target) == "head"
    except ParallelVLMError:  # it is refused later, with what the drafter needs
        return False


def _read_block(source: Any, target: Checkpoint) -> BlockCheckpoint:
    """A block drafter or a shape head, which is refused if it was made for a model of another shape."""
    settings = settings_of(source, target)
    if isinstance(source, PreTrainedModel):
        block = BlockCheckpoint(BlockConfig(settings), source.state_dict())
    else:
        block = BlockCheckpoint.read(target.sibling(source), settings)
    _fits(block, target, None, required=True)
    return block


def _build(block: BlockCheckpoint, target: Checkpoint, model: Vlm) -> Any:
    _fits(block, target, model, required=True)
    is_head = is_head_config(block.config.settings)
    return ShapeHead(block, model.stack.device) if is_head else block.model(model.stack)


def open_draft_models(
    target: Checkpoint, drafter: str, draft_model: Any, draft_device: str | torch.device | None, loaded: DraftModels
) -> Callable[[Vlm], DraftModels]:
    """Returns what loads them beside the target. Those already `loaded` serve unless `draft_model` replaces one."""
    load = _open_models(target, drafter, draft_model, draft_device, loaded)

    def load_beside(model: Vlm) -> DraftModels:
        model.adapters.state()  # refuses a target whose weights have changed, before a drafter reads them
        return load(model)

    return load_beside


def _open_models(
    target: Checkpoint, drafter: str, draft_model: Any, draft_device: str | torch.device | None, loaded: DraftModels
) -> Callable[[Vlm], DraftModels]:
    if draft_model is not None and _is_head(draft_model, target):  # it serves `locate`, beside any drafter
        load_head = partial(_build, _read_block(draft_model, target), target)
        load_rest = _open_models(target, drafter, None, draft_device, loaded)
        return lambda model: load_rest(model)._replace(head=load_head(model))
    if draft_model is None and drafter == "small" and not loaded.small:
        draft_model = known_drafter(target.name)
        if draft_model is None:
            raise OptionError(f"no small drafter is known for {target.name or 'this model'}; name one as draft_model")
    kind = None
    if draft_model is not None:
        if drafter not in ("auto", "small", "block"):
            raise OptionError(f"the drafter {drafter} takes no draft_model, unless that is a shape head")
        kind = kind_of(draft_model, target)
        if drafter not in ("auto", kind):
            raise OptionError(f"draft_model suits the drafter {kind}, not {drafter}")
    if draft_device is not None and kind != "small":
        raise OptionError("draft_device places a small draft_model; the other drafters run beside the target")

    load_small = _open_small(target, draft_model, draft_device) if kind == "small" else lambda _: loaded.small
    if kind == "block":
        load_block = partial(_build, _read_block(draft_model, target), target)
    elif drafter in ("auto", "block") and not loaded.block:
        load_block = partial(_find_block, target, _blocks_at_hand(target, drafter == "block"), drafter == "block")
    else:
        return lambda model: loaded._replace(small=load_small(model))
    return lambda model: loaded._replace(small=load_small(model), block=load_block(model))


@contextmanager
def _skipping_damage() -> Iterator[None]:
    try:
        yield
    except ParallelVLMError as error:
        warnings.warn(f"a trained drafter is left out: {error}", stacklevel=1)


def _without_tensors(folder: Path) -> BlockCheckpoint:
    return BlockCheckpoint(BlockConfig(read_json(folder / "config.json", REPAIR)), {}, str(folder))


def _blocks_at_hand(target: Checkpoint, required: bool) -> list[BlockCheckpoint]:
    """Those of the target's shape, without their tensors: the user's own, and then the bundled one."""
    blocks = []
    for folder in trained_drafters():
        with _skipping_damage(), reading(folder / "config.json", REPAIR):
            block = _without_tensors(folder)
            blocks += [block] if _fits(block, target, None, required=False) else []
    # A fine-tune can have its base model's signature. Then a drafter for either serves the other, but less well.
    blocks.sort(key=lambda block: block.config.made_for.get("name") != target.name)
    bundled = _without_tensors(BUNDLED)
    blocks += [bundled] if _fits(bundled, target, None, required and not blocks) else []
    adapter = target.adapter and target.adapter.repository.name
    return sorted(blocks, key=lambda block: block.config.made_for.get("adapter") != adapter)


def _find_block(target: Checkpoint, blocks: list[BlockCheckpoint], required: bool, model: Vlm) -> BlockModel | None:
    for block in blocks:
        is_last_hope = required and block is blocks[-1]
        with nullcontext() if is_last_hope else _skipping_damage():
            if _fits(block, target, model, is_last_hope):
                return BlockCheckpoint.from_folder(Path(block.source)).model(model.stack)
    return None


def _fits(block: BlockCheckpoint, target: Checkpoint, model: Vlm | None, required: bool) -> bool:
    problem = block.mismatch(target.family.config.get_text_config(), model.stack if model else None)
    if problem and required:
        name, flag = ("shape head", " --shapes") if is_head_config(block.config.settings) else ("block drafter", "")
        raise ParallelVLMError(f"the {name} {problem}; `parallelvlm train{flag}` makes one for this model")
    return not problem


def _open_small(
    target: Checkpoint, source: Any, draft_device: str | torch.device | None
) -> Callable[[Vlm], Vlm | None]:
    device = None if draft_device is None else choose_device(draft_device, "draft_device")
    if isinstance(source, PreTrainedModel):
        check_pair(target.family, target.processor.tokenizer, family_of(source.config), local_tokenizer(source))
        if device and torch.empty(0, device=device).device != source.device:
            raise OptionError(f"draft_model is on {source.device}; move it to {device}, or give its name")
        return lambda beside: Vlm(source, target.processor, precision=beside.precision)
    small = target.open_sibling(source)
    check_pair(target.family, target.processor.tokenizer, small.family, small.processor.tokenizer)

    def load(beside: Vlm) -> Vlm:
        place = device or beside.stack.device
        alike = place.type == beside.stack.device.type
        dtype = choose_dtype(beside.stack.dtype if alike else "auto", place, small.family.config)
        return small.load(place, dtype, precision=beside.precision if alike else "exact")

    return load
