"""Creates a transformers config from a GGUF file's metadata."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from nuqcodec.files import TensorFile
from nuqcodec.models.architectures.families import find_gguf_family
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.tokenizer.vocabulary import TOKENIZER_PREFIX
from nuqcodec.torch.hf import gguf_fallback
from nuqcodec.torch.hf.gguf_tokenizer import list_invalid_id_keys

_TOKEN_ROLES = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def _read_token_ids(file: GgufModel) -> dict[str, Any]:
    """Read the config's special token IDs. An absent one is None, since its default may be outside the vocabulary."""
    metadata = file.tensors.lazy_metadata
    valid_keys = metadata.keys() - list_invalid_id_keys(metadata, file.get_length("token_embd.weight", 0))
    keys = {setting: f"{TOKENIZER_PREFIX}{role}_token_id" for setting, role in _TOKEN_ROLES.items()}
    return {setting: int(metadata[key]) if key in valid_keys else None for setting, key in keys.items()}


def _check_rope(config: PreTrainedConfig) -> None:
    """Raise `ValueError` for RoPE parameters that transformers would accept, and then fail on or turn into NaN."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        for name in ("rope_theta", "factor", "original_max_position_embeddings"):
            if not rope.get(name, 1) > 0:
                raise ValueError(f"RoPE's {name} must be positive, got {rope[name]}")
        if not 0 <= (fraction := rope.get("partial_rotary_factor", 1)) <= 1:
            raise ValueError(f"rope.dimension_count is {fraction:g} times the head size")


def read_gguf_config(tensors: TensorFile) -> PreTrainedConfig:
    """Create the config of a GGUF model: from its family's table, or with transformers' reader if it has none.

    Raises:
        ValueError: The file is not a language model, or its metadata is invalid or unsupported.
    """
    file, path = GgufModel(tensors), tensors.paths[0]
    if "token_embd.weight" not in tensors:
        raise ValueError(f"{path} ({file.architecture!r}) is not a language model: it has no token_embd.weight")
    layer_count, mtp_count = file.get("block_count", 0), file.get("nextn_predict_layers", 0)
    if not (isinstance(layer_count, int) and layer_count <= len(tensors)):
        raise ValueError(f"{path} declares {layer_count!r} layers, but has only {len(tensors):,} tensors")
    if mtp_count not in range(max(layer_count, 1)):
        raise ValueError(f"{path} declares {mtp_count!r} multi-token prediction layers, of {layer_count} layers in all")
    try:
        if family := find_gguf_family(file):
            config: PreTrainedConfig = AutoConfig.for_model(**family.read_config(file) | _read_token_ids(file))
        else:
            config = gguf_fallback.read_config(file, _read_token_ids(file))
        _check_rope(config)
    except Exception as error:  # a value can have any type, and transformers' validators raise their own classes
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(f"cannot read the {file.architecture} model in {path}: {cause}") from error
    config.name_or_path = str(path)
    return config
