"""Finds the quantized weights among a checkpoint's tensors, and checks their types and shapes against its config."""

import math
from collections.abc import Collection, Iterator

from nuqcodec.files import TensorFile
from nuqcodec.models.pipeline.quantization_schemes import QuantizationScheme
from nuqcodec.models.pipeline.quantized_sources.scaled_weight import CodeType, ScaledWeight
from nuqcodec.models.pipeline.quantized_sources.stored_matrices import StoredMatrices, TileCache

_FLOAT_TYPES = ("F32", "F16", "BF16")
_E8M0_TYPES = ("U8", "F8_E8M0")
_FP8_CODE_TYPES: dict[str, CodeType] = {"F8_E4M3": "E4M3", "F8_E5M2": "E5M2"}
_MXFP4_BLOCK_SHAPE, _NVFP4_BLOCK_SHAPE = (1, 32), (1, 16)
_WORD_BITS = 32


def _divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


class _WeightFinder:
    """Each `_read_*` method takes the name of a tensor of codes, and raises `ValueError` if its layout is unknown."""

    def __init__(self, tensors: TensorFile, scheme: QuantizationScheme) -> None:
        self._tensors, self._scheme, self._tile_cache = tensors, scheme, TileCache()

    def _find_name(self, *candidates: str) -> str | None:
        return next((name for name in candidates if name in self._tensors), None)

    def _make_layout_error(self, name: str, expectation: str) -> ValueError:
        info = self._tensors.info[name]
        return ValueError(f"tensor {name!r} is {info.type} of shape {info.shape}, expected {expectation}")

    def _get_shape(self, name: str, types: Collection[str]) -> tuple[int, ...]:
        """Return the shape of a tensor, which must exist, have one of `types` and not be empty."""
        if name not in self._tensors:
            raise ValueError(f"tensor {name!r} is missing")
        if (info := self._tensors.info[name]).type not in types or not info.size:
            raise self._make_layout_error(name, f"non-empty {' or '.join(types)}")
        return info.shape

    def _view_matrices(
        self, name: str, types: Collection[str], shape: tuple[int, ...], is_transposed: bool = False
    ) -> StoredMatrices:
        """View a tensor whose shape must be `shape`, or if `is_transposed` its reverse."""
        if self._get_shape(name, types) != (expected := shape[::-1] if is_transposed else shape):
            raise self._make_layout_error(name, f"shape {expected}")
        *batch_shape, row_count, column_count = (1, *shape)
        tile_cache = self._tile_cache if is_transposed else None
        return StoredMatrices(self._tensors, name, (math.prod(batch_shape), row_count, column_count), tile_cache)

    def _view_grid(self, name: str, types: Collection[str], weight_shape: tuple[int, ...]) -> StoredMatrices:
        """View scales or zero points, whose axes of length 1 may be omitted."""
        shape, batch_shape = self._get_shape(name, types), weight_shape[:-2]
        if math.prod(shape) == 1 or shape == batch_shape:
            grid_shape = math.prod(shape), 1, 1
        elif len(shape) == len(weight_shape) and shape[:-2] == batch_shape:
            grid_shape = math.prod(batch_shape), shape[-2], shape[-1]
        elif shape == weight_shape[:-1] and not batch_shape:
            grid_shape = 1, shape[0], 1
        elif len(shape) == 4 and shape[1::2] == (1, 1) and not batch_shape:  # ModelOpt's blocks
            grid_shape = 1, shape[0], shape[2]
        else:
            raise self._make_layout_error(name, f"a grid for a weight of shape {weight_shape}")
        return StoredMatrices(self._tensors, name, grid_shape)

    def _select_block_shape(
        self, scales: StoredMatrices, weight_shape: tuple[int, ...], *further_shapes: tuple[int, int]
    ) -> tuple[int, int]:
        """Select the block shape that gives the grid of `scales`. The grid alone is ambiguous for partial blocks."""
        row_count, column_count = weight_shape[-2:]
        declared = sorted({*self._scheme.block_shapes, *further_shapes})
        matches = {
            (min(height, row_count), min(width, column_count))
            for height, width in (*declared, (row_count, column_count), (1, column_count), (row_count, 1))
            if (_divide_up(row_count, height), _divide_up(column_count, width)) == scales.shape[1:]
        }
        if len(matches) != 1:
            raise self._make_layout_error(
                scales.name,
                f"scales for a weight of shape {weight_shape} with exactly one of the config's block shapes {declared}",
            )
        return matches.pop()

    def _select_bits(self, name: str, code_count: int, word_count: int) -> int:
        """Select the size of integer codes of which `code_count` fill `word_count` words."""
        declared = sorted(self._scheme.integer_bits)
        matches = [bits for bits in declared if _divide_up(code_count * bits, _WORD_BITS) == word_count]
        if len(matches) != 1:
            raise self._make_layout_error(name, f"rows of {code_count} codes of exactly one of {declared} bits")
        return matches[0]

    def _view_group_indices(self, name: str, column_count: int) -> StoredMatrices | None:
        return self._view_matrices(name, ["I32"], (column_count,)) if name in self._tensors else None

    def _view_zero_points(
        self, name: str, scales: StoredMatrices, weight_shape: tuple[int, ...], code_type: CodeType
    ) -> StoredMatrices | None:
        """View compressed-tensors' zero points, which are packed along the rows if the codes are packed."""
        if "INT" not in code_type or not (self._scheme.is_asymmetric or name in self._tensors):
            return None
        if "UINT" in code_type and name in self._tensors and self._tensors.info[name].type == "I32":
            word_count = _divide_up(scales.shape[1] * (4 if code_type == "UINT4" else 8), _WORD_BITS)
            return self._view_matrices(name, ["I32"], (*weight_shape[:-2], word_count, scales.shape[2]))
        zero_points = self._view_grid(name, ["I8"], weight_shape)
        if zero_points.shape != scales.shape:
            raise self._make_layout_error(name, f"the shape of {scales.name!r}")
        return zero_points

    def _read_bytes(self, name: str, scales_name: str) -> ScaledWeight:
        """Read FP8 or INT8 codes, which have the weight's name and shape."""
        code_type = _FP8_CODE_TYPES.get(self._tensors.info[name].type, "INT8")
        shape, is_integer = self._tensors.info[name].shape, code_type == "INT8"
        codes = self._view_matrices(name, [*_FP8_CODE_TYPES, "I8"], shape)
        if self._scheme.method == "fbgemm_fp8" and len(shape) == 3:
            # Llama 4's experts are (experts, inputs, outputs), and their scales have either order of the last two axes.
            grid_shape = shape[0], 1, shape[2]
            if sorted(self._get_shape(scales_name, _FLOAT_TYPES)) != sorted(grid_shape):
                raise self._make_layout_error(scales_name, f"shape {grid_shape}")
            scales = StoredMatrices(self._tensors, scales_name, grid_shape)
        else:
            scales = self._view_grid(scales_name, (*_FLOAT_TYPES, *(() if is_integer else _E8M0_TYPES)), shape)
        is_4_bit = is_integer and self._scheme.integer_bits == {4}
        return ScaledWeight(
            name,
            "INT4" if is_4_bit else "INT8" if is_integer else "FP8",
            is_4_bit,
            shape,
            code_type,
            codes,
            scales,
            self._select_block_shape(scales, shape),
            self._view_zero_points(f"{name}_zero_point", scales, shape, code_type),
            group_indices=self._view_group_indices(f"{name}_g_idx", shape[-1]),
        )

    def _read_fp4(self, codes_name: str, scales_name: str) -> ScaledWeight:
        """Read MXFP4 or NVFP4 codes. Only NVFP4 has a global scale."""
        name, stored_shape = codes_name.removesuffix("_packed"), self._tensors.info[codes_name].shape
        shape, is_divisor = (*stored_shape[:-1], 2 * stored_shape[-1]), self._scheme.method == "compressed-tensors"
        codes = self._view_matrices(codes_name, ["U8", "I8"], stored_shape)
        scales = self._view_grid(scales_name, ["F8_E4M3", *_E8M0_TYPES], shape)
        if scales.type in _E8M0_TYPES:
            block_shape = self._select_block_shape(scales, shape, _MXFP4_BLOCK_SHAPE)
            return ScaledWeight(name, "MXFP4", True, shape, "E2M1", codes, scales, block_shape)
        global_scale = self._view_grid(name + ("_global_scale" if is_divisor else "_scale_2"), _FLOAT_TYPES, shape)
        if global_scale.shape[1:] != (1, 1):
            raise self._make_layout_error(global_scale.name, "one value for each matrix")
        block_shape = self._select_block_shape(scales, shape, _NVFP4_BLOCK_SHAPE)
        return ScaledWeight(
            name,
            "NVFP4",
            True,
            shape,
            "E2M1",
            codes,
            scales,
            block_shape,
            global_scale=global_scale,
            is_global_scale_divisor=is_divisor,
        )

    def _read_fp4_blocks(self, codes_name: str) -> ScaledWeight:
        """Read gpt-oss's experts, whose codes have the shape (experts, outputs, blocks, 16)."""
        name, stored_shape = codes_name.removesuffix("_blocks"), self._get_shape(codes_name, ["U8"])
        if len(stored_shape) != 4 or stored_shape[3] != 16:
            raise self._make_layout_error(codes_name, "shape (experts, outputs, blocks, 16)")
        expert_count, row_count, block_count = stored_shape[:3]
        codes = StoredMatrices(self._tensors, codes_name, (expert_count, row_count, 16 * block_count))
        scales = self._view_matrices(f"{name}_scales", _E8M0_TYPES, stored_shape[:3])
        shape = expert_count, row_count, 32 * block_count
        return ScaledWeight(name, "MXFP4", True, shape, "E2M1", codes, scales, _MXFP4_BLOCK_SHAPE, is_transposed=True)

    def _read_packed_integers(self, codes_name: str) -> ScaledWeight:
        """Read compressed-tensors' integer codes, which are packed along each row."""
        name, stored_shape = codes_name.removesuffix("_packed"), self._tensors.info[codes_name].shape
        codes = self._view_matrices(codes_name, ["I32"], stored_shape)
        stored_sizes = self._view_matrices(f"{name}_shape", ["I64", "I32"], (len(stored_shape),))
        shape = tuple(stored_sizes.read_all().tolist())
        if shape[:-1] != stored_shape[:-1]:
            raise self._make_layout_error(codes_name, f"codes for a weight of shape {shape}")
        bits = self._select_bits(codes_name, shape[-1], stored_shape[-1])
        code_type: CodeType = "UINT4" if bits == 4 else "UINT8"
        scales = self._view_grid(f"{name}_scale", _FLOAT_TYPES, shape)
        return ScaledWeight(
            name,
            f"INT{bits}",
            bits == 4,
            shape,
            code_type,
            codes,
            scales,
            self._select_block_shape(scales, shape),
            self._view_zero_points(f"{name}_zero_point", scales, shape, code_type),
            group_indices=self._view_group_indices(f"{name}_g_idx", shape[-1]),
            auxiliary_names=(stored_sizes.name,),
        )

    def _read_qweight(self, codes_name: str) -> ScaledWeight:
        """Read GPTQ's or AWQ's tensors, which are all transposed. GPTQ packs inputs into a word, and AWQ outputs."""
        prefix, is_awq = codes_name.removesuffix("qweight"), self._scheme.method == "awq"
        scales_name, zero_points_name = f"{prefix}scales", f"{prefix}qzeros"
        for name, types in ((codes_name, ["I32"]), (zero_points_name, ["I32"]), (scales_name, _FLOAT_TYPES)):
            if len(self._get_shape(name, types)) != 2:
                raise self._make_layout_error(name, "a matrix")
        group_count, row_count = self._tensors.info[scales_name].shape
        word_count = self._tensors.info[zero_points_name].shape[1]
        bits = self._select_bits(zero_points_name, row_count, word_count)
        stored_count = self._tensors.info[codes_name].shape[0]
        shape = row_count, stored_count if is_awq else stored_count * _WORD_BITS // bits
        scales = self._view_matrices(scales_name, _FLOAT_TYPES, (row_count, group_count), True)
        return ScaledWeight(
            f"{prefix}weight",
            self._scheme.method.upper(),
            bits == 4,
            shape,
            "AWQ_UINT4" if is_awq else "UINT4" if bits == 4 else "UINT8",
            self._view_matrices(codes_name, ["I32"], (word_count if is_awq else row_count, stored_count), True),
            scales,
            self._select_block_shape(scales, shape),
            self._view_matrices(zero_points_name, ["I32"], (word_count, group_count), True),
            self._scheme.zero_point_offset,
            self._view_group_indices(f"{prefix}g_idx", shape[1]),
        )

    def find_weight(self, name: str) -> ScaledWeight | None:
        """Return the weight whose codes are tensor `name`, or None if the scheme has no such codes."""
        info, method = self._tensors.info[name], self._scheme.method
        if len(info.shape) < 2 or info.is_float or info.packed:
            return None
        if method in ("gptq", "awq"):
            return self._read_qweight(name) if name.rpartition(".")[2] == "qweight" else None
        if method == "mxfp4":
            return self._read_fp4_blocks(name) if name.endswith("_blocks") else None
        if method == "compressed-tensors" and name.endswith("_packed"):
            scales_name = name.removesuffix("_packed") + "_scale"
            return self._read_fp4(name, scales_name) if info.type == "U8" else self._read_packed_integers(name)
        candidates = [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale"]
        if method == "fp8" and name.endswith(".weight"):  # DeepSeek-V4's and Mistral's names
            candidates += [name.removesuffix("weight") + suffix for suffix in ("scale", "qscale_weight")]
        if not (found_name := self._find_name(*candidates)):
            return None
        if (method, info.type) in (("modelopt", "U8"), ("fp8", "I8")):
            return self._read_fp4(name, found_name)
        if info.type in _FP8_CODE_TYPES or (method, info.type) == ("compressed-tensors", "I8"):
            return self._read_bytes(name, found_name)
        return None


def find_scaled_weights(tensors: TensorFile, scheme: QuantizationScheme) -> Iterator[ScaledWeight]:
    """Yield the weights that are quantized with `scheme`, in the order of their codes in `tensors`.

    Raises:
        ValueError: A tensor of a weight is missing, or has an unexpected type or shape.
    """
    return filter(None, map(_WeightFinder(tensors, scheme).find_weight, tensors))
