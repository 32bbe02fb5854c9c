"""Checks the defaults and constants in the families' tables against transformers' config classes."""

import copy

import numpy as np
import pytest

from nuqcodec.models.architectures.families import FAMILIES, find_checkpoint_family
from nuqcodec.models.architectures.model_export import get_text_config
from nuqcodec.models.architectures.rope import export_rope

pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

from synthetic_checkpoints import CASES, make_config  # noqa: E402

ERRORS = (KeyError, ValueError)


def get_family_and_config(case_name):
    config = make_config(CASES[case_name])
    return find_checkpoint_family(config), get_text_config(config)


def export_hyperparameters(family, text_config):
    config = family.complete_config(text_config)
    family.check_constants(config)
    stores_mscale = "rope.scaling.yarn_log_multiplier" in family.settings
    values, tensors = export_rope(config, family.rope_types, stores_mscale) if family.rope_types else ({}, {})
    metadata = family.export_settings(config, values)
    return {key: np.asarray(value).tolist() for key, value in (metadata | tensors).items()}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.model_type}-{family.architecture}")
def test_omitted_setting_has_default_of_transformers_or_is_rejected(family):
    configs = [config for other, config in map(get_family_and_config, CASES) if other is family]
    config_class = hf.CONFIG_MAPPING[family.model_type]
    for key in sorted(configs[0].keys() - {"model_type", "architectures"}):
        config = {name: value for name, value in configs[0].items() if name != key}
        try:
            actual = export_hyperparameters(family, config)
        except ERRORS:
            continue
        completed_config = config_class(**copy.deepcopy(config)).to_dict()
        assert actual == export_hyperparameters(family, completed_config), key


@pytest.mark.parametrize(
    ("case_name", "key", "value"),
    [
        ("qwen2", "head_dim", 32),
        ("phi3", "head_dim", 32),
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen35_text", "linear_value_head_dim", 64),
        ("gemma2", "attn_logit_softcapping", None),
        ("gemma2", "final_logit_softcapping", None),
        ("gemma2_27b", "query_pre_attn_scalar", 32),
        ("gemma3_text", "query_pre_attn_scalar", 64),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("deepseek_v3", "rope_interleave", False),
    ],
)
def test_setting_that_llama_cpp_cannot_follow_is_rejected(case_name, key, value):
    family, config = get_family_and_config(case_name)
    with pytest.raises(ValueError, match=f"{key} is {value}, but llama.cpp"):
        export_hyperparameters(family, config | {key: value})


@pytest.mark.parametrize("scaling", [{"type": "linear"}, {"type": "yarn"}, {"type": "yarn", "mscale_all_dim": 1.0}])
def test_deepseek_scaling_that_llama_cpp_computes_differently_is_rejected(scaling):
    family, config = get_family_and_config("deepseek_v3")
    with pytest.raises(ValueError, match=r"but llama\.cpp"):
        export_hyperparameters(family, config | {"rope_scaling": scaling | {"factor": 4.0}})
