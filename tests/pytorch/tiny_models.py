"""Small transformers models, and float reference models whose weights are decoded by the test oracle."""

import copy

import torch
import transformers as hf

import nuqcodec as nq
import nuqcodec.torch as nt
from nuqcodec.testing.matmul_reference import decode_to_float64

VOCABULARY_SIZE = 320
TOKENS = torch.randint(3, VOCABULARY_SIZE, (2, 19), generator=torch.Generator().manual_seed(1))
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _SIZES | {"vocab_size": VOCABULARY_SIZE, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_GPT2 = {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 1, "eos_token_id": 2}
_T5 = {"d_model": 256, "d_ff": 512, "num_layers": 1, "num_heads": 4, "vocab_size": VOCABULARY_SIZE}
MODELS = {
    "llama": (hf.LlamaForCausalLM, _DECODER | {"tie_word_embeddings": True}),
    "gpt2": (hf.GPT2LMHeadModel, _GPT2 | {"vocab_size": VOCABULARY_SIZE}),
    "vit": (hf.ViTForImageClassification, _SIZES | {"image_size": 32, "num_labels": 40}),
    "bert": (hf.BertForMaskedLM, _SIZES | {"vocab_size": VOCABULARY_SIZE}),
    "gemma3": (hf.Gemma3ForCausalLM, _DECODER | {"head_dim": 64}),
    "mixtral": (hf.MixtralForCausalLM, _DECODER | {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "t5": (hf.T5ForConditionalGeneration, _T5),
}
_SPARSE = _DECODER | {"num_hidden_layers": 1, "intermediate_size": 256, "num_experts_per_tok": 2, "head_dim": 64}
_FOUR_EXPERTS = _SPARSE | {"num_local_experts": 4}
EXPERT_MODELS = {
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, _SPARSE | {"num_experts": 4, "moe_intermediate_size": 256}),
    "sparse_mixtral": (hf.MixtralForCausalLM, _FOUR_EXPERTS),
    "gpt_oss": (hf.GptOssForCausalLM, _FOUR_EXPERTS | {"intermediate_size": 96}),
    "granite": (hf.GraniteMoeForCausalLM, _FOUR_EXPERTS),
}
"""Mixtures of experts in which a token selects two experts of four."""


def make_tiny_model(architecture, **settings):
    """Return a model with random weights and nonzero biases. `settings` override the config."""
    model_class, default_settings = (MODELS | EXPERT_MODELS)[architecture]
    model = model_class(model_class.config_class(**default_settings | settings)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.02)
    return model


def make_inputs(model):
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))
        return {"pixel_values": images.to(model.device, model.dtype)}
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(names, TOKENS.to(model.device))


@torch.no_grad()
def compute_logits(model):
    return model(**make_inputs(model)).logits.float().cpu()


def compute_error(actual, expected):
    """Return the L2 norm of the difference, relative to that of `expected`."""
    assert actual.shape == expected.shape
    actual, expected = (values.detach().cpu().double() for values in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def decode_reference_weight(weight):
    values = torch.from_numpy(decode_to_float64(weight.quantized())).float()
    return values.mT if weight.is_transposed else values


def make_reference_model(packed_model, original_model):
    """Return a float copy of `original_model` with the decoded weights of `packed_model`."""
    reference = copy.deepcopy(original_model).cpu()
    with torch.no_grad():
        for name, weight in packed_model.named_parameters():
            if isinstance(weight, nt.PackedWeight):
                was_conv1d = getattr(packed_model.get_submodule(name.rpartition(".")[0]), "was_conv1d", False)
                values = decode_reference_weight(weight)
                reference.get_parameter(name).copy_(values.T if was_conv1d else values)
    return reference


def compute_packed_fraction(model):
    weights = list(model.parameters())
    packed_count = sum(weight.numel() for weight in weights if isinstance(weight, nt.PackedWeight))
    return packed_count / sum(weight.numel() for weight in weights)


def assert_same_logits(packed_model, reference_model):
    """Compare logits at the default precision and at "exact". `packed_model` keeps the precision "exact"."""
    expected = compute_logits(reference_model)
    assert compute_error(compute_logits(packed_model), expected) < 3e-2
    assert compute_error(compute_logits(nt.set_precision(packed_model, "exact")), expected) < 1e-4


def make_linear_layer(format="Q4_K", rows=72, columns=512, device="cpu", bias=True):
    """Return a random `QuantLinear` and its decoded weights."""
    tensor = nq.encode(torch.randn(rows, columns), format)
    layer = nt.QuantLinear(tensor, torch.randn(rows).requires_grad_() if bias else None, device)
    return layer, torch.from_numpy(decode_to_float64(tensor)).float().to(device)
