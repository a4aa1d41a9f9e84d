"""Loads the models that search needs: SigLIP for frames, and a sentence-transformers model for speech."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer, PreTrainedTokenizerFast

from parallelvlm.errors import ParallelVLMError
from parallelvlm.models.hub import REPAIR, Repository
from parallelvlm.models.loading import choose_device
from parallelvlm.options import FRAME_EMBEDDER, TEXT_EMBEDDER
from parallelvlm.runtime.backends import keep_threads_within_quota
from parallelvlm.system.storage import read_json
from parallelvlm.vision.embedder import FrameEmbedder, Vectors, unit_vectors

TEXTS_AT_ONCE = 32
LONGEST_TEXT = 256  # tokens
UNRELATED_TEXTS = ("Snow fell overnight", "She repairs violins", "Taxes rose again", "Whisk two eggs")

# transformers warns of its own defaults for SigLIP's start and end tokens, which the model never reads.
logging.getLogger("transformers.configuration_utils").addFilter(
    lambda record: not any(f"31999), got {token}." in record.getMessage() for token in (49406, 49407))
)


def _load_model(source: Repository, device: torch.device, dtype: torch.dtype) -> Any:
    keep_threads_within_quota()
    model, report = source.load(AutoModel, dtype=dtype)
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:  # BERT's is not used
        raise ParallelVLMError(f"{source.name} lacks {len(missing)} tensors, such as {min(missing)}; {REPAIR}")
    return model.to(device).eval()


def load_frame_embedder(model: str | Repository = FRAME_EMBEDDER, device: str | torch.device = "auto") -> FrameEmbedder:
    """`model` is a SigLIP, or a SigLIP 2 of fixed resolution."""
    source = model if isinstance(model, Repository) else Repository.of(model)
    place = choose_device(device)
    if (kind := source.config().get("model_type")) != "siglip":
        raise ParallelVLMError(f"{source.name} is of the type {kind}; frames need a SigLIP, such as {FRAME_EMBEDDER}")
    with source.reading("SigLIP model"):
        files = source.small_files()
        # Its own class needs sentencepiece, and tokenizer.json does not.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(files.name, split_special_tokens=True, **files.keywords)
        image_processor = AutoImageProcessor.from_pretrained(files.name, **files.keywords)
        dtype = torch.float16 if place.type == "cuda" else torch.float32
        return FrameEmbedder(_load_model(source, place, dtype), image_processor, tokenizer)


class TextEmbedder:
    """A sentence-transformers model that pools by the mean or by the first token, run on transformers alone."""

    def __init__(self, model: str | Repository = TEXT_EMBEDDER, device: str | torch.device = "auto") -> None:
        source = model if isinstance(model, Repository) else Repository.of(model)
        source.config()  # names a model that does not exist
        with source.reading("text embedding model"):
            files = source.small_files()
            if not (pooling_file := files.find("1_Pooling/config.json")):
                raise ParallelVLMError(f"{source.name} is not a sentence-transformers model, such as {TEXT_EMBEDDER}")
            pooling = read_json(Path(pooling_file), REPAIR)
            self._takes_mean = pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean"
            takes_first = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
            if not (self._takes_mean or takes_first) or files.find("2_Dense/config.json"):
                raise ParallelVLMError(f"{source.name} does not end in mean or CLS pooling, as a text model must")
            self._tokenizer = AutoTokenizer.from_pretrained(files.name, split_special_tokens=True, **files.keywords)
            self._model = _load_model(source, choose_device(device), torch.float32)
        self._longest = min(LONGEST_TEXT, self._tokenizer.model_max_length)
        self._lock = threading.Lock()
        unrelated = self.embed(UNRELATED_TEXTS)
        self._unrelated_cosine = float((unrelated @ unrelated.T)[np.triu_indices(len(unrelated), 1)].mean())

    def similarities(self, cosines: Vectors) -> Vectors:
        """On a scale from 0 for unrelated texts to 1. Some models give unrelated texts a cosine of 0.7."""
        return (cosines - np.float32(self._unrelated_cosine)) / np.float32(max(1 - self._unrelated_cosine, 1e-3))

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Unit vectors, [texts, width]."""
        batches = (texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE))
        with self._lock:
            return np.concatenate([self._embed_batch(list(batch)) for batch in batches])

    @torch.no_grad()
    def _embed_batch(self, texts: list[str]) -> Vectors:
        inputs = self._tokenizer(texts, padding=True, truncation=True, max_length=self._longest, return_tensors="pt")
        rows = self._model(**inputs.to(self._model.device)).last_hidden_state
        if not self._takes_mean:
            return unit_vectors(rows[:, 0])
        return unit_vectors((rows * inputs["attention_mask"][..., None]).sum(1))  # the sum has the mean's direction
