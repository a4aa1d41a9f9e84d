"""Several processes or devices, on a machine that has only a CPU."""

import os
import sys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def placed(model, default, places):
    """A device map: the text model's parts whose names end as in `places` go there, and all else to `default`."""
    text = next(name for name, module in model.named_modules() if module is model.get_decoder())
    names = [f"model.{name}" for name, _ in model.model.named_children() if f"model.{name}" != text]
    names += [f"model.{name}" for name, _ in model.model.named_parameters(recurse=False)]
    names += [f"{text}.{name}" for name in ("embed_tokens", "norm", "rotary_emb", *(f"layers.{i}" for i in range(4)))]
    return {
        name: next((place for end, place in places.items() if name.endswith(end)), default)
        for name in (*names, "lm_head")
    }
