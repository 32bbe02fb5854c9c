"""Quantized (packed) weights in PyTorch.

Importing this package registers the `nuqcodec` quantization method with transformers, so that `from_pretrained` loads
the model directories that `nuqcodec quantize` writes.
"""

from importlib.util import find_spec

if missing := [name for name in ("torch", "transformers", "greenlet") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"nuqcodec.torch needs {' and '.join(missing)}: pip install 'nuqcodec[torch]'", name=missing[0]
    )

from nuqcodec.torch.calibration import Calibration
from nuqcodec.torch.calibration.imatrix import save_imatrix
from nuqcodec.torch.evaluation import evaluate
from nuqcodec.torch.hf.gguf_loader import from_gguf
from nuqcodec.torch.hf.quantizer import NuqcodecConfig
from nuqcodec.torch.modules import QuantEmbedding, QuantLinear
from nuqcodec.torch.quant_api import dequantize_model, quantize_model, set_precision
from nuqcodec.torch.tensor_subclass import PackedWeight

__all__ = [
    "Calibration",
    "NuqcodecConfig",
    "PackedWeight",
    "QuantEmbedding",
    "QuantLinear",
    "dequantize_model",
    "evaluate",
    "from_gguf",
    "quantize_model",
    "save_imatrix",
    "set_precision",
]
