"""Each CPU kernel against its PyTorch reference, for every instruction set that this machine runs."""

import os
import platform
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu, linear, scaled_dot_product_attention, silu
from transformers import Qwen2Config, Qwen2Model, Qwen3Config, Qwen3Model

from parallelvlm import VideoSpecDecoder
from parallelvlm.kernels.cpu import CpuBackend, PackedMatrix, library
from parallelvlm.kernels.cpu.matrix import FORMATS
from parallelvlm.kernels.quantized import QuantizedWeight, pack_nibbles
from parallelvlm.models.families import Family, qwen3_vl
from parallelvlm.runtime import ops
from parallelvlm.runtime.backends.cpu import PackedStack
from parallelvlm.runtime.packing import Packer
from parallelvlm.runtime.stack import TextStack
from parallelvlm.runtime.state import Snapshot

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=library.instruction_sets())
def backend(request):
    return CpuBackend(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(
    rows=st.integers(1, 30) | st.just(700),
    outputs=st.integers(1, 70) | st.just(530),
    inputs=st.integers(1, 70) | st.just(1100),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    biased=st.booleans(),
    finish=st.sampled_from(["store", "gelu", "swiglu"]),
)
def test_linear(backend, rows, outputs, inputs, dtype, biased, finish):
    torch.manual_seed(0)
    weights = [(torch.randn(outputs, inputs) / inputs**0.5).to(dtype).float() for _ in range(2)]
    biases, x = [torch.randn(outputs) if biased else None, None], torch.randn(rows, inputs) * 3
    first, second = (linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))
    both = torch.cat([first, second], 1)
    wanted = {"store": both, "gelu": gelu(both, approximate="tanh"), "swiglu": silu(first) * second}[finish]
    packed = PackedMatrix(backend, weights, biases, gated=finish == "swiglu")
    torch.testing.assert_close(packed(x, gelu_tanh=finish == "gelu"), wanted, atol=1e-4, rtol=1e-4)
    as_stored = PackedMatrix(backend, [weight.to(dtype) for weight in weights], biases, gated=finish == "swiglu")
    assert torch.equal(as_stored(x), packed(x))


@pytest.mark.parametrize(
    ("odd_one", "dtype"), [(1.5, torch.bfloat16), (1 + 2**-10, torch.float16), (1 + 2**-20, torch.float32)]
)
def test_packing_changes_no_weight(backend, odd_one, dtype):
    weight = torch.randint(-100, 100, (45, 37)) / 64
    weight[-1, -1] = odd_one
    packed = PackedMatrix(backend, weight.split(20), [None] * 3)
    assert FORMATS[packed.struct.format] == dtype
    assert torch.equal(packed(torch.eye(37)), weight.T)


@settings(max_examples=60)
@given(
    rows=st.integers(1, 30) | st.just(700),
    outputs=st.integers(1, 70) | st.just(1070),
    inputs=st.integers(1, 140) | st.just(1100),
    bits=st.sampled_from([4, 8]),
    gated=st.booleans(),
)
def test_a_rounded_matrix_multiplies_by_its_own_values_whatever_the_rows(backend, rows, outputs, inputs, bits, gated):
    torch.manual_seed(0)
    weights, biases = torch.randn(2, outputs, inputs) / inputs**0.5, [torch.randn(outputs), None]
    values = [PackedMatrix(backend, [each], [None]).rounded(backend, bits)(torch.eye(inputs)).T for each in weights]
    assert (torch.stack(values) - weights).abs().max() <= 2.6 * weights.abs().max() / 2**bits * (
        1 if bits == 4 else 0.4
    )
    x, packed = torch.randn(rows, inputs), PackedMatrix(backend, list(weights), biases, gated).rounded(backend, bits)
    first, second = (linear(x, weight, bias) for weight, bias in zip(values, biases, strict=True))
    wanted = silu(first) * second if gated else torch.cat([first, second], 1)
    torch.testing.assert_close(got := packed(x), wanted, atol=1e-4, rtol=1e-4)
    for count in (1, 2, 5):
        assert torch.equal(packed(x[:count]), got[:count])


