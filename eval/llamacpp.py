"""llama.cpp as a peer: a Llama text model written as GGUF, and passes over it through the C interface."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from parallelvlm.errors import ParallelVLMError


def write_gguf(model_name: str, path: Path, kind: str) -> None:
    """`kind` names the type of the matrices: F16 or Q8_0."""
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    config = model.config.get_text_config()
    if config.model_type != "llama":
        raise ParallelVLMError("only a Llama text model, such as SmolVLM2's, can be written as GGUF here")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    weights = {f"model.{name}": weight for name, weight in model.get_decoder().state_dict().items()}
    for name, weight in (weights | {"lm_head.weight": model.lm_head.weight.data}).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight.numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def their_pass(path: Path, context: list[int], flash_attention: bool) -> Iterator[Callable[[list[int]], Tensor]]:
    llama_cpp.llama_backend_init()
    llama_cpp._logger.set_verbose(False)
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = len(context) + 64
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = int(flash_attention)
    with ExitStack() as cleanup:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        cleanup.callback(llama_cpp.llama_model_free, model)
        session, batch = (
            llama_cpp.llama_init_from_model(model, settings),
            llama_cpp.llama_batch_init(settings.n_batch, 0, 1),
        )
        cleanup.callback(llama_cpp.llama_free, session)
        cleanup.callback(llama_cpp.llama_batch_free, batch)
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        def decode(tokens: list[int], first: int) -> None:
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(session), 0, first, -1)
            batch.n_tokens = len(tokens)
            for row, token in enumerate(tokens):
                batch.token[row], batch.pos[row], batch.logits[row] = token, first + row, first > 0
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            if code := llama_cpp.llama_decode(session, batch):
                raise RuntimeError(f"llama_decode returned {code}")

        def run(tokens: list[int]) -> Tensor:
            decode(tokens, len(context))
            return torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(session), (len(tokens), vocabulary)))

        decode(context, 0)
        yield run
