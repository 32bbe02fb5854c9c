"""Makes `save_pretrained` write a model directory in the same layout as `nuqcodec quantize`."""

import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.files import Metadata
from nuqcodec.files.manifest import MANIFEST_KEY, make_manifest_entry, serialize_manifest
from nuqcodec.files.model_directory import WEIGHTS_KEY
from nuqcodec.models.configs import MISSING_IMPORT_SENTINEL, QUANTIZATION_KEY, QUANTIZATION_METHOD
from nuqcodec.models.pipeline.transposition import TRANSPOSED_KEY
from nuqcodec.torch.hf._compat import list_unfused_names
from nuqcodec.torch.hf.precision_metadata import make_precision_metadata
from nuqcodec.torch.permuted_storage import PermutedStorage
from nuqcodec.torch.state_dict import FORMAT_SUFFIX
from nuqcodec.torch.storage import QuantizedStorage, to_tensor
from nuqcodec.torch.tensor_subclass import get_own_packed_weights


def _split_by_format(model: PreTrainedModel, name: str, storage: QuantizedStorage) -> dict[str, QuantizedTensor]:
    """Split a parameter of several formats into the tensors of the family's checkpoints, which have one format each.

    Raises:
        ValueError: transformers would not concatenate any tensors into that parameter when it loads them.
    """
    unfused_names, tensors = list_unfused_names(model, name), {}
    if len(unfused_names) != len(storage.parts):
        raise ValueError(f"cannot save {name} in the formats {storage.format}: its checkpoints have no separate parts")
    for unfused_name, part in zip(unfused_names, storage.parts, strict=True):
        tensor = part.to_quantized()
        if "*" in unfused_name:
            for expert, data in enumerate(tensor.data.reshape(tensor.shape[0], -1)):
                matrix = QuantizedTensor(data.copy(), tensor.format, tensor.shape[1:], tensor.scale)
                tensors[unfused_name.replace("*", str(expert))] = matrix
        else:
            tensors[unfused_name] = tensor
    return tensors


def build_state_dict_and_metadata(model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the safetensors metadata to save for `model`.

    In a file, a manifest in the metadata replaces the state dict's `_format` entries.
    """
    state_dict, manifest_entries, transposed = model.state_dict(), {}, []
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, weight in get_own_packed_weights(module).items():
            name, storage = f"{prefix}.{attribute}".removeprefix("."), weight.quantized_storage
            del state_dict[name + FORMAT_SUFFIX]
            if isinstance(storage, PermutedStorage):  # a manifest cannot describe the permutation
                state_dict[name] = weight.dequantize().cpu()
                continue
            if storage.parts[1:]:
                del state_dict[name]
                for stored_name, tensor in _split_by_format(model, name, storage).items():
                    state_dict[stored_name] = to_tensor(tensor.data)
                    manifest_entries[stored_name] = make_manifest_entry(tensor.format, tensor.shape, tensor.scale)
                continue
            manifest_entries[name] = make_manifest_entry(storage.format, storage.shape, storage.scale)
            if weight.is_transposed or getattr(module, "was_conv1d", False):
                transposed.append(name)
    metadata = Metadata({TRANSPOSED_KEY: transposed} if transposed else {}) | make_precision_metadata(model)
    return state_dict, {MANIFEST_KEY: serialize_manifest(manifest_entries, metadata, metadata)}


@functools.cache
def _make_guarded_class(config_class: Any) -> type:
    """Create a subclass that differs from `config_class` only in writing the import guard to config.json."""

    def copy_as_original_class(config: Any) -> Any:
        duplicate = object.__new__(config_class)
        vars(duplicate).update(vars(config))
        return duplicate

    def write_json_file(config: Any, *args: Any, **kwargs: Any) -> None:
        duplicate = copy_as_original_class(config)
        if dict(vars(config).get(QUANTIZATION_KEY) or {}).get("quant_method") == QUANTIZATION_METHOD:
            setattr(duplicate, WEIGHTS_KEY, MISSING_IMPORT_SENTINEL)
        duplicate.to_json_file(*args, **kwargs)

    namespace = {
        "to_json_file": write_json_file,
        "_has_import_guard": True,
        "__module__": config_class.__module__,
        # transformers makes each subclass a dataclass, which would generate these three methods anew.
        "__init__": config_class.__init__,
        "__eq__": lambda config, other: copy_as_original_class(config) == other,
        "__hash__": config_class.__hash__,
        # pickle cannot find the subclass by name, so pickles and copies have the original class.
        "__reduce_ex__": lambda config, protocol: (object.__new__, (config_class,), config.__getstate__()),
    }
    return type(config_class.__name__, (config_class,), namespace)


def enable_import_guard(config: PreTrainedConfig) -> None:
    """Make this config object write the import guard whenever it is saved with `QUANTIZATION_METHOD`.

    The guard is a `transformers_weights` value that stops `from_pretrained` unless `nuqcodec.torch` is imported.
    transformers deletes that attribute just before it writes a config and has no later hook, and it would serialize
    a method set on the instance. So the object gets a subclass, as in `torch.nn.utils.parametrize`, which leaves
    `PreTrainedConfig` and all other configs unchanged.
    """
    if not hasattr(config, "_has_import_guard"):
        config.__class__ = _make_guarded_class(type(config))  # type: ignore[arg-type]