@settings(max_examples=100)
@given(
    rows=st.integers(1, 30),
    outputs=st.integers(1, 70) | st.just(530),
    inputs=st.integers(1, 300),
    kind=st.sampled_from(["int4", "int8", "fp8"]),
    group=st.sampled_from([16, 32, 64, 96, 128, None]),
    scale_type=st.sampled_from([torch.float32, torch.float16]),
    reorders=st.booleans(),
    gated=st.booleans(),
)
def test_a_checkpoints_levels_are_multiplied_as_they_are(
    backend, rows, outputs, inputs, kind, group, scale_type, reorders, gated
):
    torch.manual_seed(0)
    group, top = group or inputs, 16 if kind == "int4" else 256
    levels, zeros = (
        torch.randint(top, (2, outputs, count), dtype=torch.uint8) for count in (inputs, -(-inputs // group))
    )
    levels = pack_nibbles(levels) if kind == "int4" else levels - (levels % 128 == 127).byte()  # FP8's NaN
    scales = ((torch.rand(zeros.shape) + 0.5) / top / inputs**0.5).to(scale_type)
    order = torch.randperm(inputs).int() if reorders else None
    both = QuantizedWeight(kind, inputs, group, levels, scales, None if kind == "fp8" else zeros, order)
    x, packed = torch.randn(rows, inputs), PackedMatrix(backend, [both[0], both[1]], [None, None], gated)
    first, second = (linear(x, both[each].dequantized()) for each in range(2))
    torch.testing.assert_close(
        got := packed(x), silu(first) * second if gated else torch.cat([first, second], 1), atol=2e-5, rtol=1e-4
    )
    assert all(torch.equal(packed(x[:count]), got[:count]) for count in (1, 2, 5))
    assert packed.has_groups == (group != 16 or inputs <= 16)
    assert (packed.rounded(backend, 8)(x) - got).abs().max() < 0.1 * (1 + got.abs().max())


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.077)])
def test_rounding_errs_little_at_any_scale_and_keeps_zeros(backend, bits, error):
    torch.manual_seed(0)
    weight = torch.randn(64, 256) * torch.logspace(-6, 0, 64)[:, None]
    weight[5] = 0
    rounded = PackedMatrix(backend, [weight], [None]).rounded(backend, bits)
    values = rounded(torch.eye(256)).T
    assert ((values - weight).norm(dim=1) / weight.norm(dim=1))[6:].mean() < error
    assert (values[5].abs().max() < 1e-9, rounded.nbytes) == (True, weight.numel() * (bits + 0.5) / 8)


@pytest.mark.parametrize(("group", "size"), [(3, 64), (1, 128), (7, 128), (2, 256), (3, 72)])
def test_attention_over_many_keys_is_the_same_for_any_rows_and_threads(backend, threads, group, size):
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(3 * group, 100, size), torch.randn(2, 3, 700, size)
    whole = backend.attention(queries, keys, values, 0.2)
    spread = (each.repeat_interleave(group, 0) for each in (keys, values))
    wanted = torch.nn.functional.scaled_dot_product_attention(queries, *spread, scale=0.2)
    torch.testing.assert_close(whole, wanted.transpose(0, 1), atol=1e-4, rtol=1e-4)
    for count in (1, 2, 5):
        threads(count)
        assert all(
            torch.equal(backend.attention(queries[:, :rows], keys, values, 0.2), whole[:rows]) for rows in (1, 2, 4, 9)
        )


def test_activations_survive_extreme_inputs(backend):
    x = torch.tensor([[-1e4], [-100.0], [-20.0], [0.0], [20.0], [100.0], [1e4]])
    one = torch.ones(1, 1)
    torch.testing.assert_close(PackedMatrix(backend, [one], [None])(x, gelu_tanh=True), gelu(x, approximate="tanh"))
    torch.testing.assert_close(PackedMatrix(backend, [one, one], [None] * 2, gated=True)(x), silu(x) * x)


