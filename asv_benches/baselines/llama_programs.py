"""Runs llama.cpp's command-line programs from the directory LLAMA_BIN_DIR, and parses their output."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_CONTEXT_LENGTH = 512
_MAX_ATTEMPTS = 10
_METRIC_LABELS = {
    "kl_divergence": r"Mean +KLD",
    "original_perplexity": r"Mean PPL\(base\)",
    "perplexity": r"Mean PPL\(Q\)",
    "perplexity_ratio": r"Mean PPL\(Q\)/PPL\(base\)",
    "top_token_agreement": r"Same top p",
}
"""For each metric of `nuqcodec evaluate`, a regular expression for its label in llama-perplexity's output."""


def build_command(program: str, *args: object) -> list[str]:
    """Return the argument list that runs `llama-{program}` with `args`."""
    return [str(Path(os.environ["LLAMA_BIN_DIR"], f"llama-{program}")), *map(str, args)]


def run_program(program: str, *args: object) -> str:
    """Run `llama-{program}`, and return its merged stdout and stderr. A nonzero exit code raises RuntimeError."""
    result = subprocess.run(
        build_command(program, *args), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    output = result.stdout.decode(errors="replace")
    if result.returncode:
        raise RuntimeError(f"llama-{program} failed with exit code {result.returncode}:\n{output[-3000:]}")
    return output


def get_selected_types(model_path: Path, recipe: str, *options: object) -> dict[str, str]:
    """Return the type that `llama-quantize --dry-run` selects for each tensor, in its output order."""
    output = run_program("quantize", "--dry-run", *options, model_path, recipe)
    matches = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) .* type = +(\w+), .*MiB(?: \((\w+)\))?$", output, re.MULTILINE)
    return {name: (output_type or input_type).upper() for name, input_type, output_type in matches}


def save_logits(model_path: Path, text_path: Path, logits_path: Path, chunk_count: int) -> None:
    """Write the model's predictions for `chunk_count` chunks of 512 tokens, as the reference for `evaluate_model`."""
    options = ["-c", _CONTEXT_LENGTH, "--chunks", chunk_count, "--kl-divergence-base", logits_path]
    run_program("perplexity", "-m", model_path, "-f", text_path, *options)


def save_imatrix(model_path: Path, text_path: Path, imatrix_path: Path, chunk_count: int) -> None:
    """Write llama-imatrix's importance matrix for `chunk_count` chunks of 512 tokens."""
    options = ["-c", _CONTEXT_LENGTH, "--chunks", chunk_count, "--no-ppl", "-o", imatrix_path]
    run_program("imatrix", "-m", model_path, "-f", text_path, *options)


def read_logits(logits_path: Path) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Read a file written by `save_logits`.

    Returns:
        The token IDs, of shape (chunks, context length), and the log-probabilities at the scored positions, of shape
        (chunks, scored positions, vocabulary size).
    """
    context_length, vocab_size, chunk_count = map(int, np.fromfile(logits_path, np.int32, 3, offset=8))
    tokens = np.fromfile(logits_path, np.int32, chunk_count * context_length, offset=20).reshape(chunk_count, -1)
    row_dtype = np.dtype([("scale", "f4"), ("min", "f4"), ("codes", "u2", vocab_size + vocab_size % 2)])
    rows = np.fromfile(logits_path, row_dtype, offset=20 + tokens.nbytes).reshape(chunk_count, -1, 1)
    return tokens, rows["min"] + rows["scale"] * rows["codes"][..., 0, :vocab_size]


def evaluate_model(model_path: Path, logits_path: Path) -> dict[str, tuple[float, float]]:
    """Compare a model with saved logits, and return (value, standard error) under nuqcodec's name for each metric."""
    options = ["-c", _CONTEXT_LENGTH, "--kl-divergence-base", logits_path, "--kl-divergence"]
    for _ in range(_MAX_ATTEMPTS):  # some builds can exit before their logging thread has flushed
        output, metrics = run_program("perplexity", "-m", model_path, *options), {}
        for name, label in _METRIC_LABELS.items():
            if match := re.search(rf"^{label} *: +(\S+) \S+ +(\S+)( %)?", output, re.MULTILINE):
                divisor = 100 if match[3] else 1
                metrics[name] = float(match[1]) / divisor, float(match[2]) / divisor
        if len(metrics) == len(_METRIC_LABELS):
            return metrics
    raise RuntimeError(f"llama-perplexity's output lacked metrics in {_MAX_ATTEMPTS} attempts:\n{output[-3000:]}")


def measure_kl_divergence(model_path: Path, logits_path: Path) -> tuple[float, float]:
    """Return the mean KL divergence of a model from saved logits, and its standard error."""
    return evaluate_model(model_path, logits_path)["kl_divergence"]


def measure_tokens_per_second(model_path: Path, prompt_length: int, generated_count: int, thread_count: int) -> float:
    """Return llama-bench's rate of prompt processing or generation. `prompt_length` or `generated_count` must be 0."""
    options = ["-p", prompt_length, "-n", generated_count, "-t", thread_count, "-r", 1, "-o", "json"]
    return float(re.findall(r'"avg_ts": ([0-9.]+)', run_program("bench", "-m", model_path, *options))[0])
