"""Every selectable matmul kernel configuration, forced on shapes that are not multiples of its tile sizes."""

import ml_dtypes
import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.matmul_reference import compute_relative_error, decode_to_float64, get_test_weights
from nuqcodec.testing.samples import FORMATS, make_rng, sample_normal

pytest.importorskip("cuda.bindings")

from gpu_kernel_configs import TARGET_ARCHS, list_selectable_configs
from nuqcodec_cuda.matmul import kernel_selection

ERROR_BOUNDS = {
    "exact": 1e-5,
    "dp4a": 1e-5,
    "mmq": 1e-5,
    "mma_f16_fused": 2e-3,
    "mma_f16": 2e-3,
    "wgmma_f16": 2e-3,
    "cublas": 5e-3,
}


def run_linear_with_config(config, x, weights, *arguments, **options):
    from asv_benches.support.kernel_override import force_kernel_config

    with force_kernel_config(config):
        return nq.linear(x, weights, *arguments, **options)


def check_kernel_accuracy(config, format, batch_shape, n, k):
    tensor, values = get_test_weights(format, *batch_shape, n, k)
    m = max(config.tile_m - 1, 1) if config.name == "mma_f16_fused" else config.tile_m + 3
    x, bias = sample_normal(*batch_shape, m, k), sample_normal(n) / 50
    x_argument = nq.encode(x, "Q8_1") if config.name in ("dp4a", "mmq") else x
    expected = (x if x_argument is x else decode_to_float64(x_argument)) @ values.swapaxes(-1, -2) + bias
    assert (
        compute_relative_error(run_linear_with_config(config, x_argument, nq.prepare(tensor, "cuda"), bias), expected)
        < ERROR_BOUNDS[config.name]
    ), config


def get_edge_case_k(format):
    return 2304 if nq.Format(format).block_size == 256 and format != "NUQ" else 2208


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target_arch", TARGET_ARCHS, indirect=True)
def test_every_kernel_config_is_accurate(target_arch, format):
    configs = list_selectable_configs(format, target_arch)
    assert configs, f"no kernel configuration for {format} on sm_{target_arch}"
    for config in configs:
        check_kernel_accuracy(config, format, (), 531, get_edge_case_k(format))


@pytest.mark.parametrize("format", ["Q3_K", "Q4_1", "NUQ"])
@pytest.mark.parametrize("target_arch", TARGET_ARCHS, indirect=True)
def test_every_kernel_supports_batch_dimensions(target_arch, format):
    configs = list_selectable_configs(format, target_arch)
    assert configs, f"no kernel configuration for {format} on sm_{target_arch}"
    for config in {config.name: config for config in configs}.values():
        check_kernel_accuracy(config, format, (2, 3), 37, get_edge_case_k(format))


@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "Q5_1", "NUQ"])
@pytest.mark.parametrize("target_arch", [75, 80, 90], indirect=True)
@pytest.mark.parametrize("m", [4, 40])
def test_linear_is_accurate_across_row_magnitudes(target_arch, format, m):
    row_magnitudes = np.logspace(-3.5, 1 if format == "NUQ" else 5, 160)[:, None]
    tensor = nq.encode(sample_normal(160, 1024) * row_magnitudes, format)
    x = (make_rng().standard_normal((m, 1024)) * np.logspace(-25, 25, m)[:, None]).astype(np.float32)
    actual, expected = nq.linear(x, nq.prepare(tensor, "cuda")), x.astype(np.float64) @ decode_to_float64(tensor).T
    typical_magnitude = (
        np.outer(np.linalg.norm(x.astype(np.float64), axis=1), np.linalg.norm(decode_to_float64(tensor), axis=1)) / 32
    )
    assert (abs(actual - expected) <= 1e-2 * typical_magnitude).all()


@pytest.mark.parametrize("format", ["Q4_K", "Q5_0", "NUQ"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_cublas_matmul_is_accurate_across_chunks(monkeypatch, format, dtype, has_bias):
    from nuqcodec_cuda.matmul import cublas_matmul
    from nuqcodec_cuda.runtime import cublas

    if not cublas.is_installed():
        pytest.skip("cuBLAS is not installed")
    monkeypatch.setattr(cublas_matmul, "_DEQUANTIZED_CHUNK_BYTES", 1 << 18)
    (tensor, values), x = get_test_weights(format, 600, 512), sample_normal(33, 512).astype(dtype)
    bias = sample_normal(600) if has_bias else None
    expected = x.astype(np.float64) @ values.T + (bias if has_bias else 0)
    assert (
        compute_relative_error(
            run_linear_with_config(kernel_selection.KernelConfig("cublas"), x, nq.prepare(tensor, "cuda"), bias),
            expected,
        )
        < ERROR_BOUNDS["cublas"]
    )
    out = np.empty(expected.shape, np.float32)
    assert (
        compute_relative_error(
            run_linear_with_config(
                kernel_selection.KernelConfig("cublas"), x, nq.prepare(tensor, "cuda"), bias, "exact", out
            ),
            expected,
        )
        < 1e-5
    )


@pytest.mark.parametrize("target_arch", TARGET_ARCHS, indirect=True)
def test_quantized_activations_select_int8_kernels(target_arch):
    from nuqcodec_cuda.layout import get_layout

    for m in (1, 5, 4096):
        problem = kernel_selection.MatmulProblem(
            get_layout(nq.Format.Q4_K, (4096, 4096)), m, 1, "fast", True, True, lambda: True, bool, target_arch, 132
        )
        assert kernel_selection.select_kernel(problem).name == ("mmq" if m > 4 and target_arch >= 75 else "dp4a")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target_arch", [61], indirect=True)
def test_linear_without_tensor_cores_handles_activation_outliers(target_arch, format):
    (tensor, values), x = get_test_weights(format, 129, 512), make_rng().standard_normal((3, 512)).astype(np.float32)
    x[0, 32:64], x[1, 70] = 3000, 1e7
    for row, expected in zip(nq.linear(x, tensor, backend="cuda"), x @ values.T, strict=True):
        assert compute_relative_error(row, expected) < 1e-2
