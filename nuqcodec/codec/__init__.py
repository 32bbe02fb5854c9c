"""The compiled encoders and decoders for host memory, with their thread and ISA settings."""

from nuqcodec.codec._native import (
    FORMAT_INDICES,
    apply_gptq,
    compute_absmax,
    compute_error_stats,
    convert_floats,
    decode_into,
    disable_nested_parallelism,
    get_isa,
    get_supported_isas,
    has_encoder,
    has_gptq_kernel,
    set_isa,
    set_openmp_runtime,
)
from nuqcodec.codec.encoding import compute_tensor_scale, encode_into, make_encode_error
from nuqcodec.codec.settings import configure_from_environment, get_num_threads, set_num_threads

__all__ = [
    "FORMAT_INDICES",
    "apply_gptq",
    "compute_absmax",
    "compute_error_stats",
    "compute_tensor_scale",
    "convert_floats",
    "decode_into",
    "disable_nested_parallelism",
    "encode_into",
    "get_isa",
    "get_num_threads",
    "get_supported_isas",
    "has_encoder",
    "has_gptq_kernel",
    "make_encode_error",
    "set_isa",
    "set_num_threads",
    "set_openmp_runtime",
]

configure_from_environment()
