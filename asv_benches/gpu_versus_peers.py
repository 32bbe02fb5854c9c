"""Compare the speed of the CUDA backend with ggml, cuBLAS, bitsandbytes and Humming.

GGML_LIB_DIR=directory/with/libggml-cuda python -m asv_benches.gpu_versus_peers [SECTION ...]
"""

import argparse
import itertools
from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean

import nuqcodec as nq
from asv_benches.baselines import ggml_api, gpu_matmul
from asv_benches.support import gpu_workloads
from asv_benches.support.gpu_experts import EXPERT_SHAPES, measure_indexed_linear_microseconds
from asv_benches.support.gpu_workloads import MAIN_SHAPES, OTHER_SHAPES, measure_linear_microseconds
from asv_benches.support.timing import measure_seconds, print_table
from asv_benches.support.workloads import K_QUANTS

BATCH_SIZES = (1, 2, 3, 4, 8, 16, 24, 64, 128, 512, 4096)
SMALL_BATCH_SIZES = (1, 4, 8, 16, 64)
TOKEN_COUNTS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
FOUR_BIT_FORMATS = ("Q4_K", "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "NUQ")


def _format_shape(shape: tuple[int, int]) -> str:
    return f"{shape[0]}x{shape[1]}"


def compare_with_ggml() -> None:
    """Print the matmul speedup over ggml by format, shape and batch size."""
    times, speedups = {}, {}
    all_formats, all_shapes = list(ggml_api.TYPE_IDS), MAIN_SHAPES + OTHER_SHAPES
    for format, shape in itertools.product(all_formats, all_shapes):
        ggml_times = gpu_matmul.measure_ggml_microseconds(format, shape, BATCH_SIZES)
        for m, ggml_time in zip(BATCH_SIZES, ggml_times, strict=True):
            times[format, shape, m] = measure_linear_microseconds(format, shape, m)
            speedups[format, shape, m] = ggml_time / times[format, shape, m]

    def get_speedups(formats: Sequence[str], shapes: Sequence[tuple[int, int]], m: int) -> list[float]:
        return [speedups[format, shape, m] for format in formats for shape in shapes]

    def format_mean_row(label: str, formats: Sequence[str], shapes: Sequence[tuple[int, int]]) -> list[str]:
        return [label, *(f"{geometric_mean(get_speedups(formats, shapes, m)):.2f}" for m in BATCH_SIZES)]

    header = ["batch", *map(str, BATCH_SIZES)]
    rows = [header, format_mean_row("K-quants", K_QUANTS, MAIN_SHAPES)]
    rows += [format_mean_row(format, [format], MAIN_SHAPES) for format in all_formats]
    print_table(f"Speedup over ggml {ggml_api.get_version()}: geometric mean over the four main shapes", rows)
    rows = [header, *(format_mean_row(_format_shape(shape), K_QUANTS, [shape]) for shape in all_shapes)]
    rows.append(["minimum", *(f"{min(get_speedups(all_formats, all_shapes, m)):.2f}" for m in BATCH_SIZES)])
    print_table("Speedup of the K-quants by shape, and the minimum over all formats and shapes", rows)
    for format, shape, m in sorted(speedups, key=speedups.__getitem__)[:8]:
        print(f"{format} {_format_shape(shape)}, batch {m}: {speedups[format, shape, m]:.2f}")
    rows = [[_format_shape(shape), *(f"{times['Q4_K', shape, m]:.1f}" for m in BATCH_SIZES)] for shape in all_shapes]
    print_table("Q4_K time in microseconds", [header, *rows])
    bandwidths = [
        nq.Format(format).packed_size(n * k) / times[format, (n, k), 1] / 1e6
        for format in K_QUANTS
        for n, k in MAIN_SHAPES
    ]
    print(f"Read bandwidth of K-quant weights at batch 1: {geometric_mean(bandwidths):.2f} TB/s")


def compare_with_cublas() -> None:
    """Print the speedup of the 4-bit formats over cuBLAS on bfloat16 weights."""
    cases = list(itertools.product(MAIN_SHAPES, SMALL_BATCH_SIZES))
    cublas_times = {case: gpu_matmul.measure_cublas_microseconds(*case) for case in cases}
    rows = [["batch", *map(str, SMALL_BATCH_SIZES)]]
    for format in FOUR_BIT_FORMATS:
        speedups = {case: cublas_times[case] / measure_linear_microseconds(format, *case, "bfloat16") for case in cases}
        columns = [[speedups[shape, m] for shape in MAIN_SHAPES] for m in SMALL_BATCH_SIZES]
        rows.append([format, *(f"{geometric_mean(column):.2f} ({min(column):.2f})" for column in columns)])
    print_table("Speedup over bfloat16 cuBLAS, bfloat16 activations: geometric mean (minimum) over four shapes", rows)


def compare_nuq_with_nf4() -> None:
    """Print NUQ's speed relative to bitsandbytes' NF4 and to Q4_K."""
    batch_sizes = SMALL_BATCH_SIZES[:-1]
    rows = [["batch", *map(str, batch_sizes)]]
    for shape in MAIN_SHAPES:
        nuq_times, q4_k_times = (
            [measure_linear_microseconds(format, shape, m, "bfloat16") for m in batch_sizes]
            for format in ("NUQ", "Q4_K")
        )
        nf4_times = [gpu_matmul.measure_nf4_microseconds(shape, m) for m in batch_sizes]
        columns = zip(nuq_times, nf4_times, q4_k_times, strict=True)
        rows.append([_format_shape(shape), *(f"{nf4 / nuq:.2f} ({nuq / q4_k:.2f})" for nuq, nf4, q4_k in columns)])
    print_table("NUQ speedup over bitsandbytes NF4 (NUQ time / Q4_K time)", rows)


def compare_experts_with_ggml() -> None:
    """Print the speedup of `indexed_linear` over ggml's `mul_mat_id`."""
    rows = [["tokens", *map(str, TOKEN_COUNTS)]]
    for format, (name, shape) in itertools.product(("Q4_K", "Q6_K"), EXPERT_SHAPES.items()):
        ggml_times = gpu_matmul.measure_ggml_indexed_microseconds(format, shape, TOKEN_COUNTS)
        times = [measure_indexed_linear_microseconds(format, shape, count, "float32") for count in TOKEN_COUNTS]
        rows.append([f"{format} {name}", *(f"{ggml / time:.2f}" for ggml, time in zip(ggml_times, times, strict=True))])
    print_table(f"Speedup of indexed_linear over ggml {ggml_api.get_version()}, float32 activations", rows)


def compare_experts_with_humming() -> None:
    """Print the time of `indexed_linear`, and its speed relative to Humming's int4 experts."""
    rows = [["tokens", *map(str, TOKEN_COUNTS)]]
    for name, shape in EXPERT_SHAPES.items():
        humming_times = gpu_matmul.measure_humming_indexed_microseconds(shape, TOKEN_COUNTS)
        for format in ("Q4_K", "Q6_K"):
            times = [measure_indexed_linear_microseconds(format, shape, count, "bfloat16") for count in TOKEN_COUNTS]
            cells = (f"{humming / time:.2f} ({time:.1f})" for humming, time in zip(humming_times, times, strict=True))
            rows.append([f"{format} {name}", *cells])
    print_table("Speedup of indexed_linear over Humming's int4 (time in microseconds), bfloat16 activations", rows)


def report_other_kernels() -> None:
    """Print matmul times for exact precision, Q8_1 activations and the flat formats."""
    batch_sizes, shape = (*SMALL_BATCH_SIZES, 512), MAIN_SHAPES[1]
    rows = [["batch", *map(str, batch_sizes)]]
    for format, dtype, precision in [
        ("Q4_K", "float32", "exact"),
        ("Q4_K", "Q8_1", "fast"),
        ("NUQ", "float32", "fast"),
        ("SFP", "float32", "fast"),
    ]:
        times = [measure_linear_microseconds(format, shape, m, dtype, precision) for m in batch_sizes]
        rows.append([f"{format}, {dtype}, {precision}", *(f"{time:.1f}" for time in times)])
    print_table(f"Time in microseconds for {_format_shape(shape)} weights", rows)


def report_codec_speed() -> None:
    """Print the encoding throughput, and the bandwidth of decoding and of `quantize_q8_1` relative to memcpy."""
    rows = [["format", "encode", "with importance", "float32", "bfloat16", "prepared: float32", "bfloat16"]]
    for format in nq.formats():
        rates = [gpu_workloads.measure_encode_throughput(format, has_importance) for has_importance in (False, True)]
        efficiencies = [
            gpu_workloads.measure_decode_efficiency(format, dtype, is_prepared)
            for is_prepared, dtype in itertools.product((False, True), ("float32", "bfloat16"))
        ]
        rows.append([format, *(f"{rate / 1e9:.1f}" for rate in rates), *(f"{value:.0%}" for value in efficiencies)])
    bandwidth = gpu_workloads.measure_memcpy_bandwidth() / 1e6
    print_table(f"Encoding in Gweights/s, and decoding bandwidth relative to memcpy ({bandwidth:.2f} TB/s)", rows)
    for layout, dtype in itertools.product(("mmq", "rows"), ("float32", "bfloat16")):
        print(f"quantize_q8_1, {layout}, {dtype}: {gpu_workloads.measure_q8_1_efficiency(layout, dtype):.0%}")


def report_gptq_time() -> None:
    """Print the time of the Hessian factorization, and of GPTQ on the GPU and on the CPU."""
    torch = gpu_workloads.import_cuda_torch()
    rows = [["shape", "factorization", "Q4_K", "on the CPU", "NUQ", "on the CPU"]]
    for n, k in MAIN_SHAPES[:3]:
        weights, x = (torch.randn(row_count, k, device="cuda") for row_count in (n, 16384))
        x += x[:, :64] @ torch.randn(64, k, device="cuda") / 4
        factorize_hessian = partial(nq.Hessian, x.T @ x, len(x))
        times, hessian = measure_seconds(factorize_hessian, round_count=1), factorize_hessian()
        operands = weights.bfloat16(), weights.bfloat16().cpu()
        for format in ("Q4_K", "NUQ"):
            calls = [partial(nq.encode, operand, format, hessian=hessian) for operand in operands]
            times += measure_seconds(*calls, round_count=2)
        rows.append([_format_shape((n, k)), *(f"{1e3 * time:.1f}" for time in times)])
    print_table(f"GPTQ time in milliseconds; the CPU uses {nq.get_num_threads()} threads", rows)


def report_host_overhead() -> None:
    """Print the host time of one `nq.linear`, and the latency of the first call."""
    rows = [["batch", "default stream", "without out", "side stream", "without out"]]
    for m in (1, 64):
        cases = itertools.product((False, True), (True, False))
        rows.append([str(m), *(f"{gpu_workloads.measure_host_microseconds(m, *case):.1f}" for case in cases)])
    print_table("Host time per nq.linear call in microseconds", rows)
    print(f"First call with an empty kernel cache: {gpu_workloads.measure_first_call_seconds():.1f} s")


SECTIONS = {
    "ggml": compare_with_ggml,
    "cublas": compare_with_cublas,
    "nuq": compare_nuq_with_nf4,
    "experts_ggml": compare_experts_with_ggml,
    "experts_humming": compare_experts_with_humming,
    "other_kernels": report_other_kernels,
    "codec": report_codec_speed,
    "gptq": report_gptq_time,
    "host": report_host_overhead,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    section_names = parser.parse_args().sections or SECTIONS
    print(f"nuqcodec {nq.__version__} ({nq.backends()['cuda'].detail})")
    for name in section_names:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
