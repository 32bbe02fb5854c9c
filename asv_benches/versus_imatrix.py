"""Compare GPTQ calibration with llama-quantize and an imatrix from the same text.

LLAMA_BIN_DIR is the directory of llama.cpp's programs.
Results accumulate in OUTPUT_DIRECTORY/figures.json, and cases that it already contains are skipped.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from asv_benches.baselines import llama_programs
from asv_benches.support.timing import measure_process, print_table
from asv_benches.versus_llama_quantize import QUANTIZE_COMMAND

_CALIBRATION_CHUNK_COUNT = 32
_BASELINE, _SAME_TYPES, _SAME_SIZE = _METHODS = ("llama-quantize --imatrix", "--calibrate", "--calibrate --target-size")

Results = dict[str, dict[str, dict[str, Any]]]
"""The measurements of each case, keyed by recipe and then by method."""


def _measure_case(args: argparse.Namespace, recipe: str, method: str, results: Results) -> dict[str, Any]:
    model_path, directory = args.model, args.output_directory
    imatrix_path, output_path = directory / "imatrix.gguf", directory / f"{recipe}.{_METHODS.index(method)}.gguf"
    if method == _BASELINE:
        if not imatrix_path.exists():
            llama_programs.save_imatrix(model_path, args.calibration, imatrix_path, _CALIBRATION_CHUNK_COUNT)
        argv = llama_programs.build_command("quantize", "--imatrix", imatrix_path, model_path, output_path, recipe)
    else:
        calibration_options = ["--calibrate", args.calibration, "--chunks", _CALIBRATION_CHUNK_COUNT]
        type_options = [recipe] if method == _SAME_TYPES else ["--target-size", results[recipe][_BASELINE]["bytes"]]
        argv = [*QUANTIZE_COMMAND, *map(str, [*calibration_options, model_path, output_path, *type_options])]
    seconds, megabytes = measure_process(argv)
    divergences = {}
    for text_path in args.texts:
        if not (logits_path := directory / f"{text_path.name}.logits").exists():
            llama_programs.save_logits(model_path, text_path, logits_path, args.chunks)
        divergences[text_path.name] = llama_programs.measure_kl_divergence(output_path, logits_path)
    return {"bytes": output_path.stat().st_size, "seconds": seconds, "megabytes": megabytes, "divergences": divergences}


def _print_results(results: Results, text_name: str) -> None:
    rows, ratios = [["recipe", "method", "MB", "seconds", "peak MB", "KL", "ratio"]], dict[str, list[float]]()
    for recipe, cases in results.items():
        for method, case in cases.items():
            mean, standard_error = case["divergences"][text_name]
            ratios.setdefault(method, []).append(ratio := mean / cases[_BASELINE]["divergences"][text_name][0])
            costs = (f"{value:.0f}" for value in (case["bytes"] / 1e6, case["seconds"], case["megabytes"]))
            rows.append([recipe, method, *costs, f"{mean:.4f} ± {standard_error:.4f}", f"{ratio:.2f}"])
    for method, values in ratios.items():
        rows.append(["mean", method, *[""] * 4, f"{statistics.geometric_mean(values):.2f}"])
    print_table(f"Evaluated on {text_name}", rows)


def _plot_results(results: Results, text_names: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(text_names), 4), dpi=100, layout="constrained")
    subplots = figure.subplots(1, len(text_names), sharey=True, squeeze=False)[0]
    for axes, text_name in zip(subplots, text_names, strict=True):
        for method, marker in zip(_METHODS, "os^", strict=True):
            cases = [cases_by_method[method] for cases_by_method in results.values() if method in cases_by_method]
            if points := sorted((case["bytes"] / 1e6, *case["divergences"][text_name]) for case in cases):
                label = method if method == _BASELINE else f"nuqcodec {method}"
                axes.errorbar(*zip(*points, strict=True), marker=marker, linewidth=1, label=label)
        axes.set(title=text_name, xlabel="file size, MB", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("KL divergence")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL.gguf", help="the unquantized model")
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY", help="must differ for each model")
    parser.add_argument("--calibration", type=Path, required=True, metavar="TEXT", help="the calibration text file")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="text files to measure KL divergence on")
    parser.add_argument("--chunks", type=int, default=32, help="number of 512-token chunks from each of --texts")
    parser.add_argument("--recipes", nargs="+", default=["Q2_K", "Q3_K_M", "Q4_K_M"], help="recipes to compare")
    methods_help = "1: calibrate with the recipe's types; 2: calibrate to the size of llama-quantize's file"
    parser.add_argument("--methods", type=int, nargs="+", default=[1, 2], choices=[1, 2], help=methods_help)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot KL divergence against file size to FILE")
    args = parser.parse_args()
    args.output_directory.mkdir(exist_ok=True)
    results_path = args.output_directory / "figures.json"
    results: Results = json.loads(results_path.read_text()) if results_path.exists() else {}
    for recipe in args.recipes:
        for method in (_METHODS[index] for index in [0, *args.methods]):
            if method not in results.setdefault(recipe, {}):
                results[recipe][method] = _measure_case(args, recipe, method, results)
                results_path.write_text(json.dumps(results, indent=1))
    for text_path in args.texts:
        _print_results(results, text_path.name)
    if args.plot:
        _plot_results(results, [text_path.name for text_path in args.texts], args.model.stem, args.plot)


if __name__ == "__main__":
    main()
