"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from nuqcodec import __version__
from nuqcodec.cli import commands
from nuqcodec.cli.formatting import escape_unprintable
from nuqcodec.models.configs import LAYER_PRECISIONS
from nuqcodec.models.planning.recipes import FLOAT_WEIGHT_TYPES, RECIPES
from nuqcodec.validation import EFFORTS

_HUB_NAME_HELP = "a hub name: owner/model, owner/model:FILE.gguf or owner/model:Q8_0"
_MODEL_HELP = f"a GGUF, safetensors or .sbs file, a model directory, or {_HUB_NAME_HELP}"
_RUNNABLE_MODEL_HELP = f"a GGUF file, a model directory, or {_HUB_NAME_HELP}"
_OUTPUT_HELP = "a .gguf file (for llama.cpp), a .sbs file (for gemma.cpp), a .safetensors file, or a directory"
_REPEATABLE: dict[str, Any] = {"action": "append", "default": []}
_UNSUPPORTED_OPTIONS = {
    "--prune-layers": "llama-quantize's --prune-layers is not supported",
    "--max-buffer-size": "llama-quantize's --max-buffer-size is not supported: memory use is always bounded",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_unprintable(message)}; see {self.prog} --help\n")


class _RejectOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        parser.error(_UNSUPPORTED_OPTIONS[self.option_strings[0]])


def _add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help=_MODEL_HELP)
    add("output", metavar="OUTPUT", nargs="?", help=f"{_OUTPUT_HELP}; optional for GGUF input or a dry run")
    add("recipe", metavar="RECIPE", nargs="?", help=f"one of {', '.join(RECIPES)}; optional with a size target")
    add("threads", metavar="THREADS", nargs="?", help="number of CPU threads; default: OMP_NUM_THREADS, or all cores")
    add(
        "--effort",
        choices=EFFORTS,
        default="default",
        help="search effort of the encoder; a higher effort is slower and has lower error",
    )
    add("--backend", help="backend that encodes the weights; default: cpu, or the backend of --device")
    add("--dry-run", action="store_true", help="print each tensor's type and the output size, without writing any file")
    add(
        "--allow-requantize",
        action="store_true",
        help="allow input weights that are quantized or were dequantized, which adds error; FP8 does not need it",
    )
    add("--keep-split", action="store_true", help="write one GGUF shard for each shard of the input")
    add(
        "--override-kv",
        metavar="KEY=TYPE:VALUE",
        help="set a metadata value; TYPE is int, float, bool or str; repeatable",
        **_REPEATABLE,
    )
    for option in _UNSUPPORTED_OPTIONS:
        add(option, action=_RejectOption, nargs="?", help=argparse.SUPPRESS)

    add = parser.add_argument_group("calibration").add_argument
    add("--calibrate", metavar="TEXT", help="quantize with GPTQ, using this UTF-8 text file as calibration data")
    add(
        "--chunks",
        metavar="N",
        type=int,
        help="calibrate on the first N chunks of 512 tokens; default: 32 chunks, evenly spaced over the text",
    )
    add("--device", help="torch device that runs the model and the encoder, such as cuda or cuda:1; default: cpu")

    add = parser.add_argument_group(
        "size target", "Select the tensor types to meet a size limit, instead of by recipe."
    ).add_argument
    add("--target-bpw", metavar="BITS", type=float, help="maximum mean bits per weight")
    add("--target-size", metavar="SIZE", help="maximum output size, such as 900MB or 4GiB")

    add = parser.add_argument_group("importance matrix").add_argument
    add(
        "--imatrix",
        metavar="FILE",
        help="importance matrix from llama-imatrix or nuqcodec imatrix, in GGUF or legacy format",
    )
    add(
        "--include-weights",
        metavar="TEXT",
        help="use only imatrix entries whose name contains TEXT; repeatable",
        **_REPEATABLE,
    )
    add(
        "--exclude-weights",
        metavar="TEXT",
        help="ignore imatrix entries whose name contains TEXT; repeatable",
        **_REPEATABLE,
    )

    add = parser.add_argument_group("tensor types").add_argument
    add(
        "--pure",
        action="store_true",
        help="use the recipe's default type for every matrix, ignoring its per-tensor rules",
    )
    # Both options append to one list, since the first matching pattern takes precedence.
    add(
        "--tensor-type",
        metavar="PATTERN=TYPE",
        dest="tensor_types",
        help="type of the tensors whose name matches the regex PATTERN; repeatable, and the first match applies",
        **_REPEATABLE,
    )
    add(
        "--tensor-type-file",
        metavar="FILE",
        dest="tensor_types",
        action="append",
        type=Path,
        help="file of PATTERN=TYPE entries, separated by whitespace",
    )
    add("--output-tensor-type", metavar="TYPE", help="type of the output matrix")
    add("--token-embedding-type", metavar="TYPE", help="type of the token embedding")
    add("--leave-output-tensor", action="store_true", help="copy the output matrix unchanged")


