"""Compare quantized transformers models with unquantized ones and with llama.cpp. LLAMA_BIN_DIR holds its programs."""

import argparse
import copy
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nuqcodec as nq
from asv_benches.baselines import llama_programs
from asv_benches.support import torch_models
from asv_benches.support.synthetic_models import SyntheticModel
from asv_benches.support.timing import measure_seconds, print_table
from asv_benches.support.torch_models import (
    EXPERT_CASES,
    GRANITE_MODEL_ID,
    LLAMA_8B_CONFIG,
    QWEN3_30B_CONFIG,
    SHORT_PROMPT_LENGTH,
    make_expert_case_call,
    make_generate_call,
    make_graph_generate_call,
    make_random_model,
)
from nuqcodec import models

_LONG_PROMPT_LENGTH = 512
_TOKEN_COUNT, _GRAPH_TOKEN_COUNT = 64, 256


def _get_total_file_size(path: Path) -> int:
    return sum(shard_path.stat().st_size for shard_path in nq.load(path).paths)


def _quantize_models(args: argparse.Namespace, output_directory: Path) -> tuple[Path, Path]:
    """Quantize --model and --gguf, and return the paths of the checkpoint directory and the GGUF file."""
    models.quantize(args.model, checkpoint_path := output_directory / "quantized", args.recipe)
    models.quantize(args.gguf, gguf_path := output_directory / "quantized.gguf", args.recipe)
    return checkpoint_path, gguf_path


