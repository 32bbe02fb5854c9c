"""Tests that each private API of transformers that `nuqcodec.torch.hf._compat` wraps still behaves as assumed."""

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import make_tiny_model

from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.quantizer import NuqcodecConfig, NuqcodecQuantizer


def test_instantiate_model_applies_dtype_and_attention_implementation():
    config = make_tiny_model("llama").config
    _compat.set_attention_implementation(config, "eager")
    model = _compat.instantiate_model(hf.LlamaForCausalLM, config, torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert model(torch.tensor([[1]]), output_attentions=True).attentions[0] is not None  # only "eager" returns them


def test_list_float32_patterns_depends_on_model_dtype():
    model = make_tiny_model("t5")
    assert _compat.list_float32_patterns(model) == []
    assert _compat.list_float32_patterns(model.half()) == ["wo"]


def test_is_loaded_weight_is_false_for_new_head(tmp_path):
    make_tiny_model("llama").save_pretrained(tmp_path)
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert [name for name, weight in model.named_parameters() if not _compat.is_loaded_weight(weight)] == [
        "score.weight"
    ]


def test_mark_weight_loaded_prevents_initialization():
    with torch.device("meta"):
        model = make_tiny_model("llama")
    mlp = model.to_empty(device="cpu").model.layers[0].mlp
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.weight.detach().fill_(7)
    _compat.mark_weight_loaded(mlp.up_proj.weight)
    model.initialize_weights()
    assert (mlp.up_proj.weight == 7).all() and (mlp.down_proj.weight != 7).all()


def test_initialize_buffers_computes_rope_frequencies():
    with torch.device("meta"):
        model = make_tiny_model("llama")
    rope, head_size = model.model.rotary_emb, model.config.head_dim
    for name, buffer in list(rope.named_buffers()):
        setattr(rope, name, torch.zeros_like(buffer, device="cpu"))
    _compat.initialize_buffers(model)
    expected = model.config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
    torch.testing.assert_close(rope.inv_freq, expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_get_tied_weight_names_follows_config(is_tied):
    names = _compat.get_tied_weight_names(make_tiny_model("llama", tie_word_embeddings=is_tied))
    assert names == ({"lm_head.weight": "model.embed_tokens.weight"} if is_tied else {})


def test_get_quantizer_returns_quantizer_of_from_pretrained(tmp_path):
    make_tiny_model("llama").save_pretrained(tmp_path)
    assert _compat.get_quantizer(hf.AutoModelForCausalLM.from_pretrained(tmp_path)) is None
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=NuqcodecConfig("Q8_0"))
    assert isinstance(_compat.get_quantizer(model), NuqcodecQuantizer)


def test_set_quantizer_makes_save_pretrained_call_it(tmp_path):
    class Quantizer(NuqcodecQuantizer):
        def get_state_dict_and_metadata(self, model):
            return {"marker": torch.ones(1)}, {}

    model = make_tiny_model("llama")
    _compat.set_quantizer(model, Quantizer(NuqcodecConfig("Q8_0"), pre_quantized=True))
    model.save_pretrained(tmp_path)
    assert list(load_file(tmp_path / "model.safetensors")) == ["marker"]
    assert model.config.quantization_config.recipe == "Q8_0"


def test_dequantize_with_quantizer_detaches_it_and_keeps_dtype():
    model = make_tiny_model("llama", dtype="float32").bfloat16()
    _compat.set_quantizer(model, quantizer := NuqcodecQuantizer(NuqcodecConfig(), pre_quantized=True))
    _compat.dequantize_with_quantizer(model, quantizer)
    assert _compat.get_quantizer(model) is None and not hasattr(model.config, "quantization_config")
    assert model.dtype == torch.bfloat16


def test_ignore_unexpected_keys_filters_loading_report(tmp_path):
    make_tiny_model("llama").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"extra.a": torch.ones(1), "extra.ab": torch.ones(1)}, path)

    class Model(hf.LlamaForCausalLM):
        pass

    with _compat.ignore_unexpected_keys(Model, ["extra.a"]):
        assert set(Model.from_pretrained(tmp_path, output_loading_info=True)[1]["unexpected_keys"]) == {"extra.ab"}
    assert len(Model.from_pretrained(tmp_path, output_loading_info=True)[1]["unexpected_keys"]) == 2


@pytest.mark.parametrize("is_disabled", [False, True])
def test_disable_conversions_on_save_keeps_parameter_names(is_disabled, tmp_path):
    model = make_tiny_model("mixtral")
    if is_disabled:
        _compat.disable_conversions_on_save(model)
    model.save_pretrained(tmp_path)
    assert (load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()) == is_disabled


