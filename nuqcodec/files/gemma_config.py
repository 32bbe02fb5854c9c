"""gemma.cpp's serialized `ModelConfig`, the `config` blob of a .sbs file.

The blob is one record of 32-bit words. A record, a vector and a string each start with their length: in words, in
elements and in words. A reader gives missing trailing fields their defaults, and skips those that it does not know.
"""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

CONFIG_KEY = "config"
TOKENIZER_KEY = "tokenizer"

_FLOAT32_TYPE_ID = 1


class PromptWrapping(enum.IntEnum):
    """The tokens that gemma.cpp adds to a prompt. `CHAT` and `MULTIMODAL_CHAT` add the same ones to text."""

    CHAT = 0
    NONE = 1
    MULTIMODAL_CHAT = 2


class QueryScale(enum.IntEnum):
    """The number by whose square root attention scores are divided."""

    HEAD_SIZE = 0
    HIDDEN_SIZE_PER_HEAD = 1


def _serialize_words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _serialize_record(*fields: bytes) -> bytes:
    return _serialize_words(sum(map(len, fields)) // 4) + b"".join(fields)


class GemmaConfig(NamedTuple):
    """The settings of a Gemma 2 or Gemma 3 text model.

    Attributes:
        is_gemma3: Whether queries and keys are normalized, and full-attention layers have their own RoPE base.
        model_id: A value of gemma.cpp's `Model` enum.
        wrapping: The tokens around a prompt.
        hidden_size: The width of the residual stream.
        intermediate_size: The width of the feed-forward layers.
        vocabulary_size: The row count of the embedding.
        head_count: The number of query heads.
        kv_head_count: The number of key and value heads.
        head_size: The length of a head.
        query_scale: The scale of the attention scores.
        attention_cap: The soft cap of the attention scores, or 0 for none.
        logit_cap: The soft cap of the logits, or 0 for none.
        context_length: The maximum sequence length.
        window_sizes: The attention window of each layer. `context_length` denotes full attention.
        eos_ids: The two tokens that end generation.
    """

    is_gemma3: bool
    model_id: int
    wrapping: PromptWrapping
    hidden_size: int
    intermediate_size: int
    vocabulary_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    query_scale: QueryScale
    attention_cap: float
    logit_cap: float
    context_length: int
    window_sizes: Sequence[int]
    eos_ids: tuple[int, int]

    def serialize(self) -> bytes:
        """Return the blob, with F32 as the weight type. The .sbs writer replaces that by the file's narrowest type."""
        layer_count = len(self.window_sizes)
        layer = _serialize_record(
            _serialize_words(self.hidden_size, 0, self.intermediate_size),  # the second is unused
            _serialize_words(self.head_count, self.kv_head_count, self.head_size),
            _serialize_words(0, False, False),  # unused, feed-forward biases, unused
            _serialize_words(self.is_gemma3),  # the gating layout of the original checkpoint
            _serialize_words(True, 0, 0, 0),  # post-norms, Gemma's attention, GELU, RoPE on whole heads
            _serialize_words(self.is_gemma3),  # query and key norms
        )
        return _serialize_record(
            _serialize_words(1),  # the version
            _serialize_record(b"Gemma3\0\0" if self.is_gemma3 else b"Gemma2\0\0"),  # the display name
            _serialize_words(self.model_id, self.wrapping, _FLOAT32_TYPE_ID),
            _serialize_words(layer_count, self.hidden_size, self.vocabulary_size, self.context_length),
            struct.pack("<I2f", 0, self.attention_cap, self.logit_cap),  # the first is unused
            _serialize_words(False, False, self.query_scale),  # absolute position embeddings, unused
            _serialize_words(layer_count) + layer_count * layer,
            _serialize_words(layer_count, *self.window_sizes),
            _serialize_words(1),  # norm groups
            _serialize_record(_serialize_words(0, 0, 0, 14, 224, 0, 1)),  # the default vision encoder, without layers
            _serialize_words(1, *self.eos_ids, 0),  # the pooling size, and no names of separately stored scales
            # The dev branch selects the RoPE base by this flag. The main branch uses `model_id`, and warns of the flag.
            _serialize_words(True) if self.is_gemma3 else b"",
        )


def find_weight_type_offset(config: bytes) -> int | None:
    """Return the byte offset of the weight type, or None if `config` is not a serialized `ModelConfig`."""
    if len(config) < 12:
        return None
    word_count, _, name_word_count = struct.unpack_from("<3I", config)
    word_index: int = 5 + name_word_count  # after two lengths, the version, the name, the model and the wrapping
    return 4 * word_index if word_index <= word_count < len(config) // 4 else None


def replace_weight_type(config: bytes, type_id: int) -> bytes:
    """Return `config` with its weight type set to `type_id`, or unchanged if it is not a serialized `ModelConfig`."""
    if (offset := find_weight_type_offset(config)) is None:
        return config
    return config[:offset] + struct.pack("<I", type_id) + config[offset + 4 :]
