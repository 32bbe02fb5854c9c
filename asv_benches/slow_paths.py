"""Time each feature on edge-case inputs against a baseline, and list the cases by descending slowdown.

python -m asv_benches.slow_paths [codec matmul files commands layers gpu]
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq
from asv_benches.support import gpu_workloads, workloads
from asv_benches.support.synthetic_models import SyntheticModel
from asv_benches.support.timing import measure_seconds, print_table
from nuqcodec.backend import Effort

_EFFORTS = get_args(Effort)
_MIN_ROUND_SECONDS = 0.02
_MATMUL_SIZES = [((4096, 4096), 1), ((4096, 4096), 256), ((32, 256), 1), ((8, 4096), 4096), ((32768, 256), 4)]
"""Pairs of the weights' shape (n, k) and the number of activation rows m."""


class Case(NamedTuple):
    """A call to time, and the baseline that it is compared with: another library, or a lower bound such as a copy."""

    name: str
    call: Callable[[], object]
    baseline_name: str
    baseline_call: Callable[[], object]


def _sample_normal(*shape: int) -> NDArray[np.float32]:
    values = np.random.default_rng(0).standard_normal(1 << 20, np.float32) / 50
    return np.resize(values[:-1], shape)


def generate_codec_cases(temporary_directory: Path) -> Iterator[Case]:
    """Yield cases for `encode`, `decode`, `prepare` and GPTQ on the CPU."""
    import gguf

    weights = _sample_normal(4096, 4096)
    inputs = {dtype: weights.astype(dtype) for dtype in ("bfloat16", "float16", "float64", ">f4")}
    inputs |= {"transposed": weights.T, "transposed bfloat16": inputs["bfloat16"].T}
    inputs |= {
        "stride 2": _sample_normal(4096, 8192)[:, ::2],
        "padded rows of 256": _sample_normal(65536, 288)[:, :256],
    }
    for format in ("Q8_0", "Q4_K"):
        baseline = partial(nq.encode, weights, format)
        for label, values in inputs.items():
            yield Case(f"encode {format}, {label}", partial(nq.encode, values, format), "contiguous float32", baseline)
    for shape in [(1, 32), (16, 256), (1024, 4096)]:
        values = _sample_normal(*shape)
        gguf_call = partial(gguf.quantize, values, gguf.GGMLQuantizationType.Q4_0)
        for effort in _EFFORTS:
            call = partial(nq.encode, values, "Q4_0", effort=effort)
            yield Case(f"encode Q4_0 {shape}, {effort}", call, "gguf.quantize", gguf_call)
    for format in ("Q4_K", "NUQ"):
        tensor, row_indices = nq.encode(weights, format, effort="fast"), np.arange(512) * 1031 % 4096
        prepared = nq.prepare(tensor)
        operands: dict[str, Any] = {format: tensor, f"{format}, prepared": prepared}
        for label, operand in operands.items():
            yield Case(
                f"decode {label}", partial(nq.decode, operand), "np.ones", partial(np.ones, weights.shape, np.float32)
            )
            for rows in (row_indices[:1], row_indices):
                name, take_rows = f"decode {len(rows)} rows of {label}", partial(weights.take, rows, 0)
                yield Case(name, partial(nq.decode, operand, rows=rows), "np.take on float32", take_rows)
        yield Case(f"prepare {format}", partial(nq.prepare, tensor), "array copy", tensor.data.copy)
        yield Case(f"unprepare {format}", partial(nq.unprepare, prepared), "array copy", tensor.data.copy)
    x = workloads.make_correlated_activations()
    gram = x.T @ x
    for sample_count in (len(x), None):
        name = f"Hessian, samples={sample_count}"
        yield Case(name, partial(nq.Hessian, gram, sample_count), "Cholesky", partial(np.linalg.cholesky, gram))
    weights = _sample_normal(4096, len(gram))
    gptq_call = partial(nq.encode, weights, "Q4_K", hessian=nq.Hessian(gram, len(x)))
    yield Case("encode Q4_K with GPTQ", gptq_call, "weights @ hessian", partial(np.matmul, weights, gram))


