"""llama.cpp as a peer, through its C interface: whole answers about a video, and batches on a shared prefix."""

import ctypes
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from llama_cpp import mtmd_cpp

from parallelvlm import Video
from parallelvlm.eval.methods import Inputs, TimedAnswer
from parallelvlm.system.storage import replacing

FIRST_WORD = 300  # the text is ids from here on


def _check(code: int, call: str) -> None:
    if code:
        raise RuntimeError(f"{call} returned {code}")


def quantize(source: Path, kind: str) -> Path:
    """Writes a copy of a file beside it, unless it is there. `kind` is llama.cpp's, such as Q4_K_M."""
    if not (path := source.with_suffix(f".{kind}.gguf")).exists():
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), torch.get_num_threads()
        with replacing(path) as partial:
            _check(llama_cpp.llama_model_quantize(bytes(source), bytes(partial), settings), "llama_model_quantize")
    return path


class Context:
    """A loaded model, with room for `cells` tokens among its `sequences`."""

    def __init__(self, path: Path, cells: int, sequences: int, flash_attention: bool, cleanup: ExitStack) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = cells
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        settings.n_seq_max = sequences
        settings.kv_unified = True  # one buffer, so that the sequences can share rows
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        cleanup.callback(llama_cpp.llama_model_free, self.model)
        self.handle = llama_cpp.llama_init_from_model(self.model, settings)
        cleanup.callback(llama_cpp.llama_free, self.handle)
        self._batch = llama_cpp.llama_batch_init(cells, 0, 1)
        cleanup.callback(llama_cpp.llama_batch_free, self._batch)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.memory = llama_cpp.llama_get_memory(self.handle)

    def decode(self, rows: Sequence[tuple[int, int, int]], picks: int) -> list[int]:
        """Each row is a token, its position and its sequence. It returns the best token after each of the last few."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, row >= len(rows) - picks
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        _check(llama_cpp.llama_decode(self.handle, batch), "llama_decode")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), (picks, self._vocabulary))
        return list(logits.argmax(1).tolist())

    def forced(self, embeddings: torch.Tensor, answer: Sequence[int]) -> tuple[torch.Tensor, float]:
        """The logits before each token of an answer to a prompt of these rows, and the seconds of its decode steps."""
        llama_cpp.llama_memory_clear(self.memory, True)
        rows, width = embeddings.shape
        batch = llama_cpp.llama_batch_init(rows, width, 1)
        batch.n_tokens = rows
        np.ctypeslib.as_array(batch.embd, (rows, width))[:] = embeddings.numpy()
        for row in range(rows):
            batch.pos[row], batch.logits[row], batch.n_seq_id[row], batch.seq_id[row][0] = row, row == rows - 1, 1, 0
        code = llama_cpp.llama_decode(self.handle, batch)
        llama_cpp.llama_batch_free(batch)
        _check(code, "llama_decode")
        logits, began = [self._last_logits()], time.perf_counter()
        for position, token in enumerate(answer[:-1], rows):
            self.decode([(token, position, 0)], 1)
            logits.append(self._last_logits())
        return torch.stack(logits), time.perf_counter() - began

    def _last_logits(self) -> torch.Tensor:
        return torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), (self._vocabulary,)))

    def write_text(self, count: int, position: int = 0) -> int:
        """Prefills this many tokens, and returns the best after them."""
        return self.decode([(FIRST_WORD + row, position + row, 0) for row in range(count)], 1)[0]


class Batch:
    """`size` sequences that share a prefix, in which text stands in for the video."""

    def __init__(
        self, path: Path, prefix: int, size: int, longest: int, flash_attention: bool, cleanup: ExitStack
    ) -> None:
        self._prefix, self._size = prefix, size
        self._context = Context(path, prefix + size * longest, size, flash_attention, cleanup)
        self._context.write_text(prefix)
        for sequence in range(1, size):
            llama_cpp.llama_memory_seq_cp(self._context.memory, 0, sequence, -1, -1)

    def rate(self, tokens: int) -> float:
        """Returns tokens a second over the greedy steps of answers of this length."""
        llama_cpp.llama_memory_seq_rm(self._context.memory, -1, self._prefix, -1)
        picks = list(range(FIRST_WORD, FIRST_WORD + self._size))
        began = time.perf_counter()
        for position in range(self._prefix, self._prefix + tokens - 1):
            picks = self._context.decode([(token, position, each) for each, token in enumerate(picks)], self._size)
        return self._size * (tokens - 1) / (time.perf_counter() - began)


class VideoModel:
    """A language model with its vision tower."""

    def __init__(self, path: Path, tower: Path, cells: int, flash_attention: bool, cleanup: ExitStack) -> None:
        self._context, self._cells, self._cleanup = Context(path, cells, 1, flash_attention, cleanup), cells, cleanup
        settings = mtmd_cpp.mtmd_context_params_default()
        settings.n_threads, settings.flash_attn_type = torch.get_num_threads(), int(flash_attention)
        settings.print_timings = False
        mtmd_cpp.mtmd_helper_log_set(llama_cpp._logger.llama_log_callback, None)  # noqa: SLF001 - it has no public one
        self._tower = mtmd_cpp.mtmd_init_from_file(bytes(tower), self._context.model, settings)
        cleanup.callback(mtmd_cpp.mtmd_free, self._tower)

    def _chunks(self, video: Video) -> int:
        """Its frames are merged in pairs, as transformers' processor merges them."""
        bitmaps = (ctypes.c_void_p * len(video))()
        for index, frame in enumerate(np.ascontiguousarray(video.frames)):
            height, width, _ = frame.shape
            bitmap = bitmaps[index] = mtmd_cpp.mtmd_bitmap_init(width, height, np.ctypeslib.as_ctypes(frame.ravel()))
            self._cleanup.callback(mtmd_cpp.mtmd_bitmap_free, bitmap)
            mtmd_cpp.mtmd_bitmap_set_mergeable(bitmap, True)
            mtmd_cpp.mtmd_bitmap_set_is_video(bitmap, True)
        markers, chunks = mtmd_cpp.mtmd_default_marker() * len(video), mtmd_cpp.mtmd_input_chunks_init()
        self._cleanup.callback(mtmd_cpp.mtmd_input_chunks_free, chunks)
        text = ctypes.pointer(mtmd_cpp.mtmd_input_text(markers, len(markers), False, True))
        _check(mtmd_cpp.mtmd_tokenize(self._tower, chunks, text, bitmaps, len(video)), "mtmd_tokenize")
        return int(chunks)

    def prefill_frames(self, video: Video, prompt_tokens: int) -> float:
        """The seconds for a new prompt with SmolVLM2.

        llama.cpp gives it an overview and a tile of each picture. Only one is run here, as for transformers' frames.
        """
        context, end, images = self._context, ctypes.pointer(ctypes.c_int32()), []
        for frame in video.frames:
            chunks = self._chunks(Video(frame[None]))
            parts = (
                mtmd_cpp.mtmd_input_chunks_get(chunks, at) for at in range(mtmd_cpp.mtmd_input_chunks_size(chunks))
            )
            images.append(next(part for part in parts if mtmd_cpp.mtmd_input_chunk_get_tokens_image(part)))
        llama_cpp.llama_memory_clear(context.memory, True)
        began = time.perf_counter()
        for image in images:
            arguments = (self._tower, context.handle, image, end[0], 0, self._cells, False, end)
            _check(mtmd_cpp.mtmd_helper_eval_chunk_single(*arguments), "mtmd_helper_eval_chunk_single")
        context.write_text(prompt_tokens - end[0], end[0])
        return time.perf_counter() - began

    def answer(self, video: Video, prompt_tokens: int, new_tokens: int) -> TimedAnswer:
        """Text after the video brings the prompt to that length. As for the others, preprocessing is not timed."""
        context, chunks, end = self._context, self._chunks(video), ctypes.pointer(ctypes.c_int32())
        if (text := prompt_tokens - mtmd_cpp.mtmd_helper_get_n_tokens(chunks)) < 1:
            raise RuntimeError(f"llama.cpp makes more than {prompt_tokens} tokens of the video")
        began = time.perf_counter()
        code = mtmd_cpp.mtmd_helper_eval_chunks(self._tower, context.handle, chunks, 0, 0, self._cells, False, end)
        _check(code, "mtmd_helper_eval_chunks")
        context.write_text(text, end[0])
        return self.decoded(time.perf_counter() - began, end[0] + text, new_tokens)

    def decoded(self, prefill_seconds: float, start: int, new_tokens: int) -> TimedAnswer:
        """An answer of this length after a prefill that ended at the position `start`."""
        tokens, began = [FIRST_WORD], time.perf_counter()
        for position in range(start, start + new_tokens - 1):
            tokens += self._context.decode([(tokens[-1], position, 0)], 1)
        return TimedAnswer(tokens, prefill_seconds, time.perf_counter() - began, new_tokens - 1)


def answer_like(files: tuple[Path, Path], flash_attention: bool, inputs: Inputs, new_tokens: int) -> TimedAnswer:
    """The work of answering SmolVLM2's processor output. It has no tokenizer, so the answer's tokens mean nothing."""
    pixels, length = inputs["pixel_values"][0].permute(0, 2, 3, 1), inputs["input_ids"].shape[1]
    video = Video(((pixels + 1) * 127.5).round().byte().numpy())
    with ExitStack() as cleanup:
        model = VideoModel(*files, length + new_tokens, flash_attention, cleanup)
        return model.decoded(model.prefill_frames(video, length), length, new_tokens)
