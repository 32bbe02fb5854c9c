"""Tests the factorization, validation and pickling of Hessian."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.core import arrays
from nuqcodec.testing.check_gptq import sample_correlated_inputs
from nuqcodec.testing.samples import sample_normal


def test_apply_inverse_inverts_regularized_hessian():
    x = sample_correlated_inputs(4096, 600, 1)
    hessian = nq.Hessian(moments := x.T @ x, len(x))
    inverse = hessian.apply_inverse(np.eye(600, dtype=np.float32)).astype(np.float64)
    regularized, off_diagonal = np.linalg.inv(inverse), ~np.eye(600, dtype=bool)
    assert regularized.diagonal() == pytest.approx(moments.diagonal(), rel=1e-3)
    assert np.median(regularized[off_diagonal] / moments[off_diagonal]) == pytest.approx(hessian.trust, rel=0.1)


def test_hessian_unpickles_attribute_names_of_version_0_1_0():
    x = sample_correlated_inputs(1024, 512, 1)
    hessian, legacy = nq.Hessian(x.T @ x, len(x)), object.__new__(nq.Hessian)
    legacy_names = {"column_blocks": "windows", "_max_diagonal": "_largest", "_permutation": "_order"}
    vars(legacy).update({legacy_names.get(name, name): value for name, value in vars(hessian).items()})
    loaded = pickle.loads(pickle.dumps(legacy))
    assert vars(loaded).keys() == vars(hessian).keys()
    np.testing.assert_array_equal(
        loaded.apply_inverse(sample_normal(2, 512)), hessian.apply_inverse(sample_normal(2, 512))
    )


def make_modified_identity(index, value):
    moments = np.eye(32)
    moments[index] = value
    return moments


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("Q4_0", {"hessian": np.eye(31)}, r"must have shape \(32, 32\)"),
        ("Q4_0", {"hessian": nq.Hessian(np.eye(31))}, r"hessian.size \(31\)"),
        ("Q4_0", {"hessian": -np.eye(32)}, "non-negative"),
        ("Q4_0", {"hessian": make_modified_identity((1, 2), np.nan)}, "not finite"),
        ("Q4_0", {"hessian": make_modified_identity((1, 2), 0.9)}, "not symmetric"),
        ("Q4_0", {"hessian": make_modified_identity(([1, 2], [2, 1]), 9)}, "not positive semi-definite"),
        ("Q4_0", {"hessian": np.eye(32), "importance": np.ones(32)}, "not both"),
        ("Q8_1", {"hessian": np.eye(32)}, "for activations"),
    ],
)
def test_encode_rejects_invalid_hessian(format, options, message):
    with pytest.raises(ValueError, match=message):
        nq.encode(sample_normal(4, 32), format, **options)


def test_hessian_downloads_device_array_through_cuda_backend(monkeypatch):
    moments = np.diag(np.arange(1, 33, dtype=np.float32))
    interface = {"shape": (32, 32), "typestr": "<f4", "data": (4096, False), "version": 3}
    backends = {"cuda": SimpleNamespace(download=lambda array, stream: moments.reshape(array.shape))}
    monkeypatch.setattr(arrays, "load_plugin", backends.__getitem__)
    hessian = nq.Hessian(SimpleNamespace(__cuda_array_interface__=interface))
    np.testing.assert_array_equal(hessian.importance, moments.diagonal() / 32)
