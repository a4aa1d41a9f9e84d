"""LoRA adapters for the tiny models."""

import json

import peft
import torch

from support import tiny

LONG = {"max_new_tokens": 8, "min_new_tokens": 8}


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False, **options)


def adapted(folder, config):
    """A fresh stock model in a `PeftModel`, which is the reference."""
    stock = tiny.Stock(folder)
    torch.manual_seed(0)
    stock.model = peft.get_peft_model(stock.model, config).eval()
    return stock


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