def _add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FILE", required=True, help="UTF-8 text file to run the model on")
    parser.add_argument("--chunks", metavar="N", type=int, help="number of token chunks to read; default: all")
    parser.add_argument(
        "--device", default="cpu", help="torch device that runs the model, such as cuda or cuda:1; default: cpu"
    )


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("original", metavar="ORIGINAL", help=_RUNNABLE_MODEL_HELP)
    add("quantized", metavar="QUANTIZED", help=_RUNNABLE_MODEL_HELP)
    _add_text_arguments(parser)
    add("--context", metavar="TOKENS", type=int, default=512, help="tokens per chunk; default: 512")
    add(
        "--precision",
        choices=LAYER_PRECISIONS,
        help="activation precision of the quantized layers; default: per layer for a model directory, and for a GGUF "
        "file ggml on the CPU and fast on a GPU",
    )


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`, or `sys.argv[1:]` if it is None. The result's `run` attribute is the subcommand's function."""
    parser = _Parser(prog="nuqcodec", description="Compress neural-network weights.")
    parser.add_argument("--version", action="version", version=f"nuqcodec {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    quantize = subparsers.add_parser(
        "quantize", help="quantize a model, for llama.cpp, gemma.cpp or transformers", allow_abbrev=False
    )
    _add_quantize_arguments(quantize)
    quantize.set_defaults(run=commands.run_quantize, usage_error=quantize.error)

    dequantize = subparsers.add_parser("dequantize", help="write a floating-point copy of a quantized model")
    dequantize.add_argument("input", metavar="INPUT", help=_MODEL_HELP)
    dequantize.add_argument("output", metavar="OUTPUT", help=_OUTPUT_HELP)
    dequantize.add_argument(
        "--type", default="F32", help=f"output type: {', '.join(FLOAT_WEIGHT_TYPES)}; default: F32, which is lossless"
    )
    dequantize.set_defaults(run=commands.run_dequantize)

    inspect = subparsers.add_parser("inspect", help="list a model's metadata, tensors and bits per weight")
    inspect.add_argument("model", metavar="FILE", help=_MODEL_HELP)
    inspect.set_defaults(run=commands.run_inspect)

    compare = subparsers.add_parser(
        "compare", help="measure the error of each tensor, also of a GGUF or .sbs file against its checkpoint"
    )
    compare.add_argument("original", metavar="ORIGINAL", help=_MODEL_HELP)
    compare.add_argument("quantized", metavar="QUANTIZED", help=_MODEL_HELP)
    compare.add_argument(
        "--plot", metavar="FILE", type=Path, help="plot the error by layer and role: .png, .svg or .pdf"
    )
    compare.set_defaults(run=commands.run_compare)

    evaluate = subparsers.add_parser("evaluate", help="measure KL divergence and perplexity on a text")
    _add_evaluate_arguments(evaluate)
    evaluate.set_defaults(run=commands.run_evaluate)

    imatrix = subparsers.add_parser("imatrix", help="compute an importance matrix, which llama-quantize also reads")
    imatrix.add_argument("model", metavar="MODEL", help=_RUNNABLE_MODEL_HELP)
    imatrix.add_argument("output", metavar="OUTPUT", help="the file to write, in llama-imatrix's GGUF format")
    _add_text_arguments(imatrix)
    imatrix.set_defaults(run=commands.run_imatrix)

    for command in (quantize, dequantize):
        command.add_argument(
            "--split-max-size", metavar="SIZE", help="split GGUF output into files of at most SIZE, such as 50GB"
        )
    for command in (quantize, dequantize, inspect, compare, evaluate, imatrix):
        command.add_argument(
            "--revision", metavar="REV", help="branch, tag or commit of each model on the hub; default: main"
        )
    for command in (compare, evaluate):
        command.add_argument("--quantized-revision", metavar="REV", help="revision of QUANTIZED; default: --revision")
    for command in (quantize, dequantize, inspect, compare, evaluate):
        command.add_argument("--json", action="store_true", help="print the result as JSON")

    backends = subparsers.add_parser("backends", help="list the installed backends and their availability")
    backends.set_defaults(run=commands.run_backends)

    # Options may appear between optional positionals, which argparse allows only outside subparsers.
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in subparsers.choices:
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
