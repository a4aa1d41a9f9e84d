"""The Triton kernels and the fixed-buffer passes: on the card if there is one, and else in the interpreter."""

import copy
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from parallelvlm import VideoSpecDecoder
from parallelvlm.drafting import Draft
from parallelvlm.drafting.block.graphed import GraphedBlockModel
from parallelvlm.drafting.block.model import Rejection
from parallelvlm.engine.batch import tree_of
from parallelvlm.kernels.plan import RowSpan, describe_cache, describe_pass
from parallelvlm.models.families import family_of
from parallelvlm.runtime import backends, ops
from parallelvlm.runtime.graphs import Replay
from parallelvlm.runtime.int4 import Int4Copy, Int4Linear
from parallelvlm.runtime.recurrence import Recurrence
from parallelvlm.runtime.rows import Rows
from parallelvlm.runtime.stack import Recorder, TextStack
from parallelvlm.runtime.state import SequenceState

from support import quantized, tiny
from support.drafters import random_checkpoint

pytest.importorskip("triton")
from triton.runtime.interpreter import GridExecutor

from parallelvlm.kernels import gpu
from parallelvlm.runtime.backends import triton_check
from parallelvlm.runtime.backends.triton import TritonStack
from parallelvlm.runtime.backends.triton_check import TOLERANCE, ExpertsShape, Shape
from parallelvlm.runtime.backends.triton_delta import PassTrace
from parallelvlm.runtime.backends.triton_mlp import ExpertKernels, ModuleMlp

pytestmark = pytest.mark.triton
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """Then a short cache gives each split several chunks, and the interpreter has few programs to run."""
    monkeypatch.setattr(sys.modules[gpu.attention.__module__], "MAX_SPLITS", 2)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(sys.modules[gpu.gated_delta.__module__], "COLUMNS", 16)


@pytest.fixture(autouse=True)
def one_launch_at_a_time(monkeypatch):
    """The interpreter keeps its grid in a global, and a drafter prefills on a thread of its own."""
    lock, launch = threading.Lock(), GridExecutor.__call__

    def locked(*arguments, **options):
        with lock:
            return launch(*arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", locked)


@pytest.fixture(scope="module")
def video():
    return tiny.decoded_video()


def attend(queries, cache, start, rows=None, slots=None, mask=None):
    plan = ops.to_device(describe_pass([RowSpan(rows or len(queries), start, 0, slots, mask)]), DEVICE)
    where = ops.to_device(describe_cache(cache, start + (rows or len(queries))), DEVICE)
    return gpu.attention(queries, plan, where, cache.shape[1], 0.1, slots is not None)


def after(stack, embeddings, by=None):
    """A state of `stack` that has these rows, as computed `by` any stack."""
    state = stack.new_state()
    (by or stack).forward(embeddings, [state.begin(len(embeddings))])
    state.commit()
    return state


def verify(stack, state, draft, tap=None):
    ids, mask = tree_of(draft, 4, stack.device)
    return stack.step(ids, [state.begin(len(ids), mask)], tap)


def some_layers(stock, layers):
    """The spec of a few layers of a copy of the model. A stack that is made from it skips the checks at load."""
    model = copy.deepcopy(stock.model).to(DEVICE)
    spec = family_of(model.config).decoder(model)
    return replace(spec, layers=[spec.layers[index] for index in layers])


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "rows", "context"),
    [
        (Shape(7, 1, 128, 3584, False), 1, 321),
        (Shape(6, 2, 64, 960, True), 5, 126),
        (Shape(3, 3, 16, 50, True), 2, 0),
        (Shape(1, 1, 32, 1025, False), 64, 1),
        pytest.param(Shape(1, 1, 16, 16, False, delta=gpu.DeltaLayout(4, 1, 16, 1, 16)), 64, 1, marks=pytest.mark.slow),
        (
            Shape(2, 1, 256, 40, True, 64, True, 1.0, gpu.DeltaLayout(4, 1, 16, 3, 32), ExpertsShape(6, 3, 40, True)),
            3,
            70,
        ),
        (Shape(7, 1, 64, 16, False), 11, 128),
    ],
)
def test_every_kernel_gives_its_references_numbers(shape, rows, context, dtype):
    errors = triton_check.errors(shape, DEVICE, dtype, rows, context)
    kernels = {
        "add_rms_norm",
        "swiglu",
        "uv_scores",
        "rope_and_cache",
        "attention",
        "pruned attention",
        "batched attention",
        "keep_path",
    }
    if shape.delta:
        kernels |= {"gated_delta", "replay_path", "gated_norm", "gated_delta_chain"}
    if shape.experts:
        kernels |= {"route", "experts", "mix_experts"}
    assert errors.keys() == kernels | (set() if dtype == torch.float32 else {"linear", "gated_linear"})
    assert max(errors.values()) <= TOLERANCE[dtype]


