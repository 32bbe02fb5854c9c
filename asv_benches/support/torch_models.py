"""Builds transformers models and token generation loops for the PyTorch benchmarks."""

import inspect
import subprocess
import sys
from collections.abc import Callable
from typing import Any

LLAMA_8B_CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_30B_CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
"""The shapes of Qwen3-30B-A3B, with 8 of its 48 layers."""
GRANITE_MODEL_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT_PROMPT_LENGTH = 16
EXPERT_CASES = ("prompt", "eager-1", "eager-8", "static-1", "static-8", "graph-1", "graph-8")
"""A long prompt, and generation at a batch size: without graphs, with a static cache, and by replaying one graph."""

_PEAK_MEMORY_SCRIPT = """
import re, sys, torch
def read_megabytes(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
torch_rss = read_megabytes("VmRSS")
import nuqcodec.torch, transformers
imports_rss, source = read_megabytes("VmRSS"), sys.argv[1]
load = nuqcodec.torch.from_gguf if source.endswith(".gguf") else transformers.AutoModelForCausalLM.from_pretrained
load(source).generate(torch.arange(100, 100 + int(sys.argv[2]))[None], max_new_tokens=64, min_new_tokens=64)
print(read_megabytes("VmHWM") - torch_rss, read_megabytes("VmHWM") - imports_rss)
"""


def measure_peak_megabytes(source: str, prompt_length: int) -> tuple[float, float]:
    """Load the model at `source` and generate 64 tokens in a new process. Linux only.

    Returns:
        The peak RSS above the RSS after importing torch, and above that after also importing transformers and nuqcodec.
    """
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, source, str(prompt_length)]
    above_torch, above_imports = map(float, subprocess.run(command, check=True, capture_output=True).stdout.split())
    return above_torch, above_imports


def make_random_model(model_type: str, recipe: str | None, device: str, **config_values: int) -> Any:
    """Return a language model with random bfloat16 weights, which are quantized unless `recipe` is None."""
    import torch
    import transformers

    import nuqcodec.torch

    with torch.device(device):
        config = transformers.AutoConfig.for_model(model_type, **config_values)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the default scale, attention averages the tokens, and routers then send them all to the same few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=4)
    if recipe:
        nuqcodec.torch.quantize_model(model, recipe)
        torch.cuda.empty_cache()
    return model.eval()


def make_generate_call(
    model: Any, prompt_length: int, token_count: int, batch_size: int = 1, **options: Any
) -> Callable[[], object]:
    """Return a function that greedily generates `token_count` tokens per sequence and waits for the result."""
    import torch

    prompt = torch.arange(100, 100 + batch_size * prompt_length, device=model.device).view(batch_size, prompt_length)
    options |= {"max_new_tokens": token_count, "do_sample": False, "pad_token_id": 0}
    # An out-of-range ID keeps the cost of the end-of-sequence check, but never ends generation.
    options["eos_token_id"] = model.config.vocab_size
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).cpu()


def make_graph_generate_call(model: Any, token_count: int, batch_size: int, is_compiled: bool) -> Callable[[], object]:
    """Like `make_generate_call`, but bypass `model.generate`: the host replays a CUDA graph of one decoding step."""
    import torch
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=SHORT_PROMPT_LENGTH + token_count)
    prompt = torch.arange(100, 100 + batch_size * SHORT_PROMPT_LENGTH, device=model.device).view(batch_size, -1)
    next_token, graph = torch.zeros_like(prompt[:, :1]), torch.cuda.CUDAGraph()
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def predict_next_token(tokens: Any) -> None:
        next_token.copy_(model(tokens, **{cache_keyword: cache}).logits[:, -1:].argmax(-1))

    run_decode_step = torch.compile(predict_next_token, fullgraph=True) if is_compiled else predict_next_token
    with torch.no_grad():
        predict_next_token(prompt)
        for _ in range(3):
            run_decode_step(next_token)
        with torch.cuda.graph(graph):
            run_decode_step(next_token)

    @torch.no_grad()
    def generate_tokens() -> object:
        cache.reset()
        predict_next_token(prompt)
        for _ in range(token_count - 1):
            graph.replay()
        return next_token.cpu()

    return generate_tokens


def make_expert_case_call(model: Any, case: str, token_count: int) -> tuple[Callable[[], object], int]:
    """Return a function that runs one of `EXPERT_CASES` and waits for the result, and the tokens that it processes.

    `token_count` is the number of tokens to generate for each sequence.
    """
    if case == "prompt":
        return make_generate_call(model, 2048, 1), 2048
    mode, batch_size = case.partition("-")[0], int(case.partition("-")[2])
    if mode == "graph":
        return make_graph_generate_call(model, token_count, batch_size, is_compiled=True), batch_size * token_count
    options = {"cache_implementation": "static"} if mode == "static" else {}
    return make_generate_call(model, SHORT_PROMPT_LENGTH, token_count, batch_size, **options), batch_size * token_count
