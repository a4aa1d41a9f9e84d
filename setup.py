"""Builds the CPU kernels once for each instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

X86 = {"avx2": ["-mavx2", "-mfma", "-mf16c"], "avx512": ["-mavx512f", "-mfma", "-mf16c"]}
ARM = {"neon": []}
BUILDS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine().lower(), {})


class BuildApart(build_ext):
    """The builds share one source file, so each needs a folder of its own for the object file."""

    def build_extension(self, ext: Extension) -> None:
        shared = self.build_temp
        self.build_temp = str(Path(shared, ext.name))
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared


setup(
    cmdclass={"build_ext": BuildApart},
    ext_modules=[
        Extension(
            f"parallelvlm.kernels.cpu._{name}",
            sources=["kernels/cpu/kernels.c"],
            depends=sorted(map(str, Path("kernels/cpu").glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", *flags],
            py_limited_api=True,  # it is opened with ctypes, and uses nothing of Python's
            optional=True,  # without a compiler the package still installs, and PyTorch does the work
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
