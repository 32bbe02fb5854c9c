"""Tests of the CUDA backend that need no GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nuqcodec as nq
import nuqcodec_cuda
from nuqcodec.testing.samples import EFFORTS
from processes import run_python

DTYPES = [np.dtype(name) for name in ("float32", "float16", "bfloat16")]
PROGRAM = """
import numpy as np, nuqcodec as nq
try:
    nq.encode(np.ones(32), "Q8_0", backend="cuda")
except nq.BackendError as error:
    print(error, nq.decode(nq.encode(np.ones(32), "Q4_0")).sum())
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("NUQCODEC_CACHE", str(tmp_path))
    return pytest.importorskip("nuqcodec_cuda.runtime.compiler")


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (None, "PyCUDA is not installed; install nuqcodec with its `cuda` extra"),
        ("raise ImportError('libcuda.so.1')", "cannot load NVIDIA's driver (libcuda.so.1)"),
        ("Error = KeyError\ndef init(): raise Error(100)", "found no GPU (100)"),
    ],
)
def test_missing_dependency_is_reported_and_cpu_backend_works(tmp_path, driver, message):
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda/__init__.py").touch()
    (tmp_path / "pycuda/driver.py").write_text(driver or "")
    setup = f"sys.path.insert(0, {str(tmp_path)!r})" if driver else "sys.modules['pycuda'] = None"
    output = run_python(f"import sys\n{setup}\n{PROGRAM}")
    assert message in output and output.strip().endswith("32.0")


def test_importing_backend_loads_no_cuda_modules():
    assert not {"pycuda", "cuda"} & set(run_python("import sys, nuqcodec_cuda; print(*sys.modules)").split())


class FakeDeviceArray:
    def __init__(self, *shape, typestr="<f4", **overrides):
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": typestr,
            "data": (4096, False),
            "version": 3,
        } | overrides


