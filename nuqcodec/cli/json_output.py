"""Formats each subcommand's result as one line of strict ASCII JSON. NaN and infinity become null."""

import json
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.models import Comparison, Report
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.evaluation import Estimate, Evaluation
from nuqcodec.models.model_comparison import sum_errors
from nuqcodec.models.planning.tensor_roles import classify_tensors


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | bytes | np.ndarray):
        return [_to_json_value(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _serialize_fields(**fields: Any) -> list[str]:
    return [json.dumps(_to_json_value(fields))]


def _get_size_fields(infos: Collection[TensorInfo]) -> dict[str, Any]:
    weight_count, nbytes = sum(info.size for info in infos), sum(info.nbytes for info in infos)
    bits_per_weight = 8 * nbytes / weight_count if weight_count else None
    return {"weights": weight_count, "bytes": nbytes, "bits_per_weight": bits_per_weight}


def _get_tensor_fields(name: str, info: TensorInfo) -> dict[str, Any]:
    return {"name": name, "type": info.type, "shape": info.shape, **_get_size_fields([info])}


def _get_error_fields(error: ErrorStatistics | None) -> dict[str, Any]:
    return {"relative_error": error and error.relative, "largest_error": error and error.largest}


def format_report(result: Report) -> list[str]:
    tensors, is_measured = result.tensors, bool(result.paths)
    return _serialize_fields(
        tensors=[
            _get_tensor_fields(name, after)
            | {"original_type": before.type}
            | _get_error_fields(error if is_measured else None)
            for name, (before, after, error) in tensors.items()
        ],
        **_get_size_fields([tensor.after for tensor in tensors.values()]),
        **_get_error_fields(
            ErrorStatistics.merge_all(tensor.error for tensor in tensors.values()) if is_measured else None
        ),
        notes=result.notes,
        files=list(map(str, result.paths)),
        seconds=result.seconds,
    )


def format_contents(tensors: TensorFile) -> list[str]:
    return _serialize_fields(
        tensors=[_get_tensor_fields(name, info) for name, info in tensors.info.items()],
        **_get_size_fields(tensors.info.values()),
        files=list(map(str, tensors.paths)),
        metadata=tensors.metadata,
        metadata_types=tensors.metadata.types,
    )


def format_comparison(comparisons: list[Comparison], original: TensorFile, quantized: TensorFile) -> list[str]:
    infos = {name: tensors.get_stored_info(name) for tensors in (original, quantized) for name in tensors}
    classifications = classify_tensors(infos)
    return _serialize_fields(
        tensors=[
            _get_tensor_fields(name, infos[name])
            | {"original_type": original.get_stored_info(name).type if name in original else None}
            | {
                "role": classifications[name].role,
                "layer": classifications[name].layer,
                **_get_error_fields(error),
                "remark": remark,
            }
            for name, error, remark in comparisons
        ],
        **_get_error_fields(sum_errors(comparisons)),
    )


def format_evaluation(result: Evaluation) -> list[str]:
    return _serialize_fields(
        **{key: item._asdict() if isinstance(item, Estimate) else item for key, item in result._asdict().items()}
    )
