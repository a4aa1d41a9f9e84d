"""Tiny checkpoints of the real model and processor classes, and stock transformers as the reference."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.video_utils import VideoMetadata

from parallelvlm import Video, VideoSpecDecoder

FAMILIES = ("smolvlm", "llava", "qwen2_5", "qwen3")
CORPUS = """You are provided the following series of frames from a video. Frame from seconds system user assistant
User Assistant What happens? Describe this video in detail. And then? A red ball rolls over the green grass."""
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_TOKENS = [*CHATML, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL = {
    "smolvlm": [*CHATML, "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"],
    "llava": [*CHATML, "<image>", "<video>"],
    "qwen2_5": QWEN_TOKENS,
    "qwen3": QWEN_TOKENS,
}


def turns(opening, video, image, text, closing, prompt):
    """A chat template that writes what a family's published one does for these messages."""
    return (
        "{% for m in messages %}{{ " + opening + " }}{% for c in m.content %}"
        "{{ {'video': '" + video + "', 'image': '" + image + "'}.get(c.type) or '" + text + "' + c.text }}"
        "{% endfor %}{{ '" + closing + "' }}{% endfor %}{% if add_generation_prompt %}{{ '" + prompt + "' }}{% endif %}"
    )


QWEN_MEDIA = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("video", "image")]
QWEN_TEMPLATE = turns("'<|im_start|>' + m.role + '\\n'", *QWEN_MEDIA, "", "<|im_end|>\\n", "<|im_start|>assistant\\n")
TEMPLATES = {
    "smolvlm": "<|im_start|>"
    + turns("(m.role | capitalize) + ': '", "<video>", "<image>", "", "<end_of_utterance>\\n", "Assistant:"),
    "llava": turns(
        "'<|im_start|>' + m.role + ' '", "<video>", "<image>", "\\n", "<|im_end|>", "<|im_start|>assistant\\n"
    ),
    "qwen2_5": QWEN_TEMPLATE,
    "qwen3": QWEN_TEMPLATE,
}
# How each is stored, so that every packed format runs. SmolVLM2 is published as bfloat16 values in float32.
STORED = {"smolvlm": torch.float32, "llava": torch.float16, "qwen2_5": torch.bfloat16, "qwen3": torch.float32}


def make_tokenizer(family, corpus):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [corpus], trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(SPECIAL[family])
    eos = "<end_of_utterance>" if family == "smolvlm" else "<|im_end|>"
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, pad_token="<|endoftext|>")


