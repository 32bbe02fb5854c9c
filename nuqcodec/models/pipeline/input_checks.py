"""Rejects checkpoints whose tensors are not the model's weights: adapters, and codes that are not decoded."""

import re
from collections.abc import Iterator, Mapping

from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.model_directory import ADAPTER_WEIGHTS_NAME
from nuqcodec.models.configs import QUANTIZATION_KEY
from nuqcodec.models.pipeline.model_source import ModelSource
from nuqcodec.models.pipeline.quantization_schemes import make_quantization_error, read_quantization_scheme
from nuqcodec.models.planning.tensor_roles import ADAPTER_TENSOR_NAME, has_gguf_names

_ADAPTER_FILES = ("adapter_config.json", ADAPTER_WEIGHTS_NAME, "adapter_model.bin")

_NAME_SUFFIXES_BY_METHOD = {
    "GPTQ or AWQ": r"qweight|qzeros",
    "bitsandbytes": r"weight\.(absmax|quant_map|quant_state\..*)|SCB",
    "compressed-tensors": r"weight_packed",
    "MXFP4": r"\w+_proj(_|\.)blocks|weight\.blocks",
    "NVFP4": r"weight_scale_2|weight_global_scale",
    "HQQ": r"W_q",
    "quanto": r"weight\._data(\._data)?",
    "torchao": r"_weight_qdata",
    "ExLlama": r"q_weight|trellis",
    "AQLM": r"\w+_proj\.codes",
    "ComfyUI's scaled formats": r"comfy_quant|scaled_fp8",
}
_METHOD_PATTERNS = {method: re.compile(rf"(^|\.)({suffix})$") for method, suffix in _NAME_SUFFIXES_BY_METHOD.items()}
_WEIGHT_SCALE = re.compile(r"(^|\.)(weight_scale(_inv)?|scale_weight)$")
_ANY_SCALE = re.compile(r"(scales?|scale_inv|zeros?|zero_points?|absmax)$", re.IGNORECASE)
_INTEGER_TYPES = ("I8", "U8", "I16", "U16", "I32", "U32")


def _make_adapter_error(source: ModelSource, evidence: str) -> ValueError:
    return ValueError(
        f"{source.name} contains an adapter ({evidence}), which is not applied; merge it into the original weights, "
        "as with peft's merge_and_unload and save_pretrained, and use the result"
    )


def check_source(source: ModelSource) -> None:
    """Raise `ValueError` if the config or the file names indicate an adapter, or a scheme that cannot be decoded.

    It reads no weights, so it can run before they are downloaded.
    """
    names = [source.path.name, *source.list_entries()]
    if adapter_file := next((name for name in _ADAPTER_FILES if name in names), None):
        raise _make_adapter_error(source, adapter_file)
    read_quantization_scheme(source)


def _list_third_party_tensors(infos: Mapping[str, TensorInfo]) -> Iterator[tuple[str, str]]:
    """Yield (method, tensor name) for each indicator of third-party quantization, the most specific first."""
    unpacked = {name: info for name, info in infos.items() if not info.packed}
    for method, pattern in _METHOD_PATTERNS.items():
        yield from ((method, name) for name in unpacked if pattern.search(name))
    scaled_modules = {name.rpartition(".")[0] for name in infos if _ANY_SCALE.search(name)}
    for name, info in unpacked.items():
        module, _, attribute = name.rpartition(".")
        if len(info.shape) < 2:
            continue
        if re.match(r"F[468](_|$)", info.type):  # its scales may have any name, or be in another file
            yield f"FP{info.type[1]}", name
        elif info.type in _INTEGER_TYPES and (attribute == "weight" or module in scaled_modules):
            yield f"{info.type} codes", name
    yield from (("separate weight scales", name) for name in infos if _WEIGHT_SCALE.search(name))


def check_tensors(source: ModelSource, tensors: TensorFile) -> None:
    """Raise `ValueError` if the tensors are an adapter's, or indicate third-party quantization."""
    if has_gguf_names(tensors.info):  # llama.cpp applies the scales that its own files contain
        return
    matrices = [name for name, info in tensors.info.items() if len(info.shape) > 1]
    if matrices and all(map(ADAPTER_TENSOR_NAME.search, matrices)):
        raise _make_adapter_error(source, f"tensor {matrices[0]!r}")
    if evidence := next(_list_third_party_tensors(tensors.info), None):
        raise make_quantization_error(
            source, evidence[0], f"tensor {evidence[1]!r} without a {QUANTIZATION_KEY} that describes it"
        )
