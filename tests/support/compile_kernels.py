"""Compiles each Triton kernel as the engine launches it, with no card or driver, and prints what it needs.

python compile_kernels.py CAPABILITY DTYPE MODEL..., in a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from parallelvlm.kernels.gpu import DeltaLayout, launch
from parallelvlm.runtime.backends.triton_check import ExpertsShape, Shape, results

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
}
HYBRID = {"head_norms": True, "turned": 64, "is_gated": True, "norm_offset": 1.0}
SHAPES = {
    "qwen2.5-7b": Shape(28, 4, 128, 3584, False, quantized=(("int4", 32), ("int8", 3584), ("fp8", 128))),
    "smolvlm-500m": Shape(15, 5, 64, 960, False),
    "wide": Shape(64, 8, 128, 8192, True),
    "qwen3.5-27b": Shape(24, 4, 256, 5120, **HYBRID, delta=DeltaLayout(4, 16, 128, 48, 128)),
    "qwen3.5-35b-a3b": Shape(
        16,
        2,
        256,
        2048,
        **HYBRID,
        delta=DeltaLayout(4, 16, 128, 32, 128),
        experts=ExpertsShape(256, 8, 512, True, (("int4", 128),)),
    ),
}
capability, dtype, built = int(sys.argv[1]), getattr(torch, sys.argv[2]), {}


def type_of(value, path, attributes):
    if isinstance(value, tuple):
        return tuple(type_of(part, (*path, index), attributes) for index, part in enumerate(value))
    if isinstance(value, float):
        return "fp32"
    if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0:
        attributes[path] = [["tt.divisibility", 16]]
    return f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32"


def compile_only(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    if "DEPENDENT" in options:
        arguments = (*arguments, options.pop("DEPENDENT"))
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = type_of(value, (index,), attributes)
    if (name := f"{kernel.__name__} {constants}") in built:
        return
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    built[name] = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    wide_copies = re.search(r"cp\.async\.cg\.shared\.global.*0x10", compiled.asm["ptx"])
    built[name] |= {"shared": compiled.metadata.shared, "wide_copies": bool(wide_copies)}


triton.JITFunction.run, launch.capability = compile_only, lambda _: divmod(capability, 10)
for model in sys.argv[3:]:
    list(results(SHAPES[model], torch.device("cpu"), dtype, 4, 8))
print(json.dumps(built))
