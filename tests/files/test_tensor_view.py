"""Views of tensor files: renamed tensors, and tensors that are computed by rows."""

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.files.tensor_view import DerivedTensor, TensorFileView

VALUES = np.arange(30, dtype=np.float32).reshape(2, 3, 5)


class _NegatedTensor(DerivedTensor):
    def __init__(self):
        self.info, self.stored_info = (nq.TensorInfo.from_type(type, VALUES.shape) for type in ("F32", "I8"))
        self.calls = []

    def read_rows(self, first, end):
        return -VALUES.reshape(6, 5)[first:end]

    def prefetch_rows(self, first, end):
        self.calls.append(("prefetch", first, end))

    def release_rows(self, first, end):
        self.calls.append(("release", first, end))


@pytest.fixture
def source(tmp_path):
    nq.save(tmp_path / "source.safetensors", {"stored": VALUES, "omitted": VALUES})
    return nq.load(tmp_path / "source.safetensors")


def test_view_has_only_its_own_names(source):
    view = TensorFileView(source, {"renamed": "stored", "derived": _NegatedTensor()})
    assert list(view) == ["renamed", "derived"]
    assert np.array_equal(view["renamed"], VALUES)
    assert np.array_equal(view["derived"], -VALUES)
    assert [view.get_stored_info(name).type for name in view] == ["F32", "I8"]


@pytest.mark.parametrize(("start", "stop"), [(0, None), (3, 21), (20, 40), (119, 500), (60, 60)])
def test_derived_tensor_reads_any_byte_range(source, start, stop):
    view = TensorFileView(source, {"derived": _NegatedTensor()})
    assert view.read_bytes("derived", start, stop).tobytes() == (-VALUES).tobytes()[start:stop]


def test_page_advice_covers_the_rows_of_the_byte_range(source):
    view = TensorFileView(source, {"derived": (derived := _NegatedTensor())})
    view.prefetch_pages("derived", 19, 41)
    view.release_pages("derived", 20, 40)
    assert derived.calls == [("prefetch", 0, 3), ("release", 1, 2)]