def make_parts(family, tokenizer, padding, layers, key_heads):
    token = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": len(tokenizer) + padding,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": layers,
        "num_attention_heads": 3 * key_heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    vit = {
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "patch_size": 8,
    }
    shared = {"tokenizer": tokenizer, "chat_template": TEMPLATES[family]}
    if family == "smolvlm":
        pytest.importorskip("num2words")
        size = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}}
        images, videos = hf.SmolVLMImageProcessor(**size), hf.SmolVLMVideoProcessor(**size)
        return hf.SmolVLMProcessor(image_processor=images, video_processor=videos, image_seq_len=16, **shared), (
            hf.SmolVLMConfig(
                text_config=text | {"model_type": "llama"},
                vision_config=vit | {"image_size": 64},
                scale_factor=2,
                image_token_id=token("<image>"),
                pad_token_id=tokenizer.pad_token_id,
                tie_word_embeddings=False,
            )
        )
    if family == "llava":
        size, choice = {"height": 56, "width": 56}, {"vision_feature_select_strategy": "full"}
        images = hf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=[[56, 56]])
        videos = hf.LlavaOnevisionVideoProcessor(size=size)
        processor = hf.LlavaOnevisionProcessor(images, video_processor=videos, num_image_tokens=49, **choice, **shared)
        return processor, hf.LlavaOnevisionConfig(
            text_config=text | {"model_type": "qwen2"},
            vision_config=vit | {"model_type": "siglip_vision_model", "image_size": 56, "vision_use_head": False},
            image_token_index=token("<image>"),
            video_token_index=token("<video>"),
            image_grid_pinpoints=[[56, 56]],
            **choice,
        )
    ids = {f"{kind}_token_id": token(f"<|{kind}_pad|>") for kind in ("image", "video")}
    ids |= {f"vision_{edge}_token_id": token(f"<|vision_{edge}|>") for edge in ("start", "end")}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    if family == "qwen2_5" and key_heads == 2:
        text["rope_parameters"]["mrope_section"] = [2, 1, 1]
    vit = {
        "hidden_size": 32,
        "intermediate_size": 40,
        "depth": 2,
        "num_heads": 2,
        "patch_size": 8,
        "out_hidden_size": 48,
    }
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 6000})
    if family == "qwen2_5":
        videos = hf.Qwen2VLVideoProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 6000})
        vit |= {"window_size": 32, "fullatt_block_indexes": [1], "tokens_per_second": 2}
        config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vit, **ids)
        return hf.Qwen2_5_VLProcessor(images, video_processor=videos, **shared), config
    videos = hf.Qwen3VLVideoProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 24000})
    vit |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    text |= {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Qwen3VLConfig(text_config=text, vision_config=vit, tie_word_embeddings=True, **ids)
    return hf.Qwen3VLProcessor(images, video_processor=videos, **shared), config


def save_checkpoint(family, folder, *, seed=0, padding=8, layers=4, key_heads=1, corpus=CORPUS, width=None, parts=None):
    processor, config = parts or make_parts(family, make_tokenizer(family, corpus), padding, layers, key_heads)
    tokenizer = processor.tokenizer
    if width:  # for Qwen3-VL, whose heads have a size of their own
        for part in (config.text_config, config.vision_config):
            part.hidden_size = part.intermediate_size = width
        config.vision_config.out_hidden_size = width
    model = hf.AutoModelForImageTextToText.from_config(config)
    noise = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():  # large enough that every input and position sways the tokens
        drawn = torch.randn(weight.shape, generator=noise)
        spread = 1.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = is_gain + drawn * spread
    if family == "smolvlm":
        model.to(torch.bfloat16)
    controls = [token for token in tokenizer.convert_tokens_to_ids(SPECIAL[family]) if token != tokenizer.eos_token_id]
    model.generation_config = hf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id, suppress_tokens=controls
    )
    model.to(STORED[family]).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def pictures(seed, count, size=(112, 80)):
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 5, 7, 3), np.uint8)
    return [Image.fromarray(frame).resize(size, Image.Resampling.NEAREST) for frame in blocks]


def save_clip(path, seed, count=24, rate=2, size=(112, 80)):
    from parallelvlm.video.render import write_clip  # the GPU tests use this module where there is no PyAV

    with path.open("wb") as file:
        write_clip(file, pictures(seed, count, size), rate)
    return path


def decoded_video(seed=1, count=8):
    return Video(pictures(seed, count), [1.5 * index for index in range(count)])


class Stock:
    """What a user of transformers alone would run. It shares no code with the engine."""

    def __init__(self, folder):
        self.folder = folder
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.tokenizer = self.processor.tokenizer

    def inputs(self, video, question, system=None):
        messages = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        messages += [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}]
        times, count = video.timestamps, len(video.timestamps)
        total = round(count * (times[-1] - times[0]) / (count - 1) * 9000)  # makes `sampled_fps` the true rate
        metadata = VideoMetadata(total, 9000, duration=video.duration, frames_indices=[round(t * 9000) for t in times])
        return self.processor(
            text=[self.processor.apply_chat_template(messages, add_generation_prompt=True)],
            videos=[[video.frames]],
            video_metadata=[metadata],
            do_sample_frames=False,
            return_tensors="pt",
        )

    def generate(self, inputs, **options):
        return self.model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()

    def answer(self, video, question, system=None, **options):
        return self.generate(self.inputs(video, question, system), **options)


def continued(inputs, ids):
    """The same inputs with more text ids on the end."""
    more = torch.tensor([ids])
    tails = {"input_ids": more, "attention_mask": torch.ones_like(more), "mm_token_type_ids": torch.zeros_like(more)}
    return {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in inputs.items()}


load_stock = functools.cache(Stock)


def decoder_of(stock, drafter="none"):
    return VideoSpecDecoder(stock.model, stock.processor, drafter)
