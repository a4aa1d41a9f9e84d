"""Tiny copies of the standard evaluation sets, laid out as they are published."""

import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet

from parallelvlm.eval.sets.standard import STANDARD


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def video_mme(root):
    options = ["A. Red.", "B. Green.", "C. Blue.", "D. Grey."]
    rows = [("x1", "short", "A"), ("x1", "short", "B"), ("-y2", "long", "C")]
    about = {
        "video_id": "001",
        "domain": "Knowledge",
        "task_type": "Counting",
        "question": "Which?",
        "options": options,
    }
    rows = [about | dict(zip(("videoID", "duration", "answer"), row, strict=True)) for row in rows]
    parquet(root / "videomme/test-00000-of-00001.parquet", rows)
    with zipfile.ZipFile(root / "videos_chunked_01.zip", "w") as archive:
        for name in ("data/x1.mp4", "data/-y2.mkv"):
            archive.writestr(name, name)
    return rows


def mvbench(root):
    touch(root, "perception/videos/v.mp4", "data0613/clevrer/video_validation/w.mp4")
    (root / "json").mkdir()
    counts = [
        {"video": "v.mp4", "question": "How many?", "candidates": ["3", "2", "1"], "answer": each} for each in "32"
    ]
    moves = [{"video": "w.mp4", "question": "Where?", "candidates": ["Up", "Down", "Still"], "answer": "Still"}]
    for name, rows in {"action_count": counts, "moving_direction": moves}.items():
        (root / f"json/{name}.json").write_text(json.dumps(rows))
    return counts + moves


def mlvu(root):
    touch(root, "needle_1.mp4", "order_2.mp4")
    question = "What is it?\n(A) A cat\n(B) A dog\n(C) A car\n(D) A cup\n"
    rows = [("needle_1.mp4", "needle", "A"), ("needle_1.mp4", "needle", "B"), ("order_2.mp4", "order", "C")]
    rows = [
        {"video_name": name, "question": question, "task_type": kind, "answer": right} for name, kind, right in rows
    ]
    parquet(root / "mlvu/test-00000-of-00001.parquet", rows)
    return rows


def long_video_bench(root):
    options = {f"option{number}": text for number, text in enumerate(["a hat", "a cup", "a pen", "a map", "N/A"])}
    about = {"video_path": "z.mp4", "question": "What?", "question_category": "T3E", **options}
    rows = [about | {"correct_choice": right, "duration_group": 15 if right < 2 else 600} for right in range(3)]
    parquet(root / "validation-00000-of-00001.parquet", rows)
    parquet(root / "test-00000-of-00001.parquet", [about | {"correct_choice": -1}])
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("videos/z.mp4")).size = 12
        archive.addfile(member, io.BytesIO(b"videos/z.mp4"))
    for name, part in {"aa": slice(517), "ab": slice(517, None)}.items():
        (root / f"videos.tar.part.{name}").write_bytes(whole.getvalue()[part])
    return rows


def video_detail_caption(root):
    touch(root, "Test_Videos/v_a.MP4")
    rows = [{"video_name": "v_a", "question": "Describe it.", "answer": "A man rides a red bicycle."}]
    parquet(root / "data/test-00000-of-00001.parquet", rows)
    return rows


LAYOUTS = dict(zip(STANDARD, (video_mme, mvbench, mlvu, long_video_bench, video_detail_caption), strict=True))
