"""Short runs of `parallelvlm train`."""

import json

import numpy as np

from parallelvlm.cli import main

SMALL_HEAD = "--num-frames 2 --layers 1 --heads 1 --mlp-width 64"


def scene(seed):
    """Two lights, each in a quarter of each frame."""
    frames, paths, chance = np.zeros((2, 64, 64, 3), np.uint8), {"red": [], "green": []}, np.random.default_rng(seed)
    for frame in frames:
        for channel, (path, quarter) in enumerate(zip(paths.values(), chance.permutation(4).tolist(), strict=False)):
            y, x = divmod(quarter, 2)
            frame[32 * y : 32 * y + 32, 32 * x : 32 * x + 32, channel] = 255
            path.append([0.25 + x / 2, 0.25 + y / 2])
    frames[0, 0, 0, 2] = seed  # so that no two files are the same
    return frames, {
        name: {"path": it, "box": [v + d for d in (-0.2, 0.2) for v in it[1]]} for name, it in paths.items()
    }


def write_manifest(folder, count):
    rows = []
    for seed in range(count):
        frames, shapes = scene(seed)
        np.save(folder / f"{seed}.npy", frames)
        rows += [{"video": f"{seed}.npy", "query": query, **shape} for query, shape in shapes.items()]
    (folder / "shapes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "shapes.jsonl"


def train(model, manifest, out, more=""):
    return main(["train", f"--model={model}", f"--shapes={manifest}", f"--out={out}", *f"{SMALL_HEAD} {more}".split()])


SMALL_DRAFTER = "--takes 1 --answers 12 --num-frames 2 --max-new-tokens 20 --heads 1 --mlp-width 32 --selector-rank 8"


def arguments(model, videos, out, more=""):
    places = ["--model", str(model), "--videos", str(videos), "--out", str(out)]
    return ["train", *places, *f"{SMALL_DRAFTER} {more}".split()]