def test_a_block_sees_itself_both_ways():
    queries, cache = random(16, 3, 64), random(2, 1, 150, 64)
    wanted = (queries @ cache[0, 0, :136].T * 0.1).softmax(-1) @ cache[1, 0, :136]
    torch.testing.assert_close(attend(queries, cache, 120, mask=torch.ones(16, 16, dtype=torch.bool)), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_bits_do_not_depend_on_the_rows_beside_it(dtype, monkeypatch):
    # The interpreter's product is BLAS's, which unlike a card's rounds by a row's place in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype)))
    queries, cache = random(10, 7, 64, dtype=dtype), random(2, 1, 270, 64, dtype=dtype)
    alone = [attend(queries[row : row + 1], cache, 251 + row) for row in range(10)]
    assert torch.equal(attend(queries, cache, 251), torch.cat(alone))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_nor_do_those_of_its_products(dtype, monkeypatch):
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype)))
    x, weights = random(16, 600, dtype=dtype) / 24, random(2, 40, 600, dtype=dtype)
    for product in (
        lambda rows: gpu.linear(rows, weights.unbind()),
        lambda rows: gpu.gated_linear(rows, weights.unbind()),
    ):
        assert torch.equal(product(x)[:3], torch.cat([product(row[None]) for row in x[:3]]))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_nor_do_those_of_a_recurrent_layer_or_of_its_state(dtype):
    shape = gpu.DeltaLayout(4, 1, 32, 2, 16)
    weights = (random(4, shape.channels), random(2).exp() / 9, random(2))
    projected = random(6, shape.channels + 4, dtype=dtype)

    def run(before, rows, mask, path):
        trace, own = PassTrace(shape, dtype, [before], len(rows)), projected[rows].tensor_split([-4, -2], 1)
        plan, table = describe_pass([RowSpan(len(rows), 0, mask=mask)]).to(DEVICE), torch.tensor(trace.table).to(DEVICE)
        gpu.convolve(shape, own, weights, plan, table, tree=True)
        return gpu.gated_delta(shape, plan, table, own[0]), trace.after(path)[0]

    path, state = [0, 2, 3, 5], Recurrence(random(2, 32, 16), random(3, shape.channels, dtype=dtype))
    in_tree, committed = run(state, [*range(6)], Draft([0] * 5, [0, 0, 2, 1, 3]).mask(), path)
    for row in path:
        alone, state = run(state, [row], None, [0])
        assert torch.equal(alone[0], in_tree[row])
    assert all(map(torch.equal, state, committed))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_experts_are_read_only_if_chosen_and_serve_any_number_of_rows(dtype):
    """Twenty rows choose the last expert, whose weights are more than two billion elements in. One is padding."""
    count, x = 2**22 + 3, random(21, 32, dtype=dtype)
    gate_up, down = (torch.empty(count, 32, inputs, dtype=dtype, device=DEVICE) for inputs in (32, 16))
    gate_up[:9], down[:9] = torch.nan, torch.nan
    for expert in (1, 2, count - 1):
        gate_up[expert], down[expert] = (random(32 + expert % 5, inputs, dtype=dtype)[:32] / 5 for inputs in (32, 16))
    choices = torch.tensor([[1, count - 1], [count - 1, 2]] * 10 + [[-1, -1]], dtype=torch.int32, device=DEVICE)
    ours, wanted = (
        gpu.experts(x, choices, [*gate_up.chunk(2, 1), down])[:20],
        ops.experts(x[:20], choices[:20], gate_up, down),
    )
    assert (ours - wanted).abs().max() <= TOLERANCE[dtype] * wanted.abs().max()


