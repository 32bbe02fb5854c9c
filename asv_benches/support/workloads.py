"""Weights, activations and error metrics for the benchmarks.

Matmul shapes follow BLAS: the activations are (m, k), the weights are (n, k) and the result is (m, n).
"""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMN_COUNT = 1536
"""The row length of that model's down projections."""
WORKING_SET_BYTES = 256_000_000
"""The total size of the weight copies in a memory-bound benchmark. It exceeds the CPU's last-level cache."""

FORMATS = [str(format) for format in nq.formats()]
ACTIVATION_FORMATS = ("Q8_1", "Q8_K")
WEIGHT_FORMATS = [format for format in FORMATS if format not in ACTIVATION_FORMATS]
K_QUANTS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
BLOCK_SIZES = (
    dict.fromkeys(FORMATS, 256)
    | dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "IQ4_NL"], 32)
    | {"SFP": 1}
)
"""The weights per block. `Format` has no documented attribute for this in every commit that asv may run."""


class ExpertShape(NamedTuple):
    """One projection of a mixture of experts.

    Attributes:
        expert_count: The number of weight matrices.
        n: The rows of each.
        k: Its columns.
        top_k: The number of experts for each token.
        has_x_per_slot: Whether each of a token's experts has its own row of x, as in a down projection.
    """

    expert_count: int
    n: int
    k: int
    top_k: int
    has_x_per_slot: bool = False


EXPERT_SHAPES = {
    "Qwen3-30B-A3B up": ExpertShape(128, 768, 2048, 8),
    "Qwen3-30B-A3B down": ExpertShape(128, 2048, 768, 8, has_x_per_slot=True),
    "Mixtral-8x7B up": ExpertShape(8, 14336, 4096, 2),
    "DeepSeek-V2-Lite up": ExpertShape(64, 1408, 2048, 6),
}


@functools.cache
def download_model() -> Path:
    """Download `MODEL_ID` to the Hugging Face cache if necessary, and return its directory."""
    from huggingface_hub import snapshot_download

    patterns = [
        "*config.json",
        "model.safetensors",
        "tokenizer.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
    ]
    return Path(snapshot_download(MODEL_ID, allow_patterns=patterns))


def load_pretrained_weights(row_count: int) -> NDArray[np.float32]:
    """Return a (row_count, COLUMN_COUNT) array taken evenly from all down projections, which have 17,280 rows."""
    tensors = nq.load(download_model())
    matrices = [np.asarray(tensors[name]) for name in tensors if "down_proj" in name]
    rows_per_matrix = math.ceil(row_count / len(matrices))
    return np.concatenate([matrix[:rows_per_matrix] for matrix in matrices], dtype=np.float32)[:row_count]


def make_importance() -> NDArray[np.float32]:
    """Return log-normal importance of shape (COLUMN_COUNT,)."""
    return np.random.default_rng(0).lognormal(0, 1, COLUMN_COUNT).astype(np.float32)