@settings(max_examples=30)
@given(st.integers(1, 200), st.integers(1, 300), st.sampled_from([8, 64, 72, 80, 128]), st.sampled_from([1, 3]))
def test_unmasked_attention(backend, rows, keys, size, group):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(count, heads, size).transpose(0, 1) for count, heads in [(rows, 2 * group), *[(keys, 2)] * 2]
    )
    wanted = scaled_dot_product_attention(q, k, v, scale=0.4, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(backend.attention(q, k, v, 0.4), wanted, atol=2e-5, rtol=1e-4)


def stacks(backend, kind, group=3, size=24):
    """The reference and the fused stack, over the same weights."""
    torch.manual_seed(0)
    shape = {"hidden_size": 50, "intermediate_size": 77, "num_hidden_layers": 2, "head_dim": size, "vocab_size": 9}
    shape |= {"num_attention_heads": 2 * group, "num_key_value_heads": 2}
    model = Qwen2Model(Qwen2Config(**shape)) if kind == "biases" else Qwen3Model(Qwen3Config(**shape))
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.15 + (weight.ndim == 1)
    model.config.image_token_id, model.config.vision_config = 0, SimpleNamespace(temporal_patch_size=2)
    family = (Family if kind == "biases" else qwen3_vl.Qwen3Vl)(model.config)
    spec = replace(family.decoder(SimpleNamespace(get_decoder=lambda: model, lm_head=torch.nn.Linear(50, 9))), axes=1)
    return TextStack(spec), PackedStack(spec, Packer(backend, model, frees_weights=False))


def random_snapshot(stack, rows, length=None):
    buffers = [torch.randn(2, 2, rows, layer.mixer.spec.head_size) for layer in stack.layers]
    return Snapshot(length or rows, buffers, rows)


def random_mask(rows):
    return (torch.rand(rows, rows) < 0.5).tril() | torch.eye(rows, dtype=torch.bool)


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["biases", "head norms"]),
    shape=st.sampled_from([(1, 8), (3, 64), (7, 128), (2, 24)]),
    context=st.sampled_from([1, 120, 127, 128, 300]),
    rows=st.integers(1, 50),
    is_tree=st.booleans(),
    indexed=st.booleans(),
)
def test_decoder_layer(backend, kind, shape, context, rows, is_tree, indexed):
    results = []
    for stack in stacks(backend, kind, *shape):
        torch.manual_seed(1)
        state = stack.new_state(random_snapshot(stack, context), shift=900)
        state = state.scratch(rows, torch.arange(0, context, 2)) if indexed else state
        segment = state.begin(rows, random_mask(rows) if is_tree else None)
        hidden = stack.forward(torch.randn(rows, 50), [segment])
        results.append((hidden, segment.read(1)[1][:, :, -rows:]))
    assert stack.backend == backend.instruction_set
    torch.testing.assert_close(*results, atol=5e-4, rtol=1e-3)


def test_a_row_does_not_depend_on_its_company_or_the_threads(backend, threads):
    stack, x = stacks(backend, "head norms")[1], torch.randn(300, 50)

    def in_passes_of(rows, thread_count):
        threads(thread_count)
        state, outputs = stack.new_state(), []
        for part in x.split(rows):
            outputs.append(stack.forward(part, [state.begin(len(part))]))
            state.commit()
        return torch.cat(outputs)

    whole = in_passes_of(300, 2)
    for rows, thread_count in [(1, 1), (5, 2), (13, 5), (300, 3)]:
        assert torch.equal(in_passes_of(rows, thread_count), whole)