def test_a_row_of_nan_chooses_experts_that_exist_and_a_padding_row_chooses_none():
    scores = torch.tensor([[torch.nan] * 5, [1.0, 3.0, 3.0, -torch.inf, 3.0], [0.0] * 5], device=DEVICE)
    choices, _ = gpu.route(scores, 2, describe_pass([RowSpan(1, 0), RowSpan(1, 0), RowSpan(0, 0)]).to(DEVICE))
    assert choices.tolist() == [[0, 1], [1, 2], [-1, -1]]


def test_padding_rows_and_unwritten_slots_are_never_touched():
    cache = torch.full((2, 1, 80, 16), torch.nan, device=DEVICE)
    cache[:, :, :70] = random(2, 1, 70, 16)
    plan, where = (ops.to_device(part, DEVICE) for part in (describe_pass([RowSpan(3, 70)]), describe_cache(cache, 73)))
    heads, angles = [random(8, count, 16) for count in (3, 1, 1)], random(8, 16)
    mixed = attend(gpu.rope_and_cache(*heads, angles.cos(), angles.sin(), plan, where), cache, 70, rows=3)
    assert (cache.isnan().all(3).all(0)[0].tolist(), bool(mixed.isfinite().all())) == ([False] * 73 + [True] * 7, True)
    with pytest.raises(ValueError, match="do not fit"):
        describe_cache(cache, 81)


def test_a_cache_of_more_than_two_billion_elements():
    """Only the pages that are touched take memory on a CPU."""
    capacity = 2**22 + 5
    large = torch.empty(2, 4, capacity, 128, dtype=torch.float16, device=DEVICE)
    small, start = random(2, 4, 42, 128, dtype=torch.float16), capacity - 2
    slots = torch.cat([torch.arange(20), torch.arange(capacity - 22, capacity)]).to(DEVICE)
    large[:, :, slots] = small
    heads, angles = (
        [random(2, count, 128, dtype=torch.float16) for count in (12, 4, 4)],
        random(2, 64).half().repeat(1, 2),
    )
    plan, where = (
        ops.to_device(part, DEVICE) for part in (describe_pass([RowSpan(2, start)]), describe_cache(large, capacity))
    )
    queries = gpu.rope_and_cache(*heads, angles.cos(), angles.sin(), plan, where)
    ops.rope_and_cache(*heads, angles.cos(), angles.sin(), 40, small)
    torch.testing.assert_close(large[:, :, slots], small, atol=1e-2, rtol=0)
    assert torch.equal(attend(queries, large, start, slots=slots), attend(queries, large[:, :, slots], 40))
    assert torch.equal(attend(queries, large, 18), attend(queries, small, 18))


@pytest.mark.parametrize(
    ("capability", "dtype", "models"),
    [
        (75, "float16", "qwen2.5-7b qwen3.5-35b-a3b"),
        (80, "bfloat16", "qwen2.5-7b smolvlm-500m qwen3.5-35b-a3b"),
        (89, "bfloat16", "qwen2.5-7b qwen3.5-35b-a3b"),
        (90, "bfloat16", "qwen2.5-7b smolvlm-500m wide qwen3.5-27b qwen3.5-35b-a3b"),
        (80, "float32", "qwen2.5-7b qwen3.5-35b-a3b"),
    ],
)
@pytest.mark.slow
def test_every_kernel_compiles_with_no_spills(capability, dtype, models):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])  # a GPU machine runs this from a bare checkout
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support/compile_kernels.py",
        str(capability),
        dtype,
        *models.split(),
    ]
    built = json.loads(subprocess.check_output(command, env=environment))
    kernels = {"_attend", "_merge", "_rope_and_cache", "_add_rms_norm", "_swiglu", "_uv_scores", "_keep_path"}
    kernels |= {"_convolve", "_gated_delta", "_gated_delta_chain", "_replay_path", "_gated_norm"}
    kernels |= {"_route", "_expert_linear", "_mix_experts"}
    products = set() if dtype == "float32" or capability < 80 else {"_linear", "_gated_linear"}
    assert {name.split()[0] for name in built} == kernels | products
    for name, needs in built.items():
        assert needs["STACK"] == needs["LOCAL"] == 0 or dtype == "float32", name
        assert needs["shared"] <= {75: 64, 90: 227}.get(capability, 99) * 1024, "sm_86 and sm_89 have 99 kB"
        streaming = ("_attend", "_expert_linear", "_gated_delta_chain", *products)
        if capability >= 80 and name.startswith(streaming):  # older cards have no such copies
            assert needs["wide_copies"], "it must read 16 bytes at a time"


