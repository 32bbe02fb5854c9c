"""The tensor types that llama-quantize selects for synthetic models. Run this file to record them again."""

import json
import sys
import tempfile
from pathlib import Path

import gguf

sys.path.append(str(Path(__file__).parents[2]))

from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel

RECORDED_TYPES_PATH = Path(__file__).parents[1] / "data" / "llama_types.json"
MODELS = {
    "dense": SyntheticModel(layer_count=17, max_rows=2),
    "shared keys, untied": SyntheticModel(layer_count=9, kv_head_count=1, is_tied=False, max_rows=2),
    "rows of 288": SyntheticModel(layer_count=8, hidden_size=288, max_rows=2),
    "eight experts": SyntheticModel(layer_count=8, expert_count=8, max_rows=2),
    "four experts": SyntheticModel(layer_count=8, expert_count=4, kv_head_count=1, max_rows=2),
    "falcon": SyntheticModel("falcon", layer_count=16, kv_head_count=1, max_rows=2),
    "70B": SyntheticModel(layer_count=80, kv_head_count=2, max_rows=2),
}
RECIPES = [
    "Q2_K", "Q2_K_S+", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "Q4_0",
    "Q4_0+", "Q4_1", "Q5_0", "Q5_0+", "Q5_1", "IQ4_NL", "IQ4_NL+", "IQ4_XS", "IQ4_XS+", "F16", "BF16",
]  # fmt: skip
"""A trailing + runs the recipe with an imatrix."""


def encode_types(types):
    """Encode the types as one letter per tensor, sorted by name. A is ggml's type 0."""
    return "".join(chr(ord("A") + gguf.GGMLQuantizationType[types[name]]) for name in sorted(types))


def record_types(model, directory):
    """Run llama-quantize on `MODELS[model]`, and return the encoded types for each recipe."""
    source = MODELS[model].save(directory / "model.gguf")
    imatrix = MODELS[model].save_imatrix(directory / "imatrix.gguf")
    return {
        recipe: encode_types(
            llama_programs.get_selected_types(source, recipe.rstrip("+"), *["--imatrix", imatrix] * ("+" in recipe))
        )
        for recipe in RECIPES
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        RECORDED_TYPES_PATH.write_text(
            json.dumps({model: record_types(model, Path(temporary_directory)) for model in MODELS}, indent=1) + "\n"
        )
