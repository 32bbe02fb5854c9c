"""The table of each model family. To add one, write its `Family` and list it here."""

from collections.abc import Mapping
from typing import Any

from nuqcodec.models.architectures.families import bert, deepseek, gemma, gpt2, gpt_oss, llama, phi, qwen
from nuqcodec.models.architectures.family import Family
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.model_export import get_text_config

FAMILIES = (
    llama.MIXTRAL, llama.LLAMA, llama.MISTRAL, llama.MINISTRAL3, llama.MISTRAL3, llama.GRANITE, llama.GRANITE_MOE,
    qwen.QWEN2, qwen.QWEN2_MOE, qwen.QWEN3, qwen.QWEN3_MOE, qwen.QWEN35, qwen.QWEN35_MOE,
    gemma.GEMMA2, gemma.GEMMA3, gemma.GEMMA4, gemma.GEMMA4_UNIFIED,
    gpt_oss.GPT_OSS, phi.PHI3, deepseek.DEEPSEEK_V3, deepseek.GLM4_MOE, gpt2.GPT2, bert.BERT,
)  # fmt: skip
"""Where several have one model type or architecture, the first that matches is selected."""


def find_checkpoint_family(config: Mapping[str, Any]) -> Family | None:
    """Return the family of the text model that the contents of a config.json describe, or None if it has no table."""
    model_type = get_text_config(config).get("model_type")
    if (config.get("model_type"), model_type) == ("mistral3", "mistral"):
        return llama.MISTRAL3
    return next((family for family in FAMILIES if family.model_type == model_type), None)


def find_gguf_family(model: GgufModel) -> Family | None:
    """Return the family of a GGUF model, or None if it has no table."""
    return next(
        (family for family in FAMILIES if family.architecture == model.architecture and family.matches(model)), None
    )