def test_resolve_transforms_merges_experts_in_natural_order(tmp_path):
    model = make_tiny_model("mixtral", num_local_experts=11, num_hidden_layers=1, intermediate_size=8)
    model.save_pretrained(tmp_path)
    tensors, target = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    resolved = list(_compat.resolve_transforms(tensors, _compat.get_weight_transforms(model), model))
    assert ("model.norm.weight", "model.norm.weight", None) in resolved
    converters = {name: converter for name, parameter_name, converter in resolved if parameter_name == target}
    merged = next(iter(converters.values()))({name: tensors[name].clone for name in converters})
    assert len(converters) == 11 and torch.equal(merged[target], model.get_parameter(target))


@pytest.mark.parametrize("shape", [(4, 64, 256), (4, 256, 64), (4, 64, 8), (4, 8, 64)])
def test_resolve_transforms_orients_experts_with_shortened_columns(shape):
    text_config = {"hidden_size": 256, "moe_intermediate_size": 32, "num_experts": 4, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = hf.Qwen3VLMoeModel(hf.Qwen3VLMoeConfig(text_config=text_config, vision_config={"depth": 1}))
    name = "language_model.layers.0.mlp.experts.gate_up_proj"
    [(_, _, converter)] = _compat.resolve_transforms([name], _compat.get_weight_transforms(model), model)
    assert converter({name: lambda: torch.zeros(shape)})[name].shape[1] == 64


def test_list_unfused_names_gives_checkpoint_names_in_order():
    model, prefix = make_tiny_model("sparse_mixtral"), "model.layers.0.mlp.experts"
    assert _compat.list_unfused_names(model, f"{prefix}.gate_up_proj") == [f"{prefix}.*.w{i}.weight" for i in (1, 3)]
    assert _compat.list_unfused_names(model, "model.norm.weight") == []


def test_experts_implementation_option_reaches_experts_but_not_json():
    config = hf.MixtralConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=8)
    assert _compat.get_experts_implementation(config) is None
    _compat.set_experts_implementation(config, "batched_mm")
    assert hf.MixtralModel(config).get_experts_implementation() == {"": "batched_mm"}
    assert "batched_mm" not in config.to_json_string(use_diff=False)


def test_experts_interface_attributes():
    gpt_oss, granite = make_tiny_model("gpt_oss"), make_tiny_model("granite")
    experts = granite.model.layers[0].block_sparse_moe.experts
    assert list(filter(_compat.uses_experts_interface, granite.modules())) == [experts]
    assert not any(map(_compat.has_transposed_matrices, granite.modules()))
    assert _compat.has_transposed_matrices(gpt_oss.model.layers[0].mlp.experts)
    gate, up = torch.randn(2, 3, 256)
    assert torch.allclose(_compat.apply_expert_gate(experts, torch.cat([gate, up], 1)), gate * gate.sigmoid() * up)


@pytest.mark.skipif(not hasattr(hf, "ErgoConfig"), reason="older transformers has no norm after experts")
def test_apply_post_expert_norm_passes_expert_of_each_row():
    config = hf.ErgoConfig(hidden_size=32, moe_intermediate_size=8, num_experts=4)
    experts = hf.models.ergo.modeling_ergo.ErgoExperts(config)
    torch.nn.init.normal_(experts.post_expert_norm.weight)
    y, indices = torch.randn(3, 2, 32), torch.randint(4, (3, 2))
    expected = experts.post_expert_norm(y[:, 1], indices[:, 1])
    assert torch.allclose(_compat.apply_post_expert_norm(experts, y, indices)[:, 1], expected)


@pytest.mark.parametrize(("k", "dtype"), [(16, torch.float32), (7, torch.float32), (16, torch.float64)])
def test_compute_grouped_matmul_uses_end_offsets(k, dtype):
    x, weights = torch.randn(5, k, dtype=dtype), torch.randn(3, k, 8, dtype=dtype)
    actual = _compat.compute_grouped_matmul(x, weights, torch.tensor([2, 2, 5], dtype=torch.int32))
    assert torch.allclose(actual, torch.cat([x[:2] @ weights[0], x[2:] @ weights[2]]), atol=1e-5)


def test_get_gguf_transforms_maps_qwen35_but_not_gpt2():
    config = hf.Qwen3_5TextConfig(num_hidden_layers=4)
    with torch.device("meta"):
        model = hf.Qwen3_5ForCausalLM(config)
    transforms = _compat.get_gguf_transforms("qwen35", config)
    [(_, target, _)] = _compat.resolve_transforms(["blk.0.ffn_up.weight"], transforms, model)
    assert target == "model.layers.0.mlp.up_proj.weight"
    assert _compat.get_gguf_transforms("gpt2", hf.GPT2Config()) is None


def test_gguf_processor_renames_and_transposes_conv1d_weight():
    name, target = "blk.0.ffn_up.weight", "transformer.h.0.mlp.c_fc.weight"
    processor, values = _compat.GgufProcessor("gpt2", make_tiny_model("gpt2"), [name]), np.arange(6.0).reshape(2, 3)
    assert processor.get_parameter_name(name) == target and processor.get_parameter_name("unknown") is None
    np.testing.assert_array_equal(processor.convert_arrays({name: values})[target], values.T)
