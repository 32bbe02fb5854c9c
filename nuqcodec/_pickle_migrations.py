"""Resolves the module paths in version 1 pickles, which release 0.1.0 wrote, to the present definitions.

A pickle names each class and function by its module path, and `pickle.load` and `torch.load` import that path, with no
hook that a library could use. Each path that no longer exists is therefore entered in `sys.modules`, as a placeholder
that holds only the pickled names. When you move or rename anything that a release has pickled, add a row here.
"""

import sys
from types import ModuleType
from typing import Any

_MOVED_NAMES = {
    "nuqcodec.format_table": {"Format": "nuqcodec:Format"},
    "nuqcodec.hessians": {"Hessian": "nuqcodec:Hessian", "Window": "nuqcodec.core.hessian:ColumnBlock"},
    "nuqcodec.prepared": {"PreparedTensor": "nuqcodec:PreparedTensor"},
    "nuqcodec.registry": {"BackendStatus": "nuqcodec.backend.registry:BackendStatus"},
    "nuqcodec.tensor": {
        "QuantizedTensor": "nuqcodec:QuantizedTensor",
        "UnsupportedTensor": "nuqcodec:UnsupportedTensor",
    },
    "nuqcodec.models.comparison": {
        "Comparison": "nuqcodec.models:Comparison",
        "Error": "nuqcodec.models.error_statistics:ErrorStatistics",
    },
    "nuqcodec.models.conversion": {
        "Report": "nuqcodec.models:Report",
        "TensorReport": "nuqcodec.models.pipeline.model_conversion:TensorReport",
    },
    "nuqcodec.models.estimates": {
        "Estimate": "nuqcodec.models.evaluation:Estimate",
        "Evaluation": "nuqcodec.models.evaluation:Evaluation",
    },
    "nuqcodec.torch.layers": {
        "QuantEmbedding": "nuqcodec.torch:QuantEmbedding",
        "QuantLinear": "nuqcodec.torch:QuantLinear",
    },
    "nuqcodec.torch.packed": {"from_bytes": "nuqcodec.torch.storage:rebuild_storage"},
    "nuqcodec.torch.pretrained": {
        "NuqcodecConfig": "nuqcodec.torch:NuqcodecConfig",
        "NuqcodecQuantizer": "nuqcodec.torch.hf.quantizer:NuqcodecQuantizer",
    },
    "nuqcodec.torch.state": {
        "_load": "nuqcodec.torch.state_dict:_load_packed_weights",
        "_save": "nuqcodec.torch.state_dict:_save_packed_weights",
    },
    "nuqcodec.torch.weight": {"_rebuild": "nuqcodec.torch.tensor_subclass:rebuild_weight"},
    "nuqcodec_cuda.results": {"_uploaded": "nuqcodec_cuda.runtime.result_array:_rebuild_result_array"},
    "nuqcodec_cuda.weights": {"_prepare_again": "nuqcodec_cuda.prepared:_rebuild_prepared_weights"},
}
"""Maps an old module path to its pickled names, and each name to its present "module:name"."""


class _PickledModule(ModuleType):
    """Imports a definition only when a pickle accesses it, since torch and PyCUDA are optional."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED_NAMES[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} exists only for old pickles, and has no {name!r}")
        import pkgutil  # slow to import

        return pkgutil.resolve_name(_MOVED_NAMES[self.__name__][name])


def register_pickled_modules() -> None:
    """Make the module paths of version 1 pickles importable."""
    sys.modules.update({path: _PickledModule(path) for path in _MOVED_NAMES})
