"""Tests the format traits in Python and in C, and the compile-time checks of a format descriptor."""

import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from processes import run_command

COMPILERS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"requires {name}"))
    for name in ("gcc", "clang")
]
CPU_KERNEL_DIRECTORY = Path(__file__).parents[2] / "backends/cpu/nuqcodec_cpu/kernels"


def is_accepted(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("format", nq.formats())
def test_traits_predict_what_encode_accepts(format):
    weights = np.ones((2, 256), np.float32)
    assert is_accepted(nq.encode, weights[:, :99], format) == format.is_flat == (format in ("NUQ", "SFP"))
    assert is_accepted(nq.encode, weights, format, scale=2.0) == format.has_tensor_scale
    assert is_accepted(nq.encode, weights, format, hessian=np.eye(256)) != format.for_activations


@pytest.mark.parametrize("format", [format for format in nq.formats() if math.isfinite(format.max_magnitude)])
def test_max_magnitude_is_largest_representable_value(format):
    weights = np.full(256, format.max_magnitude, np.float32)
    np.testing.assert_array_equal(nq.decode(nq.encode(weights, format, scale=1.0)), weights)
    with pytest.raises(nq.EncodeError, match=r"up to 1\.875"):
        nq.encode(1.1 * weights, format, scale=1.0)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_c_descriptors_match_python_formats(compiler, tmp_path):
    source = r"""
        #include <stdio.h>
        #include "nuqcodec/formats/format.h"
        #define PRINT_FORMAT(name) \
            printf("%s %zu %d %d %d\n", #name, nq_get_packed_size(&nq_##name, nq_##name.is_flat ? 333 : 512), \
                   nq_##name.is_flat, !nq_has_sfp_values(&nq_##name), nq_is_activation_format(&nq_##name));
        int main(void) { NQ_FOR_EACH_FORMAT(PRINT_FORMAT) }
    """
    (tmp_path / "main.c").write_text(source)
    run_command([compiler, f"-I{nq.get_include()}", "main.c", "-o", "main"], tmp_path)
    expected = {
        f"{format} {format.packed_size(333 if format.is_flat else 512)} "
        f"{format.is_flat:d} {format.has_int8_levels:d} {format.for_activations:d}"
        for format in nq.formats()
    }
    assert set(run_command([tmp_path / "main"]).splitlines()) == expected


def compile_descriptor(compiler, members):
    """Compile the codec's and the CPU backend's checks of an `nq_format` with `members`, and return the errors."""
    source = f"""
        #include "arch/portable.h"
        #include "int8/panel.h"
        static const nq_format format = {{{members}}};
        void check_format(void) {{ nq_check_format(&format), nq_check_panel_format(&format); }}
    """
    command = [compiler, "-O2", f"-I{nq.get_include()}", f"-I{CPU_KERNEL_DIRECTORY}", "-xc", "-", "-S", "-o", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    return result.stderr if result.returncode else ""


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("block_size", "block_bytes", "members", "message"),
    [
        pytest.param(32, 18, ".codes = {{2, 4, 16}}", None, id="valid"),
        pytest.param(32, 17, ".codes = {{1, 4, 16}}", "requires an even block_bytes", id="MXFP4-size"),
        pytest.param(64, 34, ".codes = {{2, 4, 16}}", "block_size must be 32 or 256", id="block-of-64"),
        pytest.param(32, 38, ".codes = {{2, 8, 32}}", "must fit in NQ_MAX_TILE_BYTES", id="large-block"),
        pytest.param(32, 18, ".codes = {{2, 4, 8}}", "does not support this interleave_stride", id="stride-of-8"),
        pytest.param(32, 18, ".codes = {{6, 4, 16}}", "must end within block_bytes", id="codes-outside-block"),
        pytest.param(256, 66, ".codes = {{2, 2, 32}}", "requires a block_size of 32", id="one-scale-per-256"),
        pytest.param(32, 34, ".codes = {{2, 8, 32}}, .code_kind = NQ_CODE_CODEBOOK", "must have 4 bits", id="codebook"),
    ],
)
def test_build_rejects_unsupported_descriptor(compiler, block_size, block_bytes, members, message):
    sizes = f".block_size = {block_size}, .block_bytes = {block_bytes}, .sub_block_size = {block_size}"
    errors = compile_descriptor(compiler, f"{sizes}, {members}")
    if message is None:
        assert not errors
    else:
        assert any("error" in line and message in line for line in errors.splitlines()), errors
