"""Reads the fields of SentencePiece's tokenizer.model that GGUF stores. The file is a protobuf `ModelProto`."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}

_MODEL_PIECES, _MODEL_TRAINER_SPEC, _MODEL_NORMALIZER_SPEC = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_MODEL_TYPE, _MODEL_TYPE_BPE = 3, 2
_NORMALIZER_CHARSMAP, _NORMALIZER_ADD_DUMMY_PREFIX = 2, 3
_PIECE_TYPE_NORMAL = 1
_PIECE_TEXT_TAG, _PIECE_SCORE_TAG = _PIECE_TEXT << 3 | _LENGTH_DELIMITED, _PIECE_SCORE << 3 | _FIXED32


@dataclass
class SentencePieceModel:
    """A SentencePiece model.

    Attributes:
        texts: The text of each piece.
        scores: The merge priority of each piece.
        types: The type of each piece. GGUF's token types have the same values.
        is_bpe: Whether the algorithm is BPE. The default is Unigram.
        normalizes_text: Whether characters are replaced before tokenization, as by NFKC.
        adds_space_prefix: Whether a space is prepended to the text.
    """

    texts: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    types: list[int] = field(default_factory=list)
    is_bpe: bool = False
    normalizes_text: bool = False
    adds_space_prefix: bool = True


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    if (value := data[offset]) < 0x80:
        return value, offset + 1
    value = 0
    for shift in range(0, 64, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise ValueError("a varint exceeds 64 bits")


def _iterate_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each field: an integer for a varint, and bytes otherwise."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        if (wire_type := tag & 7) == _VARINT:
            value, offset = _read_varint(message, offset)
            yield tag >> 3, value
            continue
        size, start = (
            _read_varint(message, offset) if wire_type == _LENGTH_DELIMITED else (_FIXED_SIZES[wire_type], offset)
        )
        if (offset := start + size) > len(message):
            raise ValueError("a field exceeds its message")
        yield tag >> 3, message[start:offset]


def _parse_piece(message: bytes) -> tuple[bytes, bytes, int]:
    """Return the UTF-8 text, the float32 score and the type of a piece."""
    # Nearly every piece is a short text and a score. The general parser would take seconds for a large vocabulary.
    if message[0] == _PIECE_TEXT_TAG and message[1] == len(message) - 7 < 0x80 and message[-5] == _PIECE_SCORE_TAG:
        return message[2:-5], message[-4:], _PIECE_TYPE_NORMAL
    fields = dict(_iterate_fields(message))
    return fields[_PIECE_TEXT], fields.get(_PIECE_SCORE, bytes(4)), fields.get(_PIECE_TYPE, _PIECE_TYPE_NORMAL) & 7


def parse_sentencepiece_model(data: bytes) -> SentencePieceModel | None:
    """Parse the contents of tokenizer.model. Return None if it is corrupt or of another format, such as tiktoken's."""
    model = SentencePieceModel()
    try:
        for number, message in _iterate_fields(data):
            if number == _MODEL_PIECES:
                text, score, piece_type = _parse_piece(message)
                model.texts.append(text.decode())
                model.scores += struct.unpack("<f", score)
                model.types.append(piece_type)
            elif number == _MODEL_TRAINER_SPEC:
                model.is_bpe = dict(_iterate_fields(message)).get(_TRAINER_MODEL_TYPE) == _MODEL_TYPE_BPE
            elif number == _MODEL_NORMALIZER_SPEC:
                normalizer = dict(_iterate_fields(message))
                model.normalizes_text = bool(normalizer.get(_NORMALIZER_CHARSMAP))
                model.adds_space_prefix = bool(normalizer.get(_NORMALIZER_ADD_DUMMY_PREFIX, True))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):  # a field can have any wire type
        return None
    return model if model.texts else None