def compare_cpu_speed(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print median token rates. Rounds are interleaved, since the memory bandwidth of a shared machine drifts."""
    import torch
    from transformers import AutoModelForCausalLM

    import nuqcodec.torch
    from nuqcodec.torch.custom_ops import select_matmul_dtype

    checkpoint_path, gguf_path = _quantize_models(args, temporary_directory)
    thread_count = nq.get_num_threads()
    variants = {
        "from_pretrained": AutoModelForCausalLM.from_pretrained(checkpoint_path),
        "from_gguf": nuqcodec.torch.from_gguf(gguf_path),
        "torch float32": AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        "torch bfloat16": AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16),
    }
    generation_rates: dict[str, list[float]] = {name: [] for name in [*variants, "llama.cpp"]}
    prompt_rates: dict[str, list[float]] = {name: [] for name in generation_rates}
    for round_index in range(args.rounds):
        for name, model in variants.items():
            token_count = _TOKEN_COUNT // 4 if name.startswith("torch") else _TOKEN_COUNT
            make_generate_call(model, 1, 2)()  # warm-up
            [seconds] = measure_seconds(make_generate_call(model, 1, token_count), round_count=1)
            generation_rates[name].append(token_count / seconds)
            # Without hardware support for bfloat16, this prompt takes minutes, so it is measured only once.
            if round_index == 0 or name != "torch bfloat16" or select_matmul_dtype(model.device) == torch.bfloat16:
                [seconds] = measure_seconds(make_generate_call(model, _LONG_PROMPT_LENGTH, 1), round_count=1)
                prompt_rates[name].append(_LONG_PROMPT_LENGTH / seconds)
        for rates, counts in ((generation_rates, (0, _TOKEN_COUNT)), (prompt_rates, (_LONG_PROMPT_LENGTH, 0))):
            rates["llama.cpp"].append(llama_programs.measure_tokens_per_second(gguf_path, *counts, thread_count))
    rows = [["", "generation", "prompt"]]
    for name in generation_rates:
        rows.append([name, *(f"{statistics.median(rates[name]):.1f}" for rates in (generation_rates, prompt_rates))])
    print_table(f"Tokens per second on {thread_count} threads", rows)


def report_peak_memory(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the peak RSS of loading a quantized model and generating with it."""
    rows = [["", "prompt", "file, MB", "above import torch", "above all imports"]]
    for path in _quantize_models(args, temporary_directory):
        file_megabytes = _get_total_file_size(path) / 1e6
        for prompt_length in (SHORT_PROMPT_LENGTH, _LONG_PROMPT_LENGTH):
            ratios = [peak / file_megabytes for peak in torch_models.measure_peak_megabytes(str(path), prompt_length)]
            rows.append([path.name, str(prompt_length), f"{file_megabytes:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table("Peak memory as a multiple of the file size", rows)


def _make_gpu_calls(model: Any, batch_size: int) -> dict[str, Callable[[], object]]:
    return {
        "generate": make_generate_call(
            model, SHORT_PROMPT_LENGTH, _GRAPH_TOKEN_COUNT, batch_size, cache_implementation="static"
        ),
        "compiled graph": make_graph_generate_call(model, _GRAPH_TOKEN_COUNT, batch_size, is_compiled=True),
        "uncompiled graph": make_graph_generate_call(model, _GRAPH_TOKEN_COUNT, batch_size, is_compiled=False),
        "no graph": make_generate_call(model, SHORT_PROMPT_LENGTH, _TOKEN_COUNT, batch_size),
    }


def compare_gpu_speed(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the token rates of quantized and bfloat16 weights, with and without CUDA graphs."""
    import torch

    rows = [["", "batch", "bfloat16", args.recipe, "speedup"]]
    for batch_size in args.batches:
        torch.compiler.reset()  # otherwise the second batch size would be compiled with dynamic shapes
        variants = [make_random_model("llama", recipe, "cuda", **LLAMA_8B_CONFIG) for recipe in (args.recipe, None)]
        quantized_calls, baseline_calls = (_make_gpu_calls(model, batch_size) for model in variants)
        for name in baseline_calls:
            times = measure_seconds(baseline_calls[name], quantized_calls[name], round_count=args.rounds)
            token_count = _TOKEN_COUNT if name == "no graph" else _GRAPH_TOKEN_COUNT
            rates = (f"{batch_size * token_count / time:.0f}" for time in times)
            rows.append([name, str(batch_size), *rates, f"{times[0] / times[1]:.2f}"])
    print_table("Tokens per second with the shapes of Llama 3 8B", rows)


def _copy_with_experts_implementation(model: Any, implementation: str) -> Any:
    """Return a copy of `model` that shares its weights. The implementation "default" is what transformers selects."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    duplicate = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if implementation == "grouped_mm":  # under this name, some versions of `generate` switch to batched_mm on a GPU
        ALL_EXPERTS_FUNCTIONS.register(implementation := "always_grouped_mm", ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    if implementation != "default":
        duplicate.set_experts_implementation(implementation)
    return duplicate


def compare_gpu_experts_speed(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the token rates of a quantized mixture of experts, and of bfloat16 with each experts implementation."""
    import torch

    quantized, baseline = (
        make_random_model("qwen3_moe", recipe, "cuda", **QWEN3_30B_CONFIG) for recipe in (args.recipe, None)
    )
    for case in args.cases:
        torch.compiler.reset()  # otherwise the second batch size would be compiled with dynamic shapes
        # `generate` selects batched_mm where that is faster, but a graph that bypasses `generate` must name it.
        implementations = args.implementations or ["batched_mm" if "graph" in case else "default", "grouped_mm"]
        variants = {args.recipe: quantized}
        variants |= {f"bfloat16, {name}": _copy_with_experts_implementation(baseline, name) for name in implementations}
        generated_count = _TOKEN_COUNT // 2 if "eager" in case else _TOKEN_COUNT * 2
        calls = [make_expert_case_call(model, case, generated_count) for model in variants.values()]
        times = measure_seconds(*(call for call, _ in calls), round_count=1 + args.rounds)  # the first round compiles
        rows = [["", "tokens per second", "over the fastest bfloat16"]]
        for name, (_, token_count), time in zip(variants, calls, times, strict=True):
            rows.append([name, f"{token_count / time:.0f}", f"{min(times[1:]) / time:.2f}"])
        print_table(f"Eight layers of Qwen3-30B-A3B: {case}", rows)


def compare_cpu_experts_speed(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the generation rates of Granite: quantized, and in each float dtype with each experts implementation."""
    import torch
    from transformers import AutoModelForCausalLM

    import nuqcodec.torch  # noqa: F401

    models.quantize(GRANITE_MODEL_ID, checkpoint_path := temporary_directory / "quantized", args.recipe)
    variants = {}
    for dtype in (torch.float32, torch.bfloat16):
        dtype_name = str(dtype).removeprefix("torch.")
        variants[f"{args.recipe}, {dtype_name}"] = AutoModelForCausalLM.from_pretrained(checkpoint_path, dtype=dtype)
        baseline = AutoModelForCausalLM.from_pretrained(GRANITE_MODEL_ID, dtype=dtype)
        for implementation in args.implementations or ("eager", "grouped_mm", "batched_mm"):
            variants[f"{dtype_name}, {implementation}"] = _copy_with_experts_implementation(baseline, implementation)
    token_count = _TOKEN_COUNT // 4
    calls = [make_generate_call(model, 1, token_count) for model in variants.values()]
    times = measure_seconds(*calls, round_count=args.rounds)
    rows = [[name, f"{token_count / time:.1f}"] for name, time in zip(variants, times, strict=True)]
    print_table(f"Tokens per second on {nq.get_num_threads()} threads", rows)


def report_kl_divergence(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the metrics of `nuqcodec evaluate` for each recipe and precision, running the original model only once."""
    from nuqcodec.models.evaluation import Evaluation
    from nuqcodec.torch import set_precision
    from nuqcodec.torch.calibration.datasets import read_text, tokenize_into_chunks
    from nuqcodec.torch.calibration.language_model import LanguageModel
    from nuqcodec.torch.evaluation import compute_scored_logits, compute_token_metrics

    original = LanguageModel(args.model)
    text = read_text(args.text, require_whole_file=False)
    chunks = tokenize_into_chunks(text, original.tokenizer, original.bos_token_id, 512, args.chunks)
    model, output_path = original.load_model("cpu"), temporary_directory / "quantized"
    references = [compute_scored_logits(model, chunk) for chunk in chunks]
    rows = []
    for recipe, precision in itertools.product(args.recipes, args.precisions):
        models.quantize(args.model, output_path, recipe)
        model = LanguageModel(output_path).load_model("cpu")
        if precision != "default":
            set_precision(model, precision)
        chunk_scores = [
            compute_token_metrics(reference, compute_scored_logits(model, chunk), chunk)
            for reference, chunk in zip(references, chunks, strict=True)
        ]
        result = Evaluation.from_scores(chunk_scores, precision)
        row = [recipe, precision, f"{_get_total_file_size(output_path) / 1e6:.0f}"]
        row += [f"{value:.5f}" for value in result.kl_divergence]
        rows.append([*row, f"{result.perplexity_ratio.value:.3f}", f"{result.top_token_agreement.value:.1%}"])
    header = ["recipe", "precision", "MB", "KL divergence", "standard error", "perplexity ratio", "top-1 agreement"]
    print_table(f"Evaluated on {len(chunks)} chunks", [header, *sorted(rows, key=lambda row: int(row[2]))])


def report_calibration_time(args: argparse.Namespace, temporary_directory: Path) -> None:
    """Print the time to calibrate random weights with the shapes of SmolLM2-1.7B on synthetic text."""
    from nuqcodec.torch import Calibration

    text_path, output_path = temporary_directory / "text", temporary_directory / "out.gguf"
    text_path.write_text(" ".join(str(number**3) for number in range(3000)))
    large_model = SyntheticModel(
        layer_count=args.layers,
        hidden_size=2048,
        intermediate_size=8192,
        head_count=32,
        kv_head_count=32,
        vocab_size=49152,
    )
    sources = {temporary_directory / "small.gguf": SyntheticModel(), temporary_directory / "large.gguf": large_model}
    for source, model in sources.items():
        nq.save(source, model.make_tensors(), model.make_bpe_metadata())
    rows = [["device", "seconds"]]
    for device in args.devices:
        _, report = (  # the small model is a warm-up that compiles the kernels
            models.quantize(source, output_path, args.recipe, calibration=Calibration(text_path, device=device))
            for source in sources
        )
        rows.append([device, f"{report.seconds:.0f}"])
    print_table(f"Calibration time with {nq.get_num_threads()} threads", rows)


def _list_default_recipes() -> list[str]:
    """Return the recipes that quantize and do not require an imatrix."""
    from nuqcodec.models.planning.recipes import FLOAT_WEIGHT_TYPES, RECIPES

    return [
        name
        for name, recipe in RECIPES.items()
        if recipe.default not in (None, *FLOAT_WEIGHT_TYPES) and not recipe.needs_imatrix
    ]


SECTIONS = {
    "cpu": compare_cpu_speed,
    "memory": report_peak_memory,
    "gpu": compare_gpu_speed,
    "cpu-experts": compare_cpu_experts_speed,
    "gpu-experts": compare_gpu_experts_speed,
    "divergence": report_kl_divergence,
    "calibration": report_calibration_time,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS, help="the measurement to run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="checkpoint directory or hub ID")
    parser.add_argument("--gguf", type=Path, help="cpu, memory: --model as converted by llama.cpp")
    parser.add_argument("--recipe", default="Q4_K_M", help="the recipe for all sections except divergence")
    parser.add_argument("--rounds", type=int, default=5, help="number of timing rounds")
    parser.add_argument(
        "--cases", nargs="+", choices=EXPERT_CASES, default=EXPERT_CASES, help="gpu-experts: what to run"
    )
    parser.add_argument("--implementations", nargs="+", help="cpu-experts, gpu-experts: those of the float baselines")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8], help="gpu: batch sizes")
    parser.add_argument("--recipes", nargs="+", default=_list_default_recipes(), help="divergence: recipes to evaluate")
    parser.add_argument("--precisions", nargs="+", default=["default"], help="divergence: matmul precisions")
    parser.add_argument("--text", type=Path, help="divergence: text file to evaluate on")
    parser.add_argument("--chunks", type=int, default=8, help="divergence: number of 512-token chunks from --text")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"], help="calibration: devices to run on")
    parser.add_argument("--layers", type=int, default=24, help="calibration: number of transformer blocks")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        SECTIONS[args.section](args, Path(temporary_directory))


if __name__ == "__main__":
    main()
