import os
import subprocess
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CODEC = Path("nuqcodec/codec")
CPU = Path("backends/cpu/nuqcodec_cpu")
INCLUDE = Path("nuqcodec/include")

# Encoded bytes must not depend on the compiler, so it may neither fuse nor reorder arithmetic.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]


class BuildExtensions(build_ext):
    def build_extensions(self) -> None:
        # GCC 12 gives the same stack slot to two live arrays of the inlined search. Clang has no such flag.
        flag = "-fstack-reuse=none"
        probe = [*self.compiler.compiler_so, flag, "-fsyntax-only", "-xc", os.devnull]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            self.compiler.compiler_so.append(flag)
        super().build_extensions()


def with_kernels(name: str, binding: Path, kernels: Path) -> Extension:
    return Extension(
        name,
        sources=[str(path) for path in [binding, *sorted(kernels.glob("*.c"))]],
        depends=[str(path) for path in sorted([*kernels.rglob("*.h"), *INCLUDE.rglob("*.h")])],
        include_dirs=[str(kernels), str(INCLUDE), numpy.get_include()],
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        libraries=["m"],
    )


extensions = [
    with_kernels("nuqcodec.codec._native", CODEC / "_native.pyx", CODEC / "src"),
    with_kernels("nuqcodec.codec._scaled_codes", CODEC / "_scaled_codes.pyx", CODEC / "scaled_codes"),
    with_kernels("nuqcodec_cpu._matmul", CPU / "_matmul.pyx", CPU / "kernels"),
    Extension("nuqcodec.core._dlpack", sources=["nuqcodec/core/_dlpack.pyx"], include_dirs=[numpy.get_include()]),
    Extension("nuqcodec.files._strings", sources=["nuqcodec/files/_strings.pyx"]),
    Extension("nuqcodec.files._mapping", sources=["nuqcodec/files/_mapping.pyx"]),
]

setup(
    ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}),
    options={"build_ext": {"parallel": os.cpu_count()}},
    cmdclass={"build_ext": BuildExtensions},
)
