"""Synthetic models with random weights, with llama.cpp's tensor names and the metadata that it requires."""

from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq

_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
_TOKEN_TYPE_NORMAL, _TOKEN_TYPE_CONTROL, _TOKEN_TYPE_BYTE = 1, 3, 6
# In elements of the buffer that all tensors share.
_EXPERT_STRIDE, _ROW_STRIDE, _TENSOR_STRIDE = 1031, 53, 37


def _add_key_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


class SyntheticModel(NamedTuple):
    """The hyperparameters of a decoder-only transformer, from which tensors and GGUF metadata are generated.

    Attributes:
        architecture: The value of `general.architecture`. "falcon" has a fused QKV projection.
        layer_count: The number of transformer blocks.
        hidden_size: The embedding length.
        intermediate_size: The feed-forward length.
        head_count: The number of query heads.
        kv_head_count: The number of key and value heads.
        expert_count: The number of experts per block, or 0 for a dense model.
        is_tied: Whether the token embedding also serves as the output projection.
        vocab_size: The number of tokens, at least 259.
        max_rows: If set, every matrix is truncated to this many rows. Such a model can be quantized but not run.
    """

    architecture: str = "llama"
    layer_count: int = 2
    hidden_size: int = 256
    intermediate_size: int = 512
    head_count: int = 4
    kv_head_count: int = 4
    expert_count: int = 0
    is_tied: bool = True
    vocab_size: int = 288
    max_rows: int | None = None

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor, by name."""
        d_model, d_ff = self.hidden_size, self.intermediate_size
        d_kv = d_model // self.head_count * self.kv_head_count
        block: dict[str, tuple[int, ...]] = {
            "attn_norm": (d_model,),
            "ffn_norm": (d_model,),
            "attn_output": (d_model, d_model),
        }
        if self.architecture == "falcon":
            block |= {"attn_qkv": (d_model + 2 * d_kv, d_model)}
        else:
            block |= {"attn_q": (d_model, d_model), "attn_k": (d_kv, d_model), "attn_v": (d_kv, d_model)}
        feed_forward = {"ffn_gate": (d_ff, d_model), "ffn_up": (d_ff, d_model), "ffn_down": (d_model, d_ff)}
        if self.expert_count:
            block |= {f"{name}_exps": (self.expert_count, *shape) for name, shape in feed_forward.items()}
            block |= {"ffn_gate_inp": (self.expert_count, d_model)}
        else:
            block |= feed_forward
        shapes_by_name = {"token_embd": (self.vocab_size, d_model), "output_norm": (d_model,)}
        shapes_by_name |= {} if self.is_tied else {"output": (self.vocab_size, d_model)}
        for layer_index in range(self.layer_count):
            shapes_by_name |= _add_key_prefix(f"blk.{layer_index}", block)
        return {f"{name}.weight": self._truncate_rows(shape) for name, shape in shapes_by_name.items()}

    def _truncate_rows(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], min(shape[-2], self.max_rows), shape[-1]) if self.max_rows and len(shape) > 1 else shape

    def _make_model_metadata(self) -> dict[str, Any]:
        hyperparameters = {
            "block_count": self.layer_count,
            "context_length": 512,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.head_count,
            "attention.head_count_kv": self.kv_head_count,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.layer_norm_epsilon": 1e-5,
        }
        if self.expert_count:
            hyperparameters |= {"expert_count": self.expert_count, "expert_used_count": 2}
        return {"general.architecture": self.architecture} | _add_key_prefix(self.architecture, hyperparameters)

    def make_metadata(self) -> dict[str, Any]:
        """Return GGUF metadata with a SentencePiece tokenizer."""
        words = [f"\u2581word{index}" for index in range(self.vocab_size - 256 - len(_SPECIAL_TOKENS))]
        token_types = [_TOKEN_TYPE_CONTROL] * len(_SPECIAL_TOKENS) + [_TOKEN_TYPE_BYTE] * 256
        tokenizer = {
            "model": "llama",
            "tokens": [*_SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *words],
            "scores": np.zeros(self.vocab_size, np.float32),
            "token_type": token_types + [_TOKEN_TYPE_NORMAL] * len(words),
        }
        return self._make_model_metadata() | _add_key_prefix("tokenizer.ggml", tokenizer)

    def make_bpe_metadata(self) -> dict[str, Any]:
        """Return GGUF metadata with a BPE tokenizer of about one token per character. transformers loads it quickly."""
        characters = [chr(code) for code in range(33, 127)] + ["\u0120", "\u010a"]  # byte-level space and newline
        unused = [f"unused{index}" for index in range(self.vocab_size - len(characters) - 2)]
        tokens = [*characters, "w1", "w2", *unused]
        tokenizer = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": tokens,
            "merges": ["w 1", "w 2"],
            "token_type": [_TOKEN_TYPE_NORMAL] * len(tokens),
            "bos_token_id": 200,
            "eos_token_id": 201,
            "add_bos_token": True,
        }
        return self._make_model_metadata() | _add_key_prefix("tokenizer.ggml", tokenizer)

    def make_tensors(self) -> dict[str, NDArray[Any]]:
        """Return the weights by name: float32 for norms and expert routers, and bfloat16 for other matrices.

        The bfloat16 matrices are overlapping views of one buffer, so a model of any size takes little memory.
        """
        shapes_by_name = self.get_shapes()
        max_extent = max(
            sum(shape[:-2]) * _EXPERT_STRIDE + sum(shape[-2:]) * _ROW_STRIDE for shape in shapes_by_name.values()
        )
        element_count = max_extent + _TENSOR_STRIDE * len(shapes_by_name)
        buffer = (0.02 * np.random.RandomState(0).standard_t(8, element_count)).astype(ml_dtypes.bfloat16)
        weights: dict[str, NDArray[Any]] = {}
        for index, (name, shape) in enumerate(shapes_by_name.items()):
            strides = [buffer.itemsize * stride for stride in (_EXPERT_STRIDE, _ROW_STRIDE, 1)[-len(shape) :]]
            offset = buffer.itemsize * _TENSOR_STRIDE * index
            view = np.ndarray(shape, buffer.dtype, buffer.view(np.uint8), offset, strides)
            if len(shape) == 1:
                weights[name] = view.astype(np.float32) + 1  # norm weights are near 1
            else:
                weights[name] = view.astype(np.float32) if "gate_inp" in name else view
        return weights

    def save(self, path: Path) -> Path:
        """Write the model to the GGUF file `path`, and return `path`."""
        nq.save(path, self.make_tensors(), self.make_metadata())
        return path

    def save_imatrix(self, path: Path) -> Path:
        """Write a GGUF imatrix with log-normal importance for the blocks' matrices to `path`, and return `path`."""
        rng, entries = np.random.RandomState(1), {}
        for name, shape in self.get_shapes().items():
            if name.startswith("blk.") and len(shape) > 1:
                entries[f"{name}.in_sum2"] = (512 * rng.lognormal(0, 1, (*shape[:-2], shape[-1]))).astype(np.float32)
                entries[f"{name}.counts"] = np.full((*shape[:-2], 1), 512, np.float32)
        provenance = {"datasets": ["texts/synthetic.txt"], "chunk_count": 1, "chunk_size": 512}
        nq.save(path, entries, {"general.type": "imatrix"} | _add_key_prefix("imatrix", provenance))
        return path


MODEL_17B = SyntheticModel(
    layer_count=44,
    hidden_size=5120,
    intermediate_size=16384,
    head_count=40,
    kv_head_count=20,
    is_tied=False,
    vocab_size=260_000,
)
"""A model with ten times as many weights as SmolLM2-1.7B."""
