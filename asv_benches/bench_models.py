"""Benchmarks whole-model operations on all cores, and the import of nuqcodec."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

import nuqcodec as nq
from asv_benches.support import workloads
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models


class Quantize:
    """Quantizing a Hugging Face checkpoint: the time of the command and the peak memory of the function."""

    params: ClassVar = [["NUQ", "Q4_K_M", "Q8_0", "F16"]]
    param_names: ClassVar = ["recipe"]
    timeout = 300

    def setup(self, recipe: str) -> None:
        self.source = workloads.download_model()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.output = Path(self.temporary_directory.name, "model")

    def teardown(self, recipe: str) -> None:
        self.temporary_directory.cleanup()

    def time_command(self, recipe: str) -> None:
        command = [sys.executable, "-m", "nuqcodec", "quantize", str(self.source), str(self.output), recipe]
        subprocess.run(command, check=True, capture_output=True)

    def peakmem_quantize(self, recipe: str) -> None:
        models.quantize(self.source, self.output, recipe)


class Export:
    """Exporting a checkpoint for llama.cpp: the time of the command and the peak memory of the function."""

    timeout = 300

    def setup_cache(self) -> str:
        return str(workloads.download_model())

    def time_command(self, source: str) -> None:
        command = [sys.executable, "-m", "nuqcodec", "quantize", source, "out.gguf", "Q4_K_M"]
        subprocess.run(command, check=True, capture_output=True)

    def peakmem_quantize(self, source: str) -> None:
        models.quantize(source, "out.gguf", "Q4_K_M")


class Read:
    """Opening a quantized checkpoint, and comparing it with the original."""

    timeout = 300

    def setup_cache(self) -> str:
        models.quantize(workloads.download_model(), "quantized", "Q4_K")
        return str(workloads.download_model())

    def time_load(self, source: str) -> None:
        nq.load("quantized")

    def time_compare(self, source: str) -> None:
        models.compare(nq.load(source), nq.load("quantized"))


class Gguf:
    """Opening, quantizing and dequantizing synthetic GGUF files."""

    timeout = 300

    def setup_cache(self) -> None:
        model = SyntheticModel(layer_count=4, hidden_size=2048, intermediate_size=8192, vocab_size=49152)
        model.save(Path("model.gguf"))
        model.save_imatrix(Path("imatrix.gguf"))
        models.quantize("model.gguf", "quantized.gguf", "Q4_K_M")
        model = SyntheticModel(layer_count=64, vocab_size=260_000, max_rows=2)
        merges = [f"word {index}" for index in range(260_000)]
        nq.save(
            "large_vocabulary.gguf", model.make_tensors(), model.make_metadata() | {"tokenizer.ggml.merges": merges}
        )

    def time_open_with_260000_words(self) -> None:
        nq.load("large_vocabulary.gguf")

    def time_read_260000_words(self) -> None:
        len(nq.load("large_vocabulary.gguf").metadata)

    def time_quantize(self) -> None:
        models.quantize("model.gguf", "out.gguf", "Q4_K_M", imatrix="imatrix.gguf")

    def peakmem_quantize(self) -> None:
        self.time_quantize()

    def time_dequantize(self) -> None:
        models.dequantize("quantized.gguf", "out.gguf", "F16")


def timeraw_import() -> tuple[str, str]:
    """The time of `import nuqcodec` in a new process that has already imported NumPy."""
    return "import nuqcodec", "import numpy"
