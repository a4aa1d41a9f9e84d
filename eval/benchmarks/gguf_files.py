"""A model as llama.cpp reads it, in F16, for timing. Its tokenizer has only bytes, so it is given ids and no text."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from parallelvlm.errors import ParallelVLMError

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen2_5_vl_text": gguf.MODEL_ARCH.QWEN2,  # which is the same on text
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}
FRAME_MARKS = ("<|vision_start|>", "<|vision_end|>")
FLOAT32_TENSORS = ("ssm_conv1d", "position_embd")  # beside the vectors
Weights = Iterator[tuple[str, Tensor]]


def _write(writer: gguf.GGUFWriter, weights: Weights) -> None:
    for name, weight in weights:
        is_wide = weight.ndim == 1 or any(part in name for part in FLOAT32_TENSORS)
        writer.add_tensor(name, weight.to(torch.float32 if is_wide else torch.float16).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _name(names: gguf.TensorNameMap, name: str) -> str:
    return str(names.get_name(name, try_suffixes=(".weight", ".bias")))


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    kinds = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(FRAME_MARKS, gguf.TokenType.CONTROL)
    kinds |= {f"<{number}>": gguf.TokenType.UNUSED for number in range(len(kinds), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))


def _llama_weights(weights: Mapping[str, Tensor], config: Any) -> Weights:
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
        yield name, weight


def _hybrid_weights(weights: Mapping[str, Tensor]) -> Weights:
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight = -weight.float().exp()
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight = weight.float() + 1
        yield name.replace("dt_bias", "dt_proj.bias"), weight.squeeze()


def _add_hybrid_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_dimension_count(int(config.head_dim * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def write_language_model(model: Any, path: Path) -> None:
    config = model.config.get_text_config()
    if (architecture := ARCHITECTURES.get(config.model_type)) is None:
        raise ParallelVLMError(f"a language model of the type {config.model_type} cannot be written as GGUF here")
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_vocabulary(writer, config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    weights = model.get_decoder().state_dict(prefix="model.")
    if model.lm_head.weight is not model.get_input_embeddings().weight:
        weights["lm_head.weight"] = model.lm_head.weight.data
    if config.model_type == "llama":
        converted = _llama_weights(weights, config)
    elif architecture == gguf.MODEL_ARCH.QWEN2:
        converted = iter(weights.items())
    else:
        _add_hybrid_settings(writer, config)
        converted = _hybrid_weights(weights)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    _write(writer, ((_name(names, name), weight) for name, weight in converted))


def _qwen_tower_weights(tower: Any) -> Weights:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, len(tower.blocks))
    merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, weight in tower.state_dict().items():
        module, kind = name.rsplit(".", 1)
        if name == "patch_embed.proj.weight":  # a convolution for each picture of a pair
            yield from zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), weight.unbind(2), strict=True)
        else:
            yield f"{merger[module]}.{kind}" if module in merger else _name(names, f"visual.{name}"), weight


def _add_qwen_tower(writer: gguf.GGUFWriter, model: Any) -> Weights:
    config = model.config.vision_config
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN3VL)
    writer.add_vision_image_size(int(config.num_position_embeddings**0.5) * config.patch_size)
    writer.add_vision_spatial_merge_size(config.spatial_merge_size)
    writer.add_vision_block_count(config.depth)
    writer.add_vision_head_count(config.num_heads)
    return _qwen_tower_weights(model.model.visual)


def _add_smolvlm_tower(writer: gguf.GGUFWriter, model: Any) -> Weights:
    config = model.config.vision_config
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_preproc_image_size(config.image_size)
    writer.add_vision_projector_scale_factor(model.config.scale_factor)
    writer.add_vision_block_count(config.num_hidden_layers)
    writer.add_vision_head_count(config.num_attention_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.num_hidden_layers)
    parts = ("model.vision_model.", "model.connector.")
    return ((_name(names, name), weight) for name, weight in model.state_dict().items() if name.startswith(parts))


def write_tower(model: Any, path: Path) -> None:
    """SmolVLM2's or Qwen3.5's."""
    config, writer = model.config.vision_config, gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_projection_dim(model.config.get_text_config().hidden_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    add_own = _add_smolvlm_tower if model.config.model_type == "smolvlm" else _add_qwen_tower
    _write(writer, add_own(writer, model))


def write_both(model: Any, folder: Path) -> tuple[Path, Path]:
    """The files of the language model and of the tower."""
    files = folder / "text.gguf", folder / "tower.gguf"
    write_language_model(model, files[0])
    write_tower(model, files[1])
    return files
