"""Fetches and parses a checkpoint's tokenizer files."""

import codecs
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from nuqcodec.errors import FileFormatError
from nuqcodec.files.model_directory import read_json_object
from nuqcodec.models.pipeline.model_source import ModelSource

PIPELINE_NAME = "tokenizer.json"
SENTENCEPIECE_NAME = "tokenizer.model"
SETTINGS_NAME = "tokenizer_config.json"
_SPECIAL_TOKENS_NAME = "special_tokens_map.json"
_ADDED_TOKENS_NAME = "added_tokens.json"
GENERATION_NAME = "generation_config.json"
_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")


class AddedToken(Struct):
    """A token that is matched in the text before the rest is split into words."""

    content: str
    id: int = -1
    special: bool = False
    rstrip: bool = False


class TemplateItem(Struct):
    """The name of a special token or of an input sequence in a post-processor's template."""

    id: str


class Step(Struct, omit_defaults=True):
    """A normalizer, pre-tokenizer or post-processor of tokenizer.json, with the fields of all types that are read."""

    type: str
    normalizers: list["Step"] = []
    pretokenizers: list["Step"] = []
    processors: list["Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    content: str = ""
    prepend: str = ""
    replacement: str = ""
    prepend_scheme: str = "always"
    add_prefix_space: bool | None = None
    use_regex: bool = True
    individual_digits: bool = False
    lowercase: bool = True
    strip_accents: bool | None = None
    handle_chinese_chars: bool = True
    single: list[dict[str, TemplateItem]] = []
    pair: list[dict[str, TemplateItem]] = []


class SubwordModel(Struct):
    """The `model` of tokenizer.json. Its two large fields stay unparsed until they are needed."""

    vocab: Raw
    merges: Raw = Raw()
    type: str = ""
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Pipeline(Struct):
    """The contents of tokenizer.json."""

    model: SubwordModel
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def list_text_steps(self) -> list[Step]:
        """List the normalizers and pre-tokenizers, in the order in which they are applied."""
        return list(flatten_steps(self.normalizer, self.pre_tokenizer))


def flatten_steps(*steps: Step | None) -> Iterator[Step]:
    """Yield `steps` in order, with each sequence replaced by its members."""
    for step in filter(None, steps):
        if step.type == "Sequence":
            yield from flatten_steps(*step.normalizers, *step.pretokenizers, *step.processors)
        else:
            yield step


def _get_token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


class TokenizerFiles:
    """The tokenizer files of one model. The constructor fetches and parses those that every tokenizer type uses.

    Attributes:
        source: The model.
        pipeline: The contents of tokenizer.json, or None if there is none.
        settings: The contents of tokenizer_config.json. Like the next two, it is empty if there is no such file.
        special_tokens_map: The contents of special_tokens_map.json.
        generation_config: The contents of generation_config.json.
        configured_tokens: The added tokens that tokenizer_config.json lists, by ID.
        added_tokens: The added tokens of all files, by ID.
    """

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        object_names = (SETTINGS_NAME, _SPECIAL_TOKENS_NAME, GENERATION_NAME, _ADDED_TOKENS_NAME)
        source.fetch_files([PIPELINE_NAME, *object_names])
        self.settings, self.special_tokens_map, self.generation_config, legacy_ids = map(self.read_object, object_names)
        self.pipeline = self.parse_json(PIPELINE_NAME, Pipeline) if source.has_file(PIPELINE_NAME) else None

        configured_tokens = self.settings.get("added_tokens_decoder") or {}
        self.configured_tokens = self.validate_value(SETTINGS_NAME, configured_tokens, dict[int, AddedToken])
        listed_tokens = {token.id: token for token in self.pipeline.added_tokens} if self.pipeline else {}
        listed_tokens |= self.configured_tokens
        listed_texts = {token.content for token in listed_tokens.values()}
        legacy_ids = self.validate_value(_ADDED_TOKENS_NAME, legacy_ids, dict[str, int])
        legacy_tokens = {index: AddedToken(text) for text, index in legacy_ids.items() if text not in listed_texts}
        self.added_tokens = legacy_tokens | listed_tokens

    def make_corruption_error(self, name: str, cause: object) -> FileFormatError:
        """Create the error for the invalid file `name`."""
        return FileFormatError(f"{name} of {self.source.name} is invalid: {cause}")

    def make_unsupported_error(self, feature: str, *steps: Step) -> ValueError:
        """Create the error for a `feature` that cannot be exported, which `steps` define."""
        definition = f": {msgspec.json.encode(steps).decode()}" if steps else ""
        return ValueError(f"cannot export the tokenizer of {self.source.name}: unsupported {feature}{definition}")

    def validate_value[T](self, name: str, value: object, schema: type[T]) -> T:
        """Convert a `value` from the JSON file `name` to `schema`, or raise `FileFormatError`."""
        try:
            return msgspec.convert(value, schema, str_keys=True)
        except msgspec.ValidationError as error:
            raise self.make_corruption_error(name, error) from None

    def read_object(self, name: str) -> dict[str, Any]:
        """Parse the small JSON file `name`, or return an empty dict if there is none."""
        return read_json_object(self.source.fetch_file(name)) if self.source.has_file(name) else {}

    def read_text(self, name: str) -> str:
        """Read the UTF-8 file `name`, with universal newlines."""
        try:
            return self.source.fetch_file(name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.make_corruption_error(name, error) from None

    def parse_json[T](self, name: str, schema: type[T], fragment: Raw | bytes | None = None) -> T:
        """Parse the large JSON file `name`, or a `fragment` of it, as `schema`.

        Unlike the standard library's parser, this needs no decoded copy of the file, and can skip fields.
        """
        data = self.source.fetch_file(name).read_bytes().removeprefix(codecs.BOM_UTF8) if fragment is None else fragment
        try:
            return msgspec.json.decode(data, type=schema)
        except msgspec.ValidationError as error:
            raise self.make_corruption_error(name, error) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.make_corruption_error(name, f"expected JSON in UTF-8 ({error})") from None

    def get_special_text(self, role: str) -> str | None:
        """Return the text of the token that has a role such as "bos", or None if no file names one."""
        key = f"{role}_token"
        return _get_token_text(self.settings.get(key)) or _get_token_text(self.special_tokens_map.get(key))

    def list_special_texts(self) -> list[str]:
        """List the texts of the tokens that transformers makes special, whether or not they are added tokens."""
        tokens: list[object] = []
        for key, value in (*self.settings.items(), *self.special_tokens_map.items()):
            if key in _TOKEN_LIST_KEYS and isinstance(value, list | dict):
                tokens += value.values() if isinstance(value, dict) else value
            elif key.endswith("_token"):
                tokens.append(value)
        return list(filter(None, map(_get_token_text, tokens)))