@settings(max_examples=25)
@given(
    shared=st.sampled_from([0, 100, 128, 300]),
    requests=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 140), st.integers(1, 7), st.booleans()), min_size=1, max_size=6
    ),
    thread_count=st.sampled_from([1, 2, 9]),
)
def test_a_request_gets_the_same_bits_in_a_batch_and_on_a_prefix(backend, shared, requests, thread_count):
    """Each request is on one of two prefixes, with some rows of its own, and a tree or a chain to verify."""
    reference, stack = stacks(backend, "head norms")
    videos, segments, wholes = [random_snapshot(stack, shared) for _ in range(2)], [], []
    for video, own, rows, is_tree in requests:
        tail, mask = random_snapshot(stack, own, shared + own), random_mask(rows) if is_tree else None
        sharing, whole = (stack.new_state(videos[video], shift=own % 7) for _ in range(2))
        sharing.restore(tail, tail.length), whole.restore(tail, tail.length)
        whole.unshare(rows)
        segments.append(sharing.begin(rows, mask)), wholes.append(whole.begin(rows, mask))
    counts = [rows for _, _, rows, _ in requests]
    x = torch.randn(sum(counts), 50)

    alone = torch.cat([stack.forward(own, [whole]) for own, whole in zip(x.split(counts), wholes, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: thread_count)
        assert torch.equal(stack.forward(x, segments), alone)
    torch.testing.assert_close(reference.forward(x, segments), alone, atol=5e-4, rtol=1e-3)


def test_rows_past_the_end_of_the_cache_are_refused(backend):
    stack = stacks(backend, "biases")[1]
    segment = replace(stack.new_state().begin(5), own=random_snapshot(stack, 4).buffers)
    with pytest.raises(ValueError, match="do not fit"):
        stack.forward(torch.randn(5, 50), [segment])


@pytest.mark.parametrize("earlier", [0, 10])
def test_reference_prefill_allocates_nothing_quadratic(earlier):
    def largest_allocation(rows):
        q, k = torch.randn(4, rows, 16), torch.randn(2, rows + earlier, 16)
        with torch.profiler.profile(profile_memory=True) as profile:
            ops.attention(q, k, k, 1.0)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(4096) < 5 * largest_allocation(1024)


def test_without_the_kernels_the_reference_runs_and_says_so_once(smol, video, monkeypatch):
    wanted = VideoSpecDecoder.from_pretrained(smol, device="cpu").generate(video, "Why?", max_new_tokens=8)
    monkeypatch.setattr(library, "EXTENSION_SUFFIXES", [".absent"])
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        answer = VideoSpecDecoder.from_pretrained(smol, "small", smol, device="cpu").generate(
            video, "Why?", max_new_tokens=8
        )
    assert (answer.token_ids, answer.stats.backend) == (wanted.token_ids, "pytorch")
    assert sum("not compiled" in str(warning.message) for warning in caught) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86 levels")
def test_a_build_that_the_cpu_lacks_is_never_loaded():
    code = "from parallelvlm.kernels.cpu import CpuBackend as B; print(B().instruction_set); B('avx512')"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "avx2\n"
    assert "does not have avx512" in done.stderr


@pytest.mark.parametrize(
    ("compiler", "flags", "emulator"),
    [
        ("aarch64-linux-gnu-gcc", [], ["qemu-aarch64", "-cpu", "cortex-a53"]),
        ("x86_64-linux-gnu-gcc", ["-mavx2", "-mfma", "-mf16c"], ["qemu-x86_64", "-cpu", "Haswell"]),
    ],
    ids=["neon", "avx2"],
)
@pytest.mark.slow
def test_on_the_oldest_cpu_of_a_kind_under_emulation(compiler, flags, emulator, tmp_path):
    if not (shutil.which(compiler) and shutil.which(emulator[0])):
        pytest.skip(f"needs {compiler} and {emulator[0]}")
    sources = [ROOT / "tests/kernels/kernel_check.c", f"-I{ROOT}/kernels/cpu"]
    subprocess.run(
        [compiler, "-O2", "-ffp-contract=off", "-static", *flags, *sources, "-lm", "-o", tmp_path / "check"], check=True
    )
    assert subprocess.run([*emulator, tmp_path / "check"], capture_output=True, text=True).stdout == "ok\n"
