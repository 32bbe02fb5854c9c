"""Checks that encoded bytes do not depend on the backend, the ISA or the thread count."""

import functools
import hashlib

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.testing.base import ChecksBase
from nuqcodec.testing.samples import EFFORTS, FORMATS, IMPORTANCE, WEIGHT_SAMPLES, sample_normal

_EXTREME_FACTORS = [1e-20, 1e-7, 3e3]


def compute_fingerprint(format: str, backend: str | None = None) -> str:
    """Hash the encodings of all weight samples, at every effort, with and without importance.

    Args:
        format: The format's name.
        backend: The name of the backend that encodes, or None for the default.

    Returns:
        The hexadecimal SHA-256 digest of the encoded bytes and tensor scales.
    """
    digest = hashlib.sha256()
    samples = [values[:3] for values in WEIGHT_SAMPLES.values()]
    samples += [WEIGHT_SAMPLES["normal"][:1] * np.float32(factor) for factor in _EXTREME_FACTORS]
    # Squared twice because the result of np.power depends on the CPU.
    skewed_importance = np.square(np.square(IMPORTANCE)) * (np.arange(512) % 200 > 40)
    for values in samples:
        for effort in EFFORTS:
            for importance in (None, skewed_importance):
                tensor = nq.encode(values, format, importance, effort, backend)
                digest.update(tensor.data.tobytes() + repr(tensor.scale).encode())
    return digest.hexdigest()


@functools.cache
def _compute_portable_fingerprint(format: str) -> str:
    previous_isa = codec.get_isa()
    codec.set_isa("portable")
    try:
        return compute_fingerprint(format)
    finally:
        codec.set_isa(previous_isa)


class DeterminismChecks(ChecksBase):
    """Tests that `encode` produces the same bytes as the portable CPU kernels, on any number of threads."""

    @pytest.mark.parametrize("format", FORMATS)
    def test_encode_matches_portable_kernels(self, format: str) -> None:
        self.skip_if_unsupported("encode", format)
        assert compute_fingerprint(format, self.backend) == _compute_portable_fingerprint(format)

    @pytest.mark.parametrize("format", FORMATS)
    def test_encode_is_independent_of_thread_count(self, format: str) -> None:
        column_count = 256 if nq.Format(format).block_size == 256 and format != "NUQ" else 96
        values, results = sample_normal(301, column_count), []
        for thread_count in (1, 2, 7):
            nq.set_num_threads(thread_count)
            results.append(self.run_encode(values, format, IMPORTANCE[:column_count], "fast").data)
        np.testing.assert_array_equal(results[1:], [results[0]] * 2)
