"""Seeded test inputs.

They use the legacy `RandomState`, whose sequences are frozen, so stored reference results stay valid in any NumPy.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq
from nuqcodec.backend import Effort

AnyArray = NDArray[Any]

FORMATS = [str(format) for format in nq.formats()]
GGML_FORMATS = [format for format in FORMATS if format not in ("NUQ", "SFP")]
GGML_WEIGHT_FORMATS = [format for format in GGML_FORMATS if format not in ("Q8_1", "Q8_K")]
"""The ggml formats whose encoders search for scales. Q8_1 and Q8_K are for activations, and only round to nearest."""
EFFORTS: list[Effort] = ["fast", "default", "best"]


def make_rng(seed: int = 0) -> np.random.RandomState:
    """Return a new random number generator with the given seed."""
    return np.random.RandomState(seed)


def _generate_normal(shape: tuple[int, ...], seed: int) -> AnyArray:
    return (0.02 * make_rng(seed).standard_normal(shape)).astype(np.float32)


_generate_normal_cached = functools.lru_cache(maxsize=128)(_generate_normal)
_MAX_CACHED_ELEMENTS = 1 << 17


def sample_normal(*shape: int, seed: int = 0) -> AnyArray:
    """Return a new float32 array of `shape`, normally distributed with mean 0 and standard deviation 0.02."""
    if math.prod(shape) <= _MAX_CACHED_ELEMENTS:  # parametrized tests request the same few arrays thousands of times
        return _generate_normal_cached(shape, seed).copy()
    return _generate_normal(shape, seed)


def sample_bytes(format: str, element_count: int, seed: int = 0) -> AnyArray:
    """Return a flat uint8 array of random bytes, with the encoded size of `element_count` weights in `format`."""
    return make_rng(seed).randint(0, 256, nq.Format(format).packed_size(element_count), np.uint8)


def _make_weight_samples() -> dict[str, AnyArray]:
    rng, shape = make_rng(1), (24, 512)
    outliers = sample_normal(48, 256, seed=2)
    outliers[np.arange(48), rng.randint(0, 256, 48)] = 20 * rng.choice([-1, 1], 48) * rng.uniform(0.9, 1.1, 48)
    samples = {
        "normal": sample_normal(*shape),
        "heavy_tails": 0.02 * rng.standard_t(3, shape),
        "uniform": rng.uniform(-1, 1, shape),
        "uneven_columns": sample_normal(*shape, seed=3) * rng.lognormal(0, 1, 512),
        "sparse": sample_normal(*shape, seed=4) * (rng.uniform(size=shape) < 0.2),
        "constant": np.repeat(rng.standard_normal((24, 1)), 512, axis=1),
        "constant_runs": np.repeat(rng.standard_normal((24, 16)), 32, axis=1),
        "positive": abs(sample_normal(*shape, seed=5)),
        "far_from_zero": rng.uniform(1, 2, shape),
        "outliers": outliers.reshape(shape),
        "small": 1e-4 * rng.standard_normal(shape),
    }
    return {name: values.astype(np.float32) for name, values in samples.items()}


WEIGHT_SAMPLES = _make_weight_samples()
"""A float32 matrix of shape (24, 512) for each distribution. Stored results depend on these names and their order."""
IMPORTANCE = make_rng(6).lognormal(0, 1, 512).astype(np.float32)
"""Log-normal importance for the 512 columns of `WEIGHT_SAMPLES`."""