def generate_matmul_cases(temporary_directory: Path) -> Iterator[Case]:
    """Yield cases for `linear` on the CPU."""
    for format in ("Q4_K", "NUQ", "SFP", "Q8_K"):
        for shape, m in _MATMUL_SIZES:
            x, weights = _sample_normal(m, shape[1]), _sample_normal(*shape)
            prepared, numpy_call = (
                nq.prepare(nq.encode(weights, format, effort="fast")),
                partial(np.matmul, x, weights.T),
            )
            name = f"linear {format} {shape}, batch {m}"
            yield Case(name, partial(nq.linear, x, prepared), "NumPy", numpy_call)
            if format == "Q4_K":
                yield Case(f"{name}, exact", partial(nq.linear, x, prepared, precision="exact"), "NumPy", numpy_call)
    x, prepared = _sample_normal(256, 1024), nq.prepare(nq.encode(_sample_normal(1024, 1024), "Q4_K"))
    inputs = {dtype: x.astype(dtype) for dtype in ("bfloat16", "float16", "float64", ">f4")}
    baseline = partial(nq.linear, x, prepared)
    for label, values in (inputs | {"transposed": np.asfortranarray(x), "Q8_1": nq.encode(x, "Q8_1")}).items():
        yield Case(f"linear, x {label}", partial(nq.linear, values, prepared), "contiguous float32", baseline)
    for matrix_count, n in [(64, 512), (4096, 16)]:
        x, weights = _sample_normal(matrix_count, 1, 256), _sample_normal(matrix_count, n, 256)
        call = partial(nq.linear, x, nq.prepare(nq.encode(weights, "Q4_K")))
        yield Case(f"linear, {matrix_count} matrices of {n} rows", call, "NumPy", partial(np.matmul, x, weights.mT))


def _write_and_fsync(write_file: Callable[[], object], path: Path) -> None:
    write_file()
    with path.open() as file:
        os.fsync(file.fileno())


def _load_into_memory(path: Path) -> list[NDArray[Any]]:
    return [np.array(values) for values in nq.load(path).values()]


def _make_small_tensors() -> dict[str, NDArray[np.float32]]:
    return {f"layers.{index}.weight": values for index, values in enumerate(_sample_normal(5000, 32, 256))}


def generate_file_cases(temporary_directory: Path) -> Iterator[Case]:
    """Yield cases for `save` and `load`."""
    from safetensors.numpy import load_file, save_file

    baseline_path = temporary_directory / "baseline.safetensors"
    contents = {"5,000 small tensors": _make_small_tensors(), "one tensor of 268 MB": {"w": _sample_normal(8192, 8192)}}
    for label, arrays in contents.items():
        save_baseline = partial(_write_and_fsync, partial(save_file, arrays, baseline_path), baseline_path)
        load_baseline = partial(load_file, baseline_path)
        for suffix in (".safetensors", ".gguf"):
            path = temporary_directory / f"nuqcodec{suffix}"
            yield Case(f"save {suffix}, {label}", partial(nq.save, path, arrays), "safetensors", save_baseline)
            yield Case(f"load {suffix}, {label}", partial(_load_into_memory, path), "safetensors", load_baseline)


def _run_python(*args: object) -> None:
    subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)


def generate_cli_cases(temporary_directory: Path) -> Iterator[Case]:
    """Yield cases for the `nuqcodec` command, each in a new process."""
    run_cli = partial(_run_python, "-m", "nuqcodec")
    output_path, quantized_path = temporary_directory / "out.gguf", temporary_directory / "quantized.gguf"
    copy_script = "import sys, nuqcodec as nq; nq.save(sys.argv[2], nq.load(sys.argv[1]))"
    nq.save(small_tensors_path := temporary_directory / "small_tensors.gguf", _make_small_tensors())
    large_model = SyntheticModel(layer_count=4, hidden_size=2048, intermediate_size=8192)
    large_path = large_model.save(temporary_directory / "large.gguf")
    yield Case(
        "inspect", partial(run_cli, "inspect", large_path), "import numpy", partial(_run_python, "-c", "import numpy")
    )
    for label, source in {"5,000 small tensors": small_tensors_path, "540 MB": large_path}.items():
        run_cli("quantize", source, quantized_path, "Q4_K_M")
        commands: dict[str, list[object]] = {}
        for recipe in ("Q4_K_M", "Q4_0", "Q8_0", "F16", "NUQ"):
            destination = output_path.with_suffix(".safetensors") if recipe == "NUQ" else output_path
            commands[f"quantize {recipe}"] = ["quantize", source, destination, recipe]
        commands["quantize --target-bpw"] = ["quantize", source, output_path, "--target-bpw", 4]
        commands["dequantize"] = ["dequantize", "--type", "BF16", quantized_path, output_path]
        commands["compare"] = ["compare", source, quantized_path]
        copy_file = partial(_run_python, "-c", copy_script, source, output_path)
        for name, args in commands.items():
            yield Case(f"{name}, {label}", partial(run_cli, *args), "file copy", copy_file)


