"""Against the real lmms-eval, in the environment that `make lmms-eval` builds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from parallelvlm import VideoSpecDecoder
from parallelvlm.eval.sets.folder import SetFolder
from parallelvlm.eval.sets.standard import STANDARD

from support import sets
from support.replies import REPLIES

PEER = Path(sys.prefix, "lmms-eval", "bin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (PEER / "lmms-eval").exists(), reason="run `make lmms-eval`")]

# It loads the tasks' helpers as lmms-eval itself does, by path.
ASK_PEER = """
import json, runpy, sys
from importlib.util import find_spec
from pathlib import Path
import yaml
tasks = Path(find_spec("lmms_eval").origin).parent / "tasks"
replies, rows = json.load(sys.stdin)
extract = runpy.run_path(tasks / "_task_utils/mcq_extract.py")["extract_mcq_answer"]
yaml.SafeLoader.add_constructor("!function", lambda *_: None)
prompts = []
for (task, config), row in zip(
    [("videomme", ""), ("mvbench", "_action_count"), ("mlvu", "_dev"), ("longvideobench", "_val_v")], rows
):
    given = yaml.safe_load((tasks / task / f"{task}{config}.yaml").read_text())["lmms_eval_specific_kwargs"]["default"]
    prompts.append(runpy.run_path(str(tasks / task / "utils.py"))[f"{task}_doc_to_text"](row, given))
print(json.dumps([[extract(reply, list("ABCD")) or None for reply in replies], prompts]))
"""


def test_our_prompts_are_its_prompts_and_each_other_reading_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(SetFolder, "_archives", [])
    rows, prompts = [], []
    for name in list(STANDARD)[:4]:
        (root := tmp_path / name).mkdir()
        rows.append(sets.LAYOUTS[name](root)[0])
        prompts.append(STANDARD[name].read(SetFolder(root, print)).samples[0].prompt)
    asked = json.dumps([[case[0] for case in REPLIES], rows])
    out = subprocess.check_output([PEER / "python", "-c", ASK_PEER], input=asked, text=True)
    readings, their_prompts = json.loads(out.splitlines()[-1])
    assert their_prompts == prompts
    differences = {case[0]: theirs for case, theirs in zip(REPLIES, readings, strict=True) if theirs != case[1]}
    assert differences == {case[0]: case[2] for case in REPLIES if case[3:]}


TASK = """
task: local_clips
dataset_path: json
dataset_kwargs: {data_files: {test: ROWS}}
test_split: test
output_type: generate_until
doc_to_visual: !function helpers.visuals
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 12, temperature: 0, top_p: 1.0, num_beams: 1, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
HELPERS = """
from PIL import Image
def visuals(doc):
    return [doc["video"] or Image.new("RGB", (64, 64), "red")]
"""


def test_it_runs_a_local_task_through_the_plug_in(checkpoint, clip, other_clip, tmp_path):
    folder = checkpoint("smolvlm")
    decoder = VideoSpecDecoder.from_pretrained(folder, "none", device="cpu")
    picture = {"type": "image", "image": Image.new("RGB", (64, 64), "red")}
    wanted = []
    for part in ({"type": "video", "video": clip}, {"type": "video", "video": other_clip}, picture):
        question = {"role": "user", "content": [part, {"type": "text", "text": "Why?"}]}
        messages = [{"role": "system", "content": "Be brief"}, question]
        wanted.append(decoder.generate(messages=messages, num_frames=3, max_new_tokens=12).text.strip())
    rows = [{"video": str(path), "question": "Why?", "answer": wanted[0]} for path in (clip, other_clip, "")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "task.yaml").write_text(TASK.replace("ROWS", str(tmp_path / "rows.json")))
    (tmp_path / "helpers.py").write_text(HELPERS)
    command = [
        PEER / "lmms-eval",
        "--model",
        "parallelvlm",
        "--model_args",
        f"pretrained={folder},max_num_frames=3,drafter=self,system=Be brief",
    ]
    command += [
        "--tasks",
        "local_clips",
        "--include_path",
        tmp_path,
        "--log_samples",
        "--output_path",
        tmp_path / "out",
    ]
    offline = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | offline, cwd=tmp_path, check=True, timeout=600)
    logged = [
        json.loads(line) for line in next(tmp_path.glob("out/**/*samples*.jsonl")).read_text().split("\n") if line
    ]
    assert [sample["filtered_resps"] for sample in logged] == wanted
    assert [sample["exact_match"] for sample in logged] == [1, 0, 0]
