"""Compare whole-model quantization with llama-quantize. LLAMA_BIN_DIR holds llama.cpp's programs.

The imatrix of each MODEL.gguf is read from MODEL.imatrix.gguf. Section "export" also needs llama.cpp's source, for its
converter, in LLAMA_CPP_DIR.
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import nuqcodec as nq
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import MODEL_17B
from asv_benches.support.timing import measure_process, print_table
from nuqcodec import models

QUANTIZE_COMMAND = [sys.executable, "-m", "nuqcodec", "quantize"]
_SAVE_MODEL_SCRIPT = """
import pathlib, sys
from asv_benches.support.synthetic_models import MODEL_17B
MODEL_17B.save(pathlib.Path(sys.argv[1]))
"""


def _get_imatrix_path(model_path: Path) -> Path:
    return model_path.with_suffix(".imatrix.gguf")


def _parse_recipe(spec: str, model_path: Path) -> tuple[str, Path | None]:
    """Return the recipe of a --recipes entry, and the imatrix's path if the entry ends with "+"."""
    return spec.removesuffix("+"), _get_imatrix_path(model_path) if spec.endswith("+") else None


def _make_imatrix_options(imatrix_path: Path | None) -> list[str]:
    return ["--imatrix", str(imatrix_path)] if imatrix_path else []


def _measure_and_delete_output(argv: list[str], output_path: Path) -> tuple[float, float]:
    seconds_and_megabytes = measure_process(argv)
    output_path.unlink()
    return seconds_and_megabytes


def compare_types(model_path: Path, temporary_directory: Path, args: argparse.Namespace) -> None:
    """Print, for each of llama.cpp's recipes, how many tensors get a different type from llama-quantize's."""
    from nuqcodec.models.planning.recipes import RECIPES

    recipe_names = [name for name, recipe in RECIPES.items() if recipe.file_type is not None]
    for recipe, imatrix_path in itertools.product(recipe_names, (None, _get_imatrix_path(model_path))):
        expected = llama_programs.get_selected_types(model_path, recipe, *_make_imatrix_options(imatrix_path))
        entries = models.quantize(model_path, None, recipe, imatrix=imatrix_path, dry_run=True).tensors
        mismatch_count = sum(entry.after.type != expected[name] for name, entry in entries.items())
        label = f"{recipe} with imatrix" if imatrix_path else recipe
        print(f"{model_path.name} {label}: {mismatch_count} of {len(entries)} types differ")


def compare_speed(model_path: Path, temporary_directory: Path, args: argparse.Namespace) -> None:
    """Print the wall time and peak RSS of both programs. nuqcodec's are from the median of three runs."""
    rows = [["recipe", "llama-quantize", "MB", "nuqcodec", "MB", "speedup"]]
    output_path = temporary_directory / "out.gguf"
    for spec in args.recipes:
        recipe, imatrix_path = _parse_recipe(spec, model_path)
        argv = [
            *_make_imatrix_options(imatrix_path),
            str(model_path),
            str(output_path),
            recipe,
            str(nq.get_num_threads()),
        ]
        baseline = _measure_and_delete_output(llama_programs.build_command("quantize", *argv), output_path)
        runs = [_measure_and_delete_output([*QUANTIZE_COMMAND, *argv], output_path) for _ in range(3)]
        median = statistics.median_low(runs)
        rows.append([spec, *(f"{value:.1f}" for value in (*baseline, *median, baseline[0] / median[0]))])
    print_table(f"Seconds and peak memory for {model_path.name}", rows)