def generate_layer_cases(temporary_directory: Path, device: str = "cpu") -> Iterator[Case]:
    """Yield cases for `QuantLinear` and `QuantEmbedding` on `device`."""
    import torch

    from nuqcodec.torch import QuantEmbedding, QuantLinear

    def run_inference(layer: Any, x: Any) -> None:
        with torch.no_grad():
            layer(x)

    def run_training_step(layer: Any, x: Any) -> None:
        layer(x.detach().requires_grad_()).sum().backward()

    torch.set_num_threads(nq.get_num_threads())
    for dtype in (torch.float32, torch.bfloat16):
        for size, m in [(256, 1), (4096, 1), (4096, 16), (2048, 512)]:
            linear = torch.nn.Linear(size, size, dtype=dtype, device=device).requires_grad_(False)
            quant_linear, x = QuantLinear.from_linear(linear, "Q4_K"), torch.randn(m, size, dtype=dtype, device=device)
            for mode, run_layer in {"inference": run_inference, "training": run_training_step}.items():
                name = f"QuantLinear {size}, batch {m}, {dtype}, {mode}"
                yield Case(name, partial(run_layer, quant_linear, x), "nn.Linear", partial(run_layer, linear, x))
    embedding = torch.nn.Embedding(32768, 2048, device=device)
    quant_embedding = QuantEmbedding(nq.encode(embedding.weight.detach(), "Q4_K"))
    for token_count in (1, 512):
        token_ids = torch.arange(token_count, device=device) * 61
        call, baseline = (partial(run_inference, layer, token_ids) for layer in (quant_embedding, embedding))
        yield Case(f"QuantEmbedding, {token_count} tokens", call, "nn.Embedding", baseline)


def _generate_gpu_codec_cases(torch: Any) -> Iterator[Case]:
    host_weights = _sample_normal(4096, 4096)
    weights = torch.tensor(host_weights, device="cuda")
    inputs = {dtype: weights.to(getattr(torch, dtype)) for dtype in ("bfloat16", "float16", "float64")}
    inputs |= {"transposed": weights.T, "stride 2": weights.repeat(1, 2)[:, ::2]}
    baseline = partial(nq.encode, weights, "Q4_K")
    for label, values in inputs.items():
        yield Case(f"encode Q4_K, {label}", partial(nq.encode, values, "Q4_K"), "contiguous float32", baseline)
    for format, effort, values in itertools.product(
        ("Q4_K", "NUQ", "Q8_0"), _EFFORTS, (host_weights, host_weights[:1])
    ):
        name = f"encode {format} {values.shape} from the host, {effort}"
        cpu_call = partial(nq.encode, values, format, effort=effort)
        yield Case(name, partial(cpu_call, backend="cuda"), "CPU", cpu_call)
    for format in ("Q4_K", "NUQ"):
        tensor, rows = nq.encode(weights, format), torch.arange(512, device="cuda") * 1031 % 4096
        prepared = nq.prepare(tensor)
        operands: dict[str, Any] = {format: tensor, f"{format}, prepared": prepared}
        for label, operand in operands.items():
            yield Case(f"decode {label}", partial(nq.decode, operand), "float32 copy", weights.clone)
            decode_rows, select_rows = partial(nq.decode, operand, rows=rows), partial(weights.index_select, 0, rows)
            yield Case(f"decode 512 rows of {label}", decode_rows, "index_select on float32", select_rows)
        data = torch.as_tensor(tensor.data, device="cuda")
        yield Case(f"prepare {format}", partial(nq.prepare, tensor), "device copy", data.clone)
        yield Case(f"unprepare {format}", partial(nq.unprepare, prepared), "copy to host", data.cpu)


