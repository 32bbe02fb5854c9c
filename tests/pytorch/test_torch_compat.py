"""Tests that each private API of torch that `nuqcodec.torch._compat` wraps still behaves as assumed."""

import ctypes
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from nuqcodec.torch import _compat


class RecordingTensor(torch.Tensor):
    """A wrapper subclass that records the calls that it intercepts in the `calls` fixture, without running them."""

    calls = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        cls.calls.append(operator)
        return torch.empty(0)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(RecordingTensor, "calls", [])
    return RecordingTensor.calls


@pytest.fixture
def wrapper(calls):
    return _compat.make_wrapper_subclass(RecordingTensor, (2, 3), (1, 2), torch.float16, torch.device("cpu"))


def test_make_wrapper_subclass_sets_metadata(wrapper):
    with _compat.disable_subclass_torch_function():
        assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.float16)
    assert type(wrapper) is RecordingTensor


def test_requires_grad_setters_reach_torch_function(wrapper, calls):
    wrapper.requires_grad_(True)
    wrapper.requires_grad = True
    assert tuple(calls) == _compat.REQUIRES_GRAD_SETTERS


def test_disabling_torch_function_sends_to_copy_to_torch_dispatch(wrapper, calls):
    with _compat.disable_subclass_torch_function():
        wrapper.to(torch.float32)
    assert calls == [_compat.TO_COPY_OPERATOR]


def test_is_any_autocast_enabled_detects_cpu_autocast():
    assert not _compat.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_enabled()


def test_is_functorch_active_detects_vmap():
    assert not _compat.is_functorch_active()
    assert torch.vmap(lambda x: x * _compat.is_functorch_active())(torch.ones(2)).all()


def test_is_forward_ad_active_detects_dual_level():
    assert not _compat.is_forward_ad_active()
    with forward_ad.dual_level():
        assert _compat.is_forward_ad_active()


def test_check_symbolic_condition_raises_message():
    _compat.check_symbolic_condition(True, lambda: "unused")
    with pytest.raises(RuntimeError, match="shape mismatch"):
        _compat.check_symbolic_condition(False, lambda: "shape mismatch")


def test_tree_map_only_maps_leaves_of_one_type():
    assert _compat.tree_map_only(int, str, ([1, 2.0], {"key": 3})) == (["1", 2.0], {"key": "3"})


def test_needs_dispatcher_detects_subclasses_and_meta_tensors():
    assert not _compat.needs_dispatcher(torch.ones(1))
    assert _compat.needs_dispatcher(nn.Parameter(torch.ones(1)))
    assert _compat.needs_dispatcher(torch.ones(1, device="meta"))


@pytest.mark.parametrize("make_context", [lambda: FlopCounterMode(display=False), torch.autograd.profiler.profile])
def test_needs_dispatcher_detects_dispatch_mode_and_profiler(make_context):
    tensor = torch.ones(1)
    with make_context():
        assert _compat.needs_dispatcher(tensor)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this version of torch has no JIT tracer")
def test_needs_dispatcher_detects_jit_tracing():
    traced = torch.jit.trace(lambda x: x * int(_compat.needs_dispatcher(x)), torch.ones(1), check_trace=False)
    assert traced(torch.ones(1)).item() == 1


def test_was_modified_in_place_detects_write_through_view():
    tensor = torch.frombuffer(bytearray(4), dtype=torch.uint8)
    assert not _compat.was_modified_in_place(tensor)
    tensor[:1].add_(1)
    assert _compat.was_modified_in_place(tensor)


def test_suspend_inference_mode_creates_normal_tensors_without_view_tracking():
    base = torch.ones(2)
    with torch.inference_mode(), _compat.suspend_inference_mode():
        assert not torch.ones(1).is_inference()
        assert base.view(1, 2)._base is None


def test_list_mutated_arguments_finds_positional_and_keyword_arguments():
    aten = torch.ops.aten
    assert _compat.list_mutated_arguments(aten.add.Tensor, ("x", "y"), {}) == []
    assert _compat.list_mutated_arguments(aten.add_.Tensor, ("x", "y"), {}) == ["x"]
    assert _compat.list_mutated_arguments(aten.add.out, ("x", "y"), {"out": "z"}) == ["z"]


def test_get_parameter_dict_includes_absent_bias():
    layer = nn.Linear(1, 1, bias=False)
    parameters = _compat.get_parameter_dict(layer)
    assert parameters["weight"] is layer.weight and parameters["bias"] is None


def test_has_buffer_excludes_parameters():
    module = nn.BatchNorm1d(1)
    assert _compat.has_buffer(module, "running_mean") and not _compat.has_buffer(module, "weight")


def test_has_state_dict_hook_finds_registered_hook():
    module, hook = nn.Module(), lambda *_: None
    assert not _compat.has_state_dict_hook(module, hook)
    module.register_state_dict_post_hook(hook)
    assert _compat.has_state_dict_hook(module, hook)


@pytest.mark.parametrize("assign", [False, True])
def test_is_assigning_load_reads_hook_metadata(assign):
    layer, results = nn.Linear(1, 1), []
    layer.register_load_state_dict_pre_hook(lambda *args: results.append(_compat.is_assigning_load(args[3])))
    layer.load_state_dict(layer.state_dict(), assign=assign)
    assert results == [assign]


def test_conversion_aware_module_is_notified_after_parent_conversion():
    dtypes = []

    class Layer(_compat.ConversionAwareModule, nn.Linear):
        def _handle_conversion(self):
            dtypes.append(self.weight.dtype)

    nn.Sequential(Layer(1, 1)).half()
    assert dtypes == [torch.float16]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_has_avx512_bf16_matches_cpuinfo():
    assert _compat.has_avx512_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs GNU OpenMP")
def test_openmp_parallel_address_runs_callback_on_each_thread():
    callback_type, calls = ctypes.CFUNCTYPE(None, ctypes.c_void_p), []
    parallel_type = ctypes.CFUNCTYPE(None, callback_type, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    address = _compat.get_openmp_parallel_address()
    assert address
    parallel_type(address)(callback_type(calls.append), None, 2, 0)
    assert len(calls) == 2