@pytest.fixture
def load(monkeypatch):
    def on(kernels, folder, dtype="float32"):
        monkeypatch.setenv("PARALLELVLM_KERNELS", kernels)
        decoder = VideoSpecDecoder.from_pretrained(folder, "none", device=DEVICE, dtype=dtype)
        assert decoder._engine.target.stack.backend == kernels
        return decoder

    monkeypatch.setattr("parallelvlm.drafting.registry.time_passes", lambda *_: {1: 1.0, 64: 1.0})
    return on


@pytest.mark.families(*tiny.LLAMA_SHAPED, "qwen3_5")
@pytest.mark.slow
def test_a_whole_speculative_decode_gives_the_references_tokens(load, stock, video, family, tmp_path):
    options = {"num_frames": 2, "max_new_tokens": 8, "min_new_tokens": 8}
    wanted = load("pytorch", stock.folder).generate(video, "Why?", **options).token_ids
    decoder = load("triton", stock.folder)
    random_checkpoint(decoder).save(tmp_path)
    drafter, model = {
        "smolvlm": ("block", tmp_path),
        "llava": ("small", stock.folder),
        "qwen3": ("quantized", None),
        "qwen3_5": ("quantized", None),
    }.get(family, ("self", None))
    drafting = decoder.with_drafter(drafter, model, keep_ratio=0.9, draft_size=3, schedule="sequential")
    answer = drafting.generate(video, "Why?", **options)
    assert answer.token_ids == wanted
    assert answer.stats.drafted_tokens > 3
    assert answer.stats.accepted_tokens > 0 or drafter == "block"


def test_one_set_of_buffers_serves_every_cache_length_and_mask(load, llava):
    stacks = [load(kernels, llava)._engine.target.stack for kernels in ("triton", "pytorch")]
    for length, draft in [(5, Draft([7, 8], [0, 0])), (70, Draft.chain([9, 8, 7])), (3, Draft([1, 2, 3], [0, 0, 1]))]:
        results = []
        for stack in stacks:
            state, recorder = after(stack, random(length, 48), by=stacks[1]), Recorder([0, 2])
            logits = verify(stack, state, draft, recorder)
            state.commit()
            results.append((logits, recorder.states(), state.snapshot().buffers))
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    assert len(stacks[0].passes[False, (0, 2)]._buffers) == 1