@functools.lru_cache(maxsize=16)
def get_random_tensor(format: str, shape: tuple[int, int]) -> nq.QuantizedTensor:
    """Return cached random weights of shape (n, k), where n is a multiple of 64.

    Only 64 rows are encoded and then repeated, since the time of a matmul does not depend on the weights' values.
    """
    rows = nq.encode(np.random.default_rng(0).normal(0, 0.02, (64, shape[1])), format, effort="fast")
    return nq.QuantizedTensor(np.tile(rows.data, shape[0] // 64), format, shape, rows.scale)


def make_activations(m: int, k: int) -> NDArray[np.float32]:
    """Return standard normal activations of shape (m, k)."""
    return np.random.default_rng(1).standard_normal((m, k), np.float32)


def make_correlated_activations() -> NDArray[np.float32]:
    """Return activations of shape (2 * COLUMN_COUNT, COLUMN_COUNT) whose columns share 64 latent factors."""
    rng = np.random.default_rng(0)
    loadings, noise = (rng.standard_normal((count, COLUMN_COUNT), np.float32) for count in (64, 2 * COLUMN_COUNT))
    activations: NDArray[np.float32] = noise + noise[:, :64] @ loadings / 4
    return activations


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return `norm(actual - expected) / norm(expected)`."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compute_weighted_error(
    weights: NDArray[Any], decoded: NDArray[Any], importance: NDArray[Any] | None = None
) -> float:
    """Return the objective of the encoders of ggml's formats: squared error weighted by magnitude and `importance`."""
    super_blocks = weights.astype(np.float64).reshape(-1, 256)
    mean_square = np.mean(super_blocks**2, axis=1, keepdims=True)
    magnitude = np.sqrt(2 * mean_square + super_blocks**2).reshape(weights.shape)
    squared_errors = (decoded.astype(np.float64) - weights) ** 2
    return float(np.sum(magnitude * squared_errors * (1 if importance is None else importance)))


def get_copy_count(weights: nq.QuantizedTensor, m: int) -> int:
    """Return the number of weight copies to cycle through. For m <= 8 they exceed the cache, like a whole model."""
    return min(math.ceil(WORKING_SET_BYTES / weights.nbytes), 1000) if m <= 8 else 1


def make_linear_call(weights: nq.QuantizedTensor, m: int, is_prepared: bool) -> Callable[[], object]:
    """Return a function that multiplies m rows of activations by the next copy of `weights` on each call."""

    def copy_weights() -> nq.QuantizedTensor | nq.PreparedTensor:
        if is_prepared:
            return nq.prepare(weights)
        return nq.QuantizedTensor(weights.data.copy(), weights.format, weights.shape, weights.scale)

    copies = itertools.cycle([copy_weights() for _ in range(get_copy_count(weights, m))])
    x, out = make_activations(m, weights.shape[1]), np.ones((m, weights.shape[0]), np.float32)
    return lambda: nq.linear(x, next(copies), out=out)


def make_routings(shape: ExpertShape, token_count: int, call_count: int, seed: int = 2) -> NDArray[np.int64]:
    """Return indices of shape (calls, tokens, top_k). The experts' frequencies are log-normal."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 0.5, shape.expert_count) + rng.gumbel(size=(call_count, token_count, shape.expert_count))
    return np.argsort(-logits)[..., : shape.top_k].copy()


class ExpertWorkload:
    """The operands of a sequence of `indexed_linear` calls, whose weights together exceed the cache.

    Args:
        format: The format of the weights.
        shape: The shape of the projection.
        token_count: The number of tokens in each call.

    Attributes:
        weights: Random weights of shape (experts, n, k).
        copy_count: The number of copies of `weights` to cycle through.
        x: Activations of shape (tokens, k) or (tokens, top_k, k).
        routings: Each call's indices, of shape (tokens, top_k).
    """

    def __init__(self, format: str, shape: ExpertShape, token_count: int) -> None:
        expert_count, n, k, top_k, has_x_per_slot = shape
        matrix = get_random_tensor(format, (n, k))
        self.weights = nq.QuantizedTensor(np.tile(matrix.data, expert_count), format, shape[:3], matrix.scale)
        self.copy_count = math.ceil(WORKING_SET_BYTES / self.weights.nbytes)
        self.x = make_activations(token_count * (top_k if has_x_per_slot else 1), k)
        if has_x_per_slot:
            self.x = self.x.reshape(token_count, top_k, k)
        call_count = self.copy_count * math.ceil(expert_count / (token_count * top_k))
        self.routings = list(make_routings(shape, token_count, call_count))

    def make_call(self) -> Callable[[], object]:
        """Return a function that multiplies by the next copy of the prepared weights, with the next routing."""
        copies = itertools.cycle([nq.prepare(self.weights) for _ in range(self.copy_count)])
        routings = itertools.cycle(self.routings)
        out = np.ones((*self.routings[0].shape, self.weights.shape[1]), np.float32)
        return lambda: nq.indexed_linear(self.x, next(copies), next(routings), out=out)