def test_cpu_backend_rejects_device_arrays_and_streams():
    on_host, on_device = (
        nq.encode(np.ones((1, 32)), "Q8_0"),
        nq.QuantizedTensor(FakeDeviceArray(34, typestr="|u1"), "Q8_0", (1, 32)),
    )
    assert on_device.on_device and not on_host.on_device and on_device.nbytes == 34
    for call in [
        lambda: nq.encode(FakeDeviceArray(32), "Q8_0", backend="cpu"),
        lambda: nq.decode(on_device, backend="cpu"),
        lambda: nq.decode(on_host, out=FakeDeviceArray(1, 32), backend="cpu"),
        lambda: nq.decode(on_host, rows=FakeDeviceArray(1, typestr="<i8"), backend="cpu"),
        lambda: nq.linear(np.ones(32), on_device, backend="cpu"),
        lambda: nq.linear(FakeDeviceArray(32), nq.prepare(on_host)),
        lambda: nq.linear(np.ones(32), nq.prepare(on_host), FakeDeviceArray(1)),
        lambda: nq.linear(np.ones(32), nq.prepare(on_host), stream=7),
    ]:
        with pytest.raises(nq.BackendError, match="'cpu' works in host memory"):
            call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nq.encode(FakeDeviceArray(32, typestr=">f4"), "Q8_0"), TypeError, "big-endian"),
        (lambda: nq.QuantizedTensor(FakeDeviceArray(34), "Q8_0", [32]), TypeError, "uint8"),
        (
            lambda: nq.QuantizedTensor(FakeDeviceArray(34, typestr="|u1", strides=(2,)), "Q8_0", [32]),
            ValueError,
            "contiguous",
        ),
        (lambda: nq.decode(nq.encode([1.0], "SFP"), out=FakeDeviceArray(1, data=(4096, True))), ValueError, "writable"),
        (lambda: nq.decode(nq.encode([1.0], "SFP"), rows=FakeDeviceArray(1)), TypeError, "int32 or int64"),
        (
            lambda: nq.indexed_linear([[1.0]], nq.encode([[[1.0]]], "SFP"), FakeDeviceArray(1, 1, typestr="<i2")),
            TypeError,
            "indices on a device must be int32 or int64",
        ),
        (
            lambda: nq.indexed_linear(
                [[1.0]], nq.encode(np.ones((0, 1, 1)), "SFP"), FakeDeviceArray(1, 1, typestr="<i4")
            ),
            nq.RowError,
            "weights has 0 experts",
        ),
        (lambda: nq.nuq.decode_range(bytes(144), 0, 1, out=FakeDeviceArray(1)), TypeError, "host memory"),
        (lambda: nuqcodec_cuda.quantize_q8_1(FakeDeviceArray(32), "columns"), ValueError, "layout must be"),
        (lambda: nuqcodec_cuda.quantize_q8_1(FakeDeviceArray(32), padded_columns=96), ValueError, "multiple of 128"),
        (lambda: nuqcodec_cuda.quantize_q8_1(FakeDeviceArray(64), "rows", padded_columns=32), ValueError, "from 64"),
    ],
)
def test_invalid_device_arguments_are_rejected_before_launch(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_cubin_cache_is_used_and_replaces_corrupt_entry(compiler, tmp_path, monkeypatch):
    cubin = compiler.compile_kernel(kernel := compiler.make_variant("codec/absmax"), 80, 80)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert cubin.startswith(b"\x7fELF") and compiler.compile_kernel(kernel, 80, 80) == cubin != compiler.compile_kernel(
        kernel, 75, 75
    )
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert compiler.compile_kernel(kernel, 80, 80) == cubin


@pytest.mark.parametrize(("format", "target_arch"), [("Q8_K", 90), ("Q4_K", 61)])
def test_fine_precision_never_selects_int8_kernels(compiler, format, target_arch):
    from nuqcodec_cuda import layout
    from nuqcodec_cuda.matmul import kernel_selection

    problem = kernel_selection.MatmulProblem(
        layout.get_layout(nq.Format(format), (64, 256)), 9, 1, "fine", False, True, bool, bool, target_arch, 132
    )
    assert kernel_selection.select_kernel(problem).name == "exact"


def generate_kernel_variants(make_variant, formats, target_arch):
    """Yield every kernel for each of `formats`, cycling through the tile shapes and the other macros."""
    from gpu_kernel_configs import list_selectable_configs, list_selectable_indexed_configs
    from nuqcodec_cuda.layout import get_layout

    yield from (
        make_variant("codec/absmax"),
        make_variant("codec/gptq_targets"),
        make_variant("common/convert", VECTOR_WIDTH=8),
        make_variant("common/gather", AXIS_COUNT=3, ACCESS_TYPE="uint2"),
    )
    for index, format in enumerate(formats):
        layout, dtype, is_odd = get_layout(format, (64, 9 * max(format.block_size, 32))), DTYPES[index % 3], index % 2
        configs = list_selectable_configs(format, target_arch)
        for config in {*configs[index % 8 :: 8], *{config.name: config for config in configs}.values()}:
            yield config.make_variant(layout, dtype, dtype, bool(is_odd), is_batched=index % 4 == 0)
        configs = list_selectable_indexed_configs(format, target_arch)
        config = configs[index % len(configs)]
        yield config.make_variant(layout, dtype, dtype, bool(is_odd), False, np.dtype(np.int32 if is_odd else np.int64))
        yield make_variant("weights/prepare", STORED_FORMAT=format, HAS_PARTIAL_RUN=format == "SFP", **layout.macros)
        yield make_variant("weights/unprepare", **layout.macros)
        yield make_variant("weights/dequantize", OUT_TYPE=dtype, K_TILES_PER_WARP=2, **layout.macros)
        yield make_variant(
            "codec/decode",
            STORED_FORMAT=format,
            VECTOR_WIDTH=16 // dtype.itemsize,
            VECTORS_PER_THREAD=2,
            HAS_INDICES=is_odd,
            OUT_TYPE=dtype,
        )
        effort = f"NQ_{EFFORTS[index % 3].upper()}"
        yield make_variant(
            "codec/encode", FORMAT=format, THREADS=128, EFFORT=effort, HAS_IMPORTANCE=is_odd, WORKSPACE_BYTES=1 << 17
        )
        if not format.for_activations:
            yield make_variant("codec/gptq_update", FORMAT=format, ROWS_PER_BLOCK=8)
    for dtype, flag in itertools.product(DTYPES, (False, True)):
        yield make_variant("activations/pack_f16", X_TYPE=dtype, X_ALIGNED=flag)
        yield make_variant(
            "matmul/indexed_prologue", TILE_M=16, INDEX_TYPE="int64_t", FOR_WGMMA=flag, X_TYPE=dtype, X_ALIGNED=flag
        )
        yield make_variant("activations/quantize_q8_1", X_TYPE=dtype, X_ALIGNED=flag, MMQ_LAYOUT=flag, WITH_SUMS=True)
    yield make_variant("activations/quantize_q8_1", STORED_FORMAT=nq.Format.Q8_K, MMQ_LAYOUT=True, WITH_SUMS=False)


OTHER_ARCHITECTURES = [75, 80, 120]


@pytest.mark.nvrtc
@pytest.mark.parametrize("architecture", [90, *OTHER_ARCHITECTURES])
def test_every_kernel_compiles(compiler, architecture):
    """Each format is compiled for sm_90 and one other architecture; all combinations would take twice as long."""
    formats = nq.formats()
    if architecture in OTHER_ARCHITECTURES:
        formats = formats[OTHER_ARCHITECTURES.index(architecture) :: len(OTHER_ARCHITECTURES)]
    kernels = list(generate_kernel_variants(compiler.make_variant, formats, architecture))
    assert {kernel.symbol for kernel in kernels} | {"wgmma_f16"} == {
        path.stem for path in compiler._KERNEL_DIRECTORY.rglob("*.cu")
    }
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(lambda kernel: compiler.compile_kernel(kernel, architecture, architecture), kernels)
        assert all(kernel.symbol.encode() in cubin for kernel, cubin in zip(kernels, cubins, strict=True))