@pytest.mark.families("qwen3_5_moe")
def test_hybrid_requests_share_a_pass_and_each_commits_in_one_launch(stock, monkeypatch):
    stacks, results = [kind(some_layers(stock, [1, 2, 3])) for kind in (TritonStack, TextStack)], []
    launches, replay_path = [], gpu.replay_path
    monkeypatch.setattr(gpu, "replay_path", lambda *arguments: launches.append(1) or replay_path(*arguments))
    for stack in stacks:
        states = [after(stack, random(length, 48), by=stacks[1]) for length in (9, 2)]
        earlier = states[0].snapshot().checkpoints[9]
        kept = copy.deepcopy(earlier)
        states[1].mark(3)
        segments = [states[0].begin(4, Draft([1, 2, 3], [0, 0, 2]).mask()), states[1].begin(2)]
        logits = stack.step([4, 1, 2, 3, 5, 6], segments)
        states[0].commit([0, 2, 3]), states[1].commit()
        torch.testing.assert_close(earlier, kept, atol=0, rtol=0)
        results.append((logits, [(each.buffers, each.checkpoints) for each in map(SequenceState.snapshot, states)]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert (len(launches), list(results[0][1][1][1])) == (3, [3, 4])


@pytest.mark.families("qwen3_5_moe")
def test_a_recurrent_layers_prefill_keeps_the_marked_states(stock):
    results = []
    for stack in (kind(some_layers(stock, [0])) for kind in (TritonStack, TextStack)):
        state = stack.new_state()
        state.mark(2), state.mark(50)
        segment, layer, x = state.begin(65), stack.layers[0], random(65, 48)
        rows = Rows(x, x, [segment])
        out = layer.kernels(x, rows, 0) if stack.backend == "triton" else layer.mixer(x[None], rows, 0)[0]
        results.append((out, segment.scans[0].accept(), segment.scans[0].checkpoints))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert list(results[0][2]) == [2, 50]


@pytest.mark.families("qwen3_moe")
def test_experts_that_have_no_kernel_run_as_themselves_and_stop_the_graphs(stock, monkeypatch):
    monkeypatch.setattr("parallelvlm.runtime.backends.triton.can_capture", lambda _: True)
    spec = some_layers(stock, [2, 3])
    assert TritonStack(spec)._capture
    down = spec.layers[0].mlp.routed.down_proj
    down.data = down.data.mT.contiguous().mT
    stacks = [TritonStack(spec), TextStack(spec)]
    assert ([type(layer.mlp) for layer in stacks[0].layers], stacks[0]._capture) == ([ModuleMlp, ExpertKernels], False)
    torch.testing.assert_close(*(verify(stack, stack.new_state(), Draft()) for stack in stacks), atol=1e-4, rtol=1e-3)


@pytest.mark.families("qwen3_5")
def test_the_4_bit_copy_keeps_strengths_and_time_steps_exact(stock):
    spec = some_layers(stock, [1, 2])
    copies = [Int4Copy(kind(spec)) for kind in (TritonStack, TextStack)]
    for each in copies:
        each.advance()
    rounded, own = copies[0].stack.spec.layers[0].mixer, spec.layers[0].mixer
    assert [part for part in rounded.projections if type(part) is not Int4Linear] == [own.strength, own.time_step]
    logits = (verify(each.stack, each.stack.new_state(), Draft()) for each in copies)
    torch.testing.assert_close(*logits, atol=0.1 if DEVICE.type == "cuda" else 1e-4, rtol=1e-3)  # there in bfloat16


@pytest.mark.families("qwen2_5", "qwen3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow))
def test_in_16_bits_a_pass_runs_on_the_fused_products_and_keeps_its_path(load, stock, monkeypatch):
    stacks, results = (
        [load(kernels, stock.folder, "float16")._engine.target.stack for kernels in ("triton", "pytorch")],
        [],
    )
    calls, product = [], gpu.gated_linear
    monkeypatch.setattr(gpu, "gated_linear", lambda *arguments: calls.append(1) or product(*arguments))
    for stack in stacks:
        state = after(stack, random(9, 48).half(), by=stacks[1])
        logits = verify(stack, state, Draft([1, 2, 3, 5], [0, 0, 2, 3]))
        state.commit([0, 2, 3, 4])
        results.append((logits, state.snapshot().buffers))
    torch.testing.assert_close(*results, atol=0.08, rtol=0.02)
    assert calls


@pytest.mark.parametrize("format", ["awq", "gptq", "gptq8", "fp8"])
def test_the_products_dequantise_a_checkpoints_weights_as_they_load_them(
    load, checkpoint, format, tmp_path, monkeypatch
):
    narrow, wide = quantized.save(checkpoint("qwen2_5", layers=1), tmp_path, format)
    ours, twin = (load(*each, "float16")._engine.target.stack for each in (("triton", narrow), ("pytorch", wide)))
    monkeypatch.setattr("parallelvlm.kernels.quantized.QuantizedWeight.dequantized", None)
    for rows in (3, 20):
        logits = [stack.step(range(rows), [stack.new_state().begin(rows)]) for stack in (ours, twin)]
        torch.testing.assert_close(*logits, atol=0.04, rtol=0.02)


@pytest.mark.parametrize("format", ["awq", "fp8"])
def test_quantised_experts_run_on_the_kernels(load, checkpoint, format, tmp_path, monkeypatch):
    narrow, wide = quantized.save(checkpoint("qwen3_moe", layers=1), tmp_path, format)
    ours, twin = (load(*each, "float16")._engine.target.stack for each in (("triton", narrow), ("pytorch", wide)))
    monkeypatch.setattr("parallelvlm.kernels.quantized.QuantizedWeight.dequantized", None)
    logits = [stack.step(range(3), [stack.new_state().begin(3)]) for stack in (ours, twin)]
    torch.testing.assert_close(*logits, atol=0.04, rtol=0.02)


def test_autocast_cannot_change_the_type_that_the_cache_is_read_as(load, llava):
    stack, logits = load("triton", llava)._engine.target.stack, []
    for enabled in (False, True):
        with torch.autocast(DEVICE.type, torch.float16, enabled=enabled):
            state = after(stack, random(8, 48))
        logits.append(verify(stack, state, Draft()))
    torch.testing.assert_close(*logits, atol=0.1, rtol=0)


@pytest.mark.parametrize("rejected", [0, 2, 9])
def test_the_block_drafter_on_fixed_buffers_drafts_the_same(load, llava, rejected):
    decoders = [load(kernels, llava) for kernels in ("triton", "pytorch")]
    models = [random_checkpoint(decoders[1]).model(decoder._engine.target.stack) for decoder in decoders]
    assert [type(model) is GraphedBlockModel for model in models] == [True, False]
    rejection = Rejection(torch.tensor([3]), random(1, rejected, 96), torch.ones(1, rejected, dtype=torch.bool))
    memories = [[], []]
    for rows in (253, 3, 3):
        memories = [model.remember(memory, random(rows, 96)) for model, memory in zip(models, memories, strict=True)]
        ours, wanted = (
            model.draft(memory, 7, 9, rejection if rejected else None)
            for model, memory in zip(models, memories, strict=True)
        )
        assert (ours.tokens, ours.chances) == (wanted.tokens, pytest.approx(wanted.chances, rel=1e-2))


@pytest.mark.parametrize("fault", ["wrong", "nan", "compile"])
def test_a_faulty_kernel_warns_and_leaves_the_reference(llava, video, monkeypatch, fault):
    def faulty(gate, up):
        if fault == "compile":
            raise RuntimeError("ptxas failed")
        return gate * up * (torch.nan if fault == "nan" else 1)

    monkeypatch.setenv("PARALLELVLM_KERNELS", "triton")
    monkeypatch.setattr(gpu, "swiglu", faulty)
    triton_check.check.cache_clear(), backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="ptxas failed" if fault == "compile" else "swiglu is off"):
        decoder = VideoSpecDecoder.from_pretrained(llava, "none", device=DEVICE, dtype="float32")
    answer = decoder.generate(video, "Why?", max_new_tokens=5)
    wanted = tiny.load_stock(llava).answer(video, "Why?", max_new_tokens=5)
    assert (answer.stats.backend, answer.token_ids) == ("pytorch", wanted)


@pytest.mark.parametrize("capture", ["good", "wrong", "fails"])
def test_a_graph_is_kept_only_if_it_replays_rightly(monkeypatch, capture):
    """A stand-in for the driver: its graph rewrites fixed outputs from fixed inputs."""
    calls = []

    def record(self, inputs):
        if capture == "fails":
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = [torch.empty_like(inputs[0])]
        return SimpleNamespace(replay=lambda: outputs[0].copy_(inputs[0] * (2 if capture == "good" else 3))), outputs

    monkeypatch.setattr(Replay, "_record", record)
    replay = Replay(lambda x: calls.append(x) or [2 * x], torch.device("cpu"), capture=True)
    with pytest.warns(RuntimeWarning, match="running eagerly") if capture != "good" else torch.inference_mode():
        results = [replay(torch.tensor([value]))[0] for value in (1.0, 2.0, 3.0)]
    assert (torch.cat(results).tolist(), len(calls)) == ([2, 4, 6], 1 if capture == "good" else 4)
