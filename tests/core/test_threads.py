"""Tests threading, forking, interruption and peak memory use of the CPU operations."""

import os
import signal
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.samples import sample_normal
from processes import run_python

WEIGHTS = sample_normal(64, 1024)

PEAK_RSS_PRELUDE = """
import os, resource, sys

# ru_maxrss survives exec, so it starts at the peak of pytest. A forked child starts at its own current RSS.
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

import numpy as np, nuqcodec as nq
nq.set_num_threads(2)  # each thread has its own stack and scratch memory

def get_peak_rss():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
"""


def test_concurrent_encodes_give_identical_bytes():
    expected = nq.encode(WEIGHTS, "Q4_K").data
    nq.set_num_threads(3)
    with ThreadPoolExecutor(8) as pool:
        for data in pool.map(lambda _: nq.encode(WEIGHTS, "Q4_K").data, range(200)):
            np.testing.assert_array_equal(data, expected)


@pytest.mark.skip_under_sanitizers
def test_forked_child_starts_own_workers_while_parent_pool_is_busy():
    run_python("""
        import os, threading, numpy as np, nuqcodec as nq
        nq.set_num_threads(4)
        weights = np.random.default_rng(0).normal(size=(256, 1024))
        expected = nq.encode(weights, "Q4_K").data
        def encode_forever():
            while True:
                nq.encode(weights, "Q4_K")
        threading.Thread(target=encode_forever, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                bytes_match = np.array_equal(nq.encode(weights, "Q4_K").data, expected)
                has_workers = not os.path.isdir("/proc/self/task") or len(os.listdir("/proc/self/task")) >= 4
                os._exit(0 if bytes_match and has_workers else 1)
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("operation", ["encode", "cluster", "linear", "indexed_linear"])
def test_sigint_interrupts_long_operation(operation):
    # Without the signal, each call takes minutes. The timer's thread can run only if the call releases the GIL.
    packed = nq.QuantizedTensor(np.zeros(1 << 28, np.uint8), "SFP", (1 << 12, 1 << 16))
    experts = nq.QuantizedTensor(packed.data, "SFP", (2, 1 << 11, 1 << 16))
    run_operation = {
        "encode": lambda: nq.encode(np.broadcast_to(sample_normal(4096), (1 << 19, 4096)), "Q4_K", effort="best"),
        "cluster": lambda: nq.nuq.cluster(sample_normal(1 << 19), 5000),
        "linear": lambda: nq.linear(np.zeros((1 << 13, 1 << 16), np.float16), packed),
        "indexed_linear": lambda: nq.indexed_linear(
            np.zeros((1 << 13, 1 << 16), np.float16), experts, np.tile([0, 1], (1 << 13, 1))
        ),
    }[operation]

    def is_interrupted_in_compiled_code(delay):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt) as caught:
                timer.start()
                run_operation()
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, previous_handler)
        return any(str(entry.path).endswith(".pyx") for entry in caught.traceback)

    # On a busy machine, an early signal may arrive before the call has entered compiled code.
    assert any(map(is_interrupted_in_compiled_code, (0.3, 1.5, 8)))
    assert nq.encode(WEIGHTS, "Q4_K").nbytes == 36864


def measure_peak_rss_increase(setup, statement):
    """Return the bytes by which `statement` raises the peak RSS of a new process that has run `setup`.

    Unlike tracemalloc, the RSS includes the `malloc` and `mmap` calls of compiled code. `setup` must not free large
    allocations, since the increase is measured from its peak.
    """
    source = [PEAK_RSS_PRELUDE, textwrap.dedent(setup), "baseline = get_peak_rss()", statement]
    # Under AddressSanitizer, freed memory would otherwise stay resident.
    asan_options = f"{os.environ.get('ASAN_OPTIONS', '')}:quarantine_size_mb=0"
    return int(run_python("\n".join([*source, "print(get_peak_rss() - baseline)"]), ASAN_OPTIONS=asan_options))


def test_peak_rss_increase_includes_temporary_mmap():
    statement = "with mmap.mmap(-1, 32 << 20) as buffer: np.frombuffer(buffer, np.uint8).fill(1)"
    assert measure_peak_rss_increase("import mmap", statement) > 24 << 20


def test_linear_does_not_copy_memory_mapped_weights(tmp_path):
    path = tmp_path / "w.safetensors"
    nq.save(path, {"w": nq.QuantizedTensor(np.tile(nq.encode(WEIGHTS, "Q8_0").data, 512), "Q8_0", (32768, 1024))})
    weights = nq.load(path)["w"]
    np.testing.assert_array_equal(nq.linear(WEIGHTS[0], weights), nq.linear(WEIGHTS[0], nq.prepare(weights)))
    setup = f"""
        x, weights = np.ones(1024, np.float32), nq.load({str(path)!r})["w"]
        nq.linear(x, nq.encode(np.ones((64, 1024), np.float32), "Q8_0"))  # loads the backend
        weights.data.max()  # the file's own pages count towards the RSS, so map them all beforehand
    """
    assert measure_peak_rss_increase(setup, "nq.linear(x, weights)") < weights.nbytes / 4


def test_indexed_linear_has_bounded_workspace():
    setup = """
        x, weights = np.ones((32768, 2048), np.float16), nq.encode(np.ones((4, 1, 2048)), "Q4_K")
        indices = np.resize(np.arange(4), (32768, 2))
        nq.indexed_linear(x[:1], weights, indices[:1])  # loads the backend
    """
    # Packing all of x would take 92 MB, and twice as much again for the experts' copies.
    assert measure_peak_rss_increase(setup, "nq.indexed_linear(x, weights, indices)") < 60e6


def test_encode_does_not_copy_whole_input():
    setup = """
        weights = np.broadcast_to(np.linspace(-1, 1, 4096).astype(np.float16), (8192, 4096))
        nq.encode(weights[:64], "SFP")  # loads the backend
    """
    result_bytes = nq.Format.SFP.packed_size(8192 * 4096)  # an input copy would add 2 * result_bytes
    assert measure_peak_rss_increase(setup, "nq.encode(weights, 'SFP')") < 1.25 * result_bytes


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), ("5,2", 5), ("0", None), ("many", None)])
def test_thread_count_defaults_to_omp_num_threads(setting, expected):
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert int(run_python("import nuqcodec; print(nuqcodec.get_num_threads())", OMP_NUM_THREADS=setting)) == (
        expected or core_count
    )


@pytest.mark.parametrize("count", [0, -1, 10**9])
def test_set_num_threads_rejects_out_of_range_count(count):
    with pytest.raises(ValueError, match="thread count"):
        nq.set_num_threads(count)
