"""Builds csrc/ as plain shared libraries that know nothing of Python or torch.

The attention kernels are built once for each instruction set, and the filter for llama.cpp's graphs once.
"""

import os
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
QUIET_HEADERS = ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 warns of its own AVX-512 headers
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", *QUIET_HEADERS]
AVX512_BF16 = [*AVX512, "-mavx512bf16"]


def instruction_sets() -> dict[str, list[str]]:
    if sysconfig.get_platform().endswith("x86_64"):
        sets = {"baseline": [], "avx2": AVX2, "avx512": AVX512, "avx512bf16": AVX512_BF16}
        return sets | {"amx": [*AVX512_BF16, "-DHFA_AMX"]} if sys.platform == "linux" else sets
    return {"baseline": []}


class BuildLibraries(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = [
    Extension(
        f"hf_attn_scores.backends.cpu.kernels_{name}",
        # A source of its own gives each build its own object file, so they can be compiled side by side.
        sources=[f"csrc/builds/{name}.cpp"],
        depends=[*glob("csrc/*.h"), "csrc/kernels.cpp"],
        extra_compile_args=FLAGS + flags,
        language="c++",
        optional=True,  # without a compiler the package still works, on its reference backend, and says so
    )
    for name, flags in instruction_sets().items()
]
graph_filter = Extension(
    "hf_attn_scores.llama_cpp.libgraph_filter",
    sources=["csrc/llama_cpp/graph_filter.cpp"],
    extra_compile_args=FLAGS,
    language="c++",
    optional=True,
)

if __name__ == "__main__":
    setup(
        ext_modules=[] if sys.platform == "win32" else [*kernels, graph_filter],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
    )
