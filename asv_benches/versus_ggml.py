"""Compare the speed and error of nuqcodec's CPU codec with ggml's, in interleaved rounds in one process.

GGML_LIB_DIR=directory/with/libggml-base python -m asv_benches.versus_ggml
"""

from functools import partial
from statistics import geometric_mean

import numpy as np

import nuqcodec as nq
from asv_benches.baselines import ggml_api, ggml_codec
from asv_benches.support import workloads
from asv_benches.support.timing import measure_seconds, print_table, run_with_threads

GEMMA_NUQ_RELATIVE_SPEED = 0.142
"""The NUQ encoding speed of gemma.cpp 3ed403e divided by ggml's Q4_K speed, measured separately on one Zen 3 core."""


def compare_encoding() -> None:
    """Print the throughput and weighted error of each encoder, relative to ggml's."""
    weights = workloads.load_pretrained_weights(960)
    rows = [["format", *["nuqcodec", "ggml", "speedup", "error"] * 2]]
    speedups, ggml_times = {}, {}
    for format in ggml_api.TYPE_IDS:
        row = [format]
        for has_importance in (False, True):
            importance = workloads.make_importance() if has_importance else None
            call = partial(nq.encode, weights, format, importance)
            ggml_call = partial(ggml_codec.encode_weights, weights, format, importance)
            seconds, ggml_seconds = measure_seconds(call, ggml_call)
            speedups[format, has_importance], ggml_times[format, has_importance] = ggml_seconds / seconds, ggml_seconds
            results = nq.decode(call()), ggml_codec.decode_weights(ggml_call(), format, np.empty_like(weights))
            error, ggml_error = (workloads.compute_weighted_error(weights, values, importance) for values in results)
            row += [f"{weights.size / time / 1e6:.1f}" for time in (seconds, ggml_seconds)]
            row += [f"{ggml_seconds / seconds:.1f}x", f"{error / ggml_error:.3f}"]
        rows.append(row)
    print_table("Encoding in Mweights/s, and weighted error relative to ggml's: without importance, then with", rows)
    mean, mean_with_importance = (
        geometric_mean(speedups[format, has_importance] for format in workloads.K_QUANTS)
        for has_importance in (False, True)
    )
    print(f"K-quants, geometric mean: {mean:.1f}x, and {mean_with_importance:.1f}x with importance")
    [nuq_seconds] = measure_seconds(lambda: nq.encode(weights, "NUQ"))
    gemma_seconds = ggml_times["Q4_K", False] / GEMMA_NUQ_RELATIVE_SPEED
    print(f"NUQ: {gemma_seconds / nuq_seconds:.1f}x gemma.cpp, whose time is estimated from ggml's for Q4_K")


def report_efforts_and_threads() -> None:
    """Print the throughput and error by effort, the thread scaling and the latency for one block."""
    weights, large_weights = workloads.load_pretrained_weights(3840), workloads.load_pretrained_weights(16384)
    rows = [["format", "fast", "default", "best", "fast", "default", "best", "2 threads", "encode", "decode"]]
    for format in workloads.FORMATS:
        calls = [partial(nq.encode, weights, format, None, effort) for effort in ("fast", "default", "best")]
        row = [format, *(f"{weights.size / time / 1e6:.0f}" for time in measure_seconds(*calls, round_count=3))]
        row += [f"{np.std(nq.decode(call()) - weights) / np.std(weights):.3%}" for call in calls]
        large_call = partial(nq.encode, large_weights, format)
        one_thread, two_threads = measure_seconds(large_call, partial(run_with_threads, 2, large_call), round_count=5)
        block = weights[0, : workloads.BLOCK_SIZES[format]]
        block_calls = partial(nq.encode, block, format), partial(nq.decode, nq.encode(block, format))
        latencies = measure_seconds(*block_calls, calls_per_round=1000)
        rows.append([*row, f"{one_thread / two_threads:.2f}x", *(f"{time * 1e6:.1f}" for time in latencies)])
    print_table(
        "Mweights/s and relative RMS error by effort; speedup with two threads; microseconds for one block", rows
    )


def compare_decoding() -> None:
    """Print the decoding throughput, with that of filling the output array and that of ggml."""
    weights = np.tile(workloads.load_pretrained_weights(16384), (2, 1))
    outputs = [np.ones(weights.shape, dtype) for dtype in ("float32", "float16", "bfloat16")]
    rows = [["format", *(label for out in outputs for label in (str(out.dtype), "of fill")), "ggml float32"]]
    for format in workloads.FORMATS:
        tensor, row = nq.encode(weights, format, effort="fast"), [format]
        for out in outputs:
            fill_output = partial(out.view(np.float32).fill, 1.5)  # NumPy's fill is slow for bfloat16
            decode_seconds, fill_seconds = measure_seconds(partial(nq.decode, tensor, out=out), fill_output)
            row += [f"{out.size / decode_seconds / 1e6:.0f}", f"{fill_seconds / decode_seconds:.0%}"]
        ggml_cell = ""
        if format in ggml_api.TYPE_IDS:
            ggml_call = partial(ggml_codec.decode_weights, tensor.data, format, outputs[0])
            ggml_cell = f"{weights.size / measure_seconds(ggml_call, round_count=3)[0] / 1e6:.0f}"
        rows.append([*row, ggml_cell])
    print_table(f"Decoding {weights.size / 1e6:.0f} million weights into `out`, in Mweights/s", rows)


def main() -> None:
    if not ggml_api.is_available():
        raise SystemExit("set GGML_LIB_DIR to a directory that contains libggml-base")
    nq.set_num_threads(1)
    backend_detail = nq.backends()["cpu"].detail
    print(f"nuqcodec {nq.__version__} ({backend_detail}); ggml {ggml_api.get_version()}; {workloads.MODEL_ID}")
    compare_encoding()
    report_efforts_and_threads()
    compare_decoding()


if __name__ == "__main__":
    main()
