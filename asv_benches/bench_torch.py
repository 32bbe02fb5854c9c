"""Benchmarks quantized layers and models in PyTorch. They are skipped without the `torch` extra."""

from importlib.util import find_spec
from typing import ClassVar

from asv_benches.support import gpu_workloads, torch_models, workloads
from nuqcodec import models


class _TorchBenchmark:
    timeout = 600

    def setup(self, *_: object) -> None:
        if not (find_spec("torch") and find_spec("transformers")):
            raise NotImplementedError("torch or transformers is not installed")


class SmallLayer(_TorchBenchmark):
    """The Python overhead of `QuantLinear`, measured on a layer whose kernel time is negligible."""

    def setup(self, *_: object) -> None:
        super().setup()
        import torch

        import nuqcodec.torch

        self.layer = nuqcodec.torch.QuantLinear.from_linear(torch.nn.Linear(256, 64, bias=False), "Q4_K")
        self.x = torch.ones(1, 1, 256)

    def time_call(self) -> None:
        self.layer(self.x)


class Pretrained(_TorchBenchmark):
    """Loading a quantized checkpoint with transformers, and generating with it on the CPU."""

    params: ClassVar = [["Q4_K_M", "NUQ"]]
    param_names: ClassVar = ["recipe"]

    def setup_cache(self) -> None:
        for recipe in self.params[0]:  # each output directory is named after its recipe
            models.quantize(workloads.download_model(), recipe, recipe)

    def setup(self, *params: object) -> None:
        super().setup()
        from transformers import AutoModelForCausalLM

        import nuqcodec.torch  # noqa: F401

        self.load_model = AutoModelForCausalLM.from_pretrained
        self.model = self.load_model(str(params[0]))

    def time_load(self, recipe: str) -> None:
        self.load_model(recipe)

    def time_generate_64(self, recipe: str) -> None:
        torch_models.make_generate_call(self.model, prompt_length=1, token_count=64)()

    def time_prompt_of_512(self, recipe: str) -> None:
        torch_models.make_generate_call(self.model, prompt_length=512, token_count=1)()

    def track_peak_megabytes(self, recipe: str) -> float:
        return torch_models.measure_peak_megabytes(recipe, torch_models.SHORT_PROMPT_LENGTH)[0]


class OnGpu(_TorchBenchmark):
    """Generating from a CUDA graph, with random weights in the shapes of Llama 3 8B."""

    params: ClassVar = [["Q4_K_M", "NUQ"], [1, 8]]
    param_names: ClassVar = ["recipe", "batch"]

    def setup(self, *params: object) -> None:
        super().setup()
        gpu_workloads.import_cuda_torch()
        recipe, batch_size = map(str, params)
        model = torch_models.make_random_model("llama", recipe, "cuda", **torch_models.LLAMA_8B_CONFIG)
        self.generate_tokens = torch_models.make_graph_generate_call(model, 256, int(batch_size), is_compiled=False)

    def time_generate_256(self, recipe: str, batch_size: int) -> None:
        self.generate_tokens()


class ExpertsOnGpu(_TorchBenchmark):
    """A mixture of experts in Q4_K_M, with random weights in the shapes of eight layers of Qwen3-30B-A3B."""

    params: ClassVar = [list(torch_models.EXPERT_CASES)]
    param_names: ClassVar = ["case"]

    def setup(self, *params: object) -> None:
        super().setup()
        gpu_workloads.import_cuda_torch()
        model = torch_models.make_random_model("qwen3_moe", "Q4_K_M", "cuda", **torch_models.QWEN3_30B_CONFIG)
        self.run_case, _ = torch_models.make_expert_case_call(model, str(params[0]), token_count=64)
        self.run_case()  # compiles the kernels

    def time_case(self, case: str) -> None:
        self.run_case()


class ExpertsOnCpu(_TorchBenchmark):
    """Generating with a pretrained mixture of experts in Q4_K_M."""

    def setup_cache(self) -> None:
        models.quantize(torch_models.GRANITE_MODEL_ID, "granite", "Q4_K_M")

    def setup(self, *_: object) -> None:
        super().setup()
        from transformers import AutoModelForCausalLM

        import nuqcodec.torch  # noqa: F401

        self.model = AutoModelForCausalLM.from_pretrained("granite")

    def time_generate_64(self) -> None:
        torch_models.make_generate_call(self.model, prompt_length=1, token_count=64)()

    def time_prompt_of_512(self) -> None:
        torch_models.make_generate_call(self.model, prompt_length=512, token_count=1)()