def _generate_gpu_matmul_cases(torch: Any) -> Iterator[Case]:
    sample_bfloat16 = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    cases = [*itertools.product(("Q4_K", "NUQ", "Q8_K"), _MATMUL_SIZES), ("NUQ", ((4096, 4001), 1))]
    for format, (shape, m) in [*cases, ("Q4_K", ((64, 512, 256), 1)), ("Q4_K", ((4096, 16, 256), 1))]:
        x, weights = sample_bfloat16(*shape[:-2], m, shape[-1]), sample_bfloat16(*shape)
        tensor, baseline = nq.encode(weights, format, effort="fast"), partial(torch.matmul, x, weights.mT)
        name, prepared = f"linear {format} {shape}, batch {m}", nq.prepare(tensor)
        yield Case(name, partial(nq.linear, x, prepared), "bfloat16", baseline)
        if format == "Q4_K" and shape == (4096, 4096):
            yield Case(f"{name}, unprepared", partial(nq.linear, x, tensor), "bfloat16", baseline)
            inputs = {"transposed": x.T.contiguous().T, "float64": x.double(), "Q8_1": nq.encode(x, "Q8_1")}
            for label, values in inputs.items():
                yield Case(f"{name}, x {label}", partial(nq.linear, values, prepared), "bfloat16", baseline)
            baseline = partial(torch.matmul, x.float(), weights.float().T)
            yield Case(f"{name}, exact", partial(nq.linear, x, prepared, precision="exact"), "float32", baseline)


def generate_gpu_cases(temporary_directory: Path) -> Iterator[Case]:
    """Yield the codec, matmul and layer cases on the GPU. Each call includes a device synchronization."""
    torch = gpu_workloads.import_cuda_torch()

    def run_and_synchronize(call: Callable[[], object]) -> None:
        call()
        torch.cuda.synchronize()

    layer_cases = generate_layer_cases(temporary_directory, "cuda")
    for case in itertools.chain(_generate_gpu_codec_cases(torch), _generate_gpu_matmul_cases(torch), layer_cases):
        call, baseline = partial(run_and_synchronize, case.call), partial(run_and_synchronize, case.baseline_call)
        call()  # the first calls compile kernels
        baseline()
        yield Case(case.name, call, case.baseline_name, baseline)


def _measure_case(case: Case) -> tuple[float, list[str]]:
    """Return the case's slowdown relative to its baseline, and its table row."""
    calls = case.call, case.baseline_call
    max_seconds = max(measure_seconds(*calls, round_count=1))
    round_count, calls_per_round = 3 if max_seconds < 0.5 else 1, int(_MIN_ROUND_SECONDS / max_seconds) + 1
    seconds, baseline_seconds = measure_seconds(*calls, round_count=round_count, calls_per_round=calls_per_round)
    slowdown = seconds / baseline_seconds
    row = [case.name, f"{seconds * 1e3:.3f}", case.baseline_name, f"{baseline_seconds * 1e3:.3f}", f"{slowdown:.2f}"]
    return slowdown, row


SECTIONS: dict[str, Callable[[Path], Iterator[Case]]] = {
    "codec": generate_codec_cases,
    "matmul": generate_matmul_cases,
    "files": generate_file_cases,
    "commands": generate_cli_cases,
    "layers": generate_layer_cases,
    "gpu": generate_gpu_cases,
}


def main() -> None:
    default_sections = [name for name in SECTIONS if name != "gpu" or nq.backends()["cuda"].available]
    parser = argparse.ArgumentParser(description=__doc__)
    sections_help = f"any of {', '.join(SECTIONS)} (default: all that this machine supports)"
    parser.add_argument("sections", nargs="*", default=default_sections, metavar="SECTION", help=sections_help)
    for name in parser.parse_args().sections:
        with tempfile.TemporaryDirectory() as temporary_directory:
            results = [_measure_case(case) for case in SECTIONS[name](Path(temporary_directory))]
        rows = [row for _, row in sorted(results, reverse=True)]
        print_table(f"{name}, threads: {nq.get_num_threads()}", [["case", "ms", "baseline", "ms", "slowdown"], *rows])


if __name__ == "__main__":
    main()