def compare_export(model_path: Path, temporary_directory: Path, args: argparse.Namespace) -> None:
    """Print the wall time and peak RSS from a model directory to Q4_K_M: llama.cpp's two steps, and nuqcodec's one."""
    converted_path, output_path = temporary_directory / "converted.gguf", temporary_directory / "out.gguf"
    converter = Path(os.environ["LLAMA_CPP_DIR"], "convert_hf_to_gguf.py")
    conversion = measure_process([sys.executable, str(converter), str(model_path), "--outfile", str(converted_path)])
    argv = [str(output_path), "Q4_K_M", str(nq.get_num_threads())]
    quantization = _measure_and_delete_output(
        llama_programs.build_command("quantize", converted_path, *argv), output_path
    )
    converted_path.unlink()
    runs = [_measure_and_delete_output([*QUANTIZE_COMMAND, str(model_path), *argv], output_path) for _ in range(3)]
    steps = {"converter": conversion, "llama-quantize": quantization, "nuqcodec": statistics.median_low(runs)}
    rows = [[name, f"{seconds:.1f}", f"{megabytes:.0f}"] for name, (seconds, megabytes) in steps.items()]
    speedup = (conversion[0] + quantization[0]) / steps["nuqcodec"][0]
    print_table(f"{model_path} to Q4_K_M: {speedup:.1f}x", [["program", "seconds", "MB"], *rows])


def compare_kl_divergence(model_path: Path, temporary_directory: Path, args: argparse.Namespace) -> None:
    """Print the KL divergence of both programs' outputs from the original, as llama-perplexity measures it."""
    rows = [["recipe", "llama-quantize", "nuqcodec", "ratio"]]
    output_path, logits_path = temporary_directory / "out.gguf", temporary_directory / "logits"
    llama_programs.save_logits(model_path, args.text, logits_path, args.chunks)
    for spec in args.recipes:
        recipe, imatrix_path = _parse_recipe(spec, model_path)
        llama_programs.run_program("quantize", *_make_imatrix_options(imatrix_path), model_path, output_path, recipe)
        baseline = llama_programs.measure_kl_divergence(output_path, logits_path)
        models.quantize(model_path, output_path, recipe, imatrix=imatrix_path)
        actual = llama_programs.measure_kl_divergence(output_path, logits_path)
        cells = [f"{mean:.4f} ± {standard_error:.4f}" for mean, standard_error in (baseline, actual)]
        rows.append([spec, *cells, f"{actual[0] / baseline[0]:.2f}"])
    print_table(f"KL divergence for {model_path.name}", rows)


def measure_large_model(model_path: Path, temporary_directory: Path, args: argparse.Namespace) -> None:
    """Write a synthetic model of 17 billion weights to `model_path`, and print the time and peak RSS to quantize it."""
    if model_path.exists():
        raise FileExistsError(f"MODEL ({model_path}) already exists, and section 'large' would overwrite it")
    # The model is written by a separate process, because a child's peak RSS starts at its parent's.
    subprocess.run([sys.executable, "-c", _SAVE_MODEL_SCRIPT, model_path], check=True)
    output_path = temporary_directory / "out.gguf"
    argv = [*QUANTIZE_COMMAND, str(model_path), str(output_path), "Q4_K_M"]
    seconds, megabytes = _measure_and_delete_output(argv, output_path)
    element_count = sum(map(math.prod, MODEL_17B.get_shapes().values()))
    print(f"{element_count / 1e9:.1f} billion weights to Q4_K_M: {seconds:.1f} s, {megabytes:.0f} MB")


SECTIONS = {
    "types": compare_types,
    "speed": compare_speed,
    "export": compare_export,
    "divergence": compare_kl_divergence,
    "large": measure_large_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS, help="the measurement to run")
    models_help = "an unquantized GGUF file; for 'export', a model directory; for 'large', a new 35 GB file"
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help=models_help)
    default_recipes = [recipe + suffix for recipe in ("Q2_K", "Q3_K_M", "Q4_K_M") for suffix in ("", "+")]
    parser.add_argument("--recipes", nargs="+", default=default_recipes, help="recipes; the suffix + uses the imatrix")
    parser.add_argument("--text", type=Path, help="text file to measure KL divergence on")
    parser.add_argument("--chunks", type=int, default=32, help="number of 512-token chunks from --text")
    args = parser.parse_args()
    for model_path in args.models:
        with tempfile.TemporaryDirectory(dir=model_path.parent) as temporary_directory:
            SECTIONS[args.section](model_path, Path(temporary_directory), args)


if __name__ == "__main__":
    main()
