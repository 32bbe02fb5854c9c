"""A short test of the CPU's GPTQ kernel. Emulated builds run it in place of the conformance suite's GPTQ checks."""

import numpy as np
import pytest

import nuqcodec as nq


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("format", "k", "max_error_ratio"),
    [
        ("Q4_K", 512, 0.5),
        ("NUQ", 333, 0.75),
        ("NUQ", 130, 0.75),
        ("SFP", 301, 0.75),
        ("Q4_1", 352, 0.75),
        ("IQ4_NL", 96, 0.75),
        ("Q8_0", 288, 0.75),
    ],
)
def test_gptq_reduces_output_error(format, k, max_error_ratio):
    rng = np.random.default_rng(0)
    correlated = rng.standard_normal((2560, 24)) @ rng.standard_normal((24, k))
    x = (0.5 * correlated + rng.standard_normal((2560, k))) * rng.lognormal(0, 0.5, k)
    calibration_x, held_out_x = x[:2048], x[2048:]
    weights, hessian = rng.normal(0, 0.02, (70, k)).astype(np.float32), calibration_x.T @ calibration_x
    gptq_error, baseline_error = (
        np.square(held_out_x @ (nq.decode(nq.encode(weights, format, **options)) - weights).T).sum()
        for options in ({"hessian": hessian}, {"importance": hessian.diagonal()})
    )
    assert gptq_error < max_error_ratio * baseline_error
