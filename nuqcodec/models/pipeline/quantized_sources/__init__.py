"""Opens a model's weights, and decodes those that another tool has quantized."""

from nuqcodec.files import TensorFile
from nuqcodec.models.pipeline.input_checks import check_source, check_tensors
from nuqcodec.models.pipeline.model_source import ModelSource
from nuqcodec.models.pipeline.quantization_schemes import read_quantization_scheme


def load_weights(source: ModelSource, keep_ggml_types: bool = False, *, keep_q4_0: bool = False) -> TensorFile:
    """Check a model's config, then fetch, open and check its weights.

    Args:
        source: The model.
        keep_ggml_types: Whether a quantized weight that MXFP4 or Q4_0 represents exactly is presented in that type.
            Its inputs are then its last axis, and it is listed under `TRANSPOSED_KEY` if the model's are not.
        keep_q4_0: The same for Q4_0 alone, which unlike MXFP4 can be decoded and multiplied.

    Returns:
        The stored tensors, unless another tool has quantized them. Then a view of the unquantized model: each weight
        has its original name and shape, and reads as float32. Its `get_stored_info` has the method's name and the size
        on disk, and is `packed` for 4-bit codes. Scales and zero points are absent, as are those of activations.

    Raises:
        ValueError: The source is an adapter, or in a quantized format that cannot be decoded.
        OSError: A file cannot be downloaded or read.
    """
    check_source(source)
    tensors = source.load_tensors()
    if scheme := read_quantization_scheme(source):
        from nuqcodec.models.pipeline.quantized_sources.decoded_view import make_decoded_view  # few models need it

        packed_types = ["MXFP4", "Q4_0"] if keep_ggml_types else ["Q4_0"] if keep_q4_0 else []
        try:
            tensors = make_decoded_view(tensors, scheme, source.config, packed_types)
        except ValueError as error:
            raise ValueError(f"cannot decode the {scheme.method} weights of {source.name}: {error}") from None
    check_tensors(source, tensors)
    return tensors
