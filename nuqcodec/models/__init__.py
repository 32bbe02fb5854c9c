"""Quantizes, dequantizes and compares whole models.

`planning` selects a type for each tensor. `pipeline` reads the model, converts its tensors and writes the output.
"""

from nuqcodec.models.model_comparison import Comparison, compare
from nuqcodec.models.pipeline.auxiliary_files import locate
from nuqcodec.models.pipeline.model_conversion import Report
from nuqcodec.models.planning.overrides import read_tensor_types
from nuqcodec.models.plots import plot_errors
from nuqcodec.models.quantizer import dequantize, quantize

__all__ = ["Comparison", "Report", "compare", "dequantize", "locate", "plot_errors", "quantize", "read_tensor_types"]
