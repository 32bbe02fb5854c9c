"""Measures a quantized language model's KL divergence and perplexity against the original, as llama-perplexity does."""

import inspect
import operator
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from nuqcodec.models.configs import LayerPrecision, validate_precision
from nuqcodec.models.evaluation import Evaluation
from nuqcodec.models.pipeline.chunking import ProgressCallback
from nuqcodec.models.pipeline.model_source import open_source_pair
from nuqcodec.torch.calibration.datasets import read_text
from nuqcodec.torch.calibration.language_model import LanguageModel
from nuqcodec.torch.quant_api import set_precision
from nuqcodec.torch.storage import DeviceLike, validate_device

_MIN_CONTEXT_LENGTH = 4
_LOGITS_PER_BATCH = {"cpu": 1 << 19, "cuda": 1 << 26}
"""By device type. On the CPU, a batch fits in the cache."""


@torch.inference_mode()
def compute_scored_logits(model: PreTrainedModel, chunk: Tensor) -> Tensor:
    """Compute the logits that predict the scored tokens, `chunk[len(chunk) // 2 + 1 :]`, which have enough context.

    Args:
        model: A causal language model.
        chunk: Token IDs, int64 of shape (context length,).

    Returns:
        Logits of shape (scored tokens, vocabulary size), on the model's device.
    """
    scored_count = len(chunk) - len(chunk) // 2 - 1
    can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": scored_count} if can_skip_logits else {}
    logits: Tensor = model(chunk[None, :-1].to(model.device), use_cache=False, **options).logits
    return logits[0, -scored_count:]


def _compute_batch_metrics(original: Tensor, quantized: Tensor, next_tokens: Tensor) -> Tensor:
    original, quantized = original.log_softmax(-1), quantized.log_softmax(-1)
    kl_divergence = (original.exp() * (original - quantized)).nansum(-1)  # NaN where both probabilities are 0
    original_nll, quantized_nll = (
        -log_probabilities.gather(-1, next_tokens[:, None])[:, 0] for log_probabilities in (original, quantized)
    )
    top_token_agreement = (original.argmax(-1) == quantized.argmax(-1)).float()
    return torch.stack((kl_divergence, original_nll, quantized_nll, top_token_agreement))


def compute_token_metrics(original_logits: Tensor, quantized_logits: Tensor, chunk: Tensor) -> NDArray[np.float64]:
    """Compare two models' predictions at each scored token of a chunk.

    Args:
        original_logits: The original model's result from `compute_scored_logits`.
        quantized_logits: The quantized model's, on the same device.
        chunk: The token IDs, int64 of shape (context length,).

    Returns:
        float64, shape (4, scored tokens). The rows are the KL divergence, the original model's negative log-likelihood
        (NLL) of the next token, the quantized model's NLL, and 1 where the two have the same top token, else 0.
    """
    device = original_logits.device
    batch_size = max(_LOGITS_PER_BATCH[device.type] // original_logits.shape[-1], 1)
    next_tokens = chunk[-len(original_logits) :].to(device)
    splits = (tensor.split(batch_size) for tensor in (original_logits, quantized_logits, next_tokens))
    metrics = torch.cat([_compute_batch_metrics(*batch) for batch in zip(*splits, strict=True)], dim=1)
    return metrics.cpu().double().numpy()


def _check_compatibility(original: LanguageModel, quantized: LanguageModel, context: int) -> None:
    original_size, quantized_size = (model.config.get_text_config().vocab_size for model in (original, quantized))
    if original_size != quantized_size:
        raise ValueError(f"the models' vocabulary sizes differ: {original_size:,} and {quantized_size:,}")
    if context > (max_context := min(model.max_context_length or context for model in (original, quantized))):
        raise ValueError(f"context ({context:,}) exceeds the model's maximum context length ({max_context:,})")


def _apply_precision(model: PreTrainedModel, is_gguf: bool, precision: LayerPrecision | None) -> str:
    """Set the quantized model's activation precision. Return its name, or "per-layer" if it is left as loaded."""
    if precision is None and not is_gguf:
        return "per-layer"
    set_precision(model, precision := precision or ("ggml" if model.device.type == "cpu" else "fast"))
    return precision


def evaluate(
    original: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    text: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantized_revision: str | None = None,
    chunks: int | None = None,
    context: int = 512,
    device: DeviceLike = "cpu",
    precision: LayerPrecision | None = None,
    progress: ProgressCallback = lambda done, total: None,
) -> Evaluation:
    """Run two language models on a text, in float32, and compare their predictions on the second half of each chunk.

    Args:
        original: The reference model, whose tokenizer is used: a GGUF file, a model directory or a hub name.
        quantized: The model to measure, in any of the same forms.
        text: The path of a UTF-8 text file.
        revision: The branch, tag or commit of each model that is on the hub.
        quantized_revision: The branch, tag or commit of `quantized`, in place of `revision`.
        chunks: The number of chunks to read from the start of the text. The default is all.
        context: The number of tokens in a chunk, at least 4.
        device: The torch device that holds and runs both models.
        precision: The activation precision of all quantized layers of `quantized`, as for `set_precision`. By default,
            each layer of a directory has the precision that `from_pretrained` gives it, and a GGUF file has "ggml" on
            the CPU and "fast" on a GPU.
        progress: Called with the number of tokens processed so far and the total.

    Returns:
        The KL divergence, both perplexities, their ratio and the top-token agreement, each with a `value` and a
        `standard_error`, and the token count, chunk count and precision.

    Raises:
        ValueError: An option is invalid; the text is empty, not UTF-8 or shorter than `context`; a model is not a
            causal language model or produces NaN logits; or the vocabulary sizes differ.
        OSError: A file cannot be read.
    """
    if operator.index(context) < _MIN_CONTEXT_LENGTH:
        raise ValueError(f"context must be at least {_MIN_CONTEXT_LENGTH}, got {context}")
    if chunks is not None and operator.index(chunks) < 1:
        raise ValueError(f"chunks must be at least 1, got {chunks}")
    if precision is not None:
        validate_precision(precision)
    device, content = validate_device(device), read_text(text, require_whole_file=chunks is None)
    sources = open_source_pair(original, quantized, revision, quantized_revision)
    original_source, quantized_source = map(LanguageModel, sources)
    _check_compatibility(original_source, quantized_source, context)
    token_ids = original_source.tokenize_text(content, context, chunks)
    original_model = set_precision(original_source.load_model(device), "fine")
    quantized_model = quantized_source.load_model(device)
    precision_name = _apply_precision(quantized_model, quantized_source.is_gguf, precision)
    chunk_metrics = []
    progress(0, token_ids.numel())
    for chunk_number, chunk in enumerate(token_ids, start=1):
        metrics = compute_token_metrics(
            compute_scored_logits(original_model, chunk), compute_scored_logits(quantized_model, chunk), chunk
        )
        for source, nll in zip((original_source, quantized_source), metrics[1:3], strict=True):
            if np.isnan(nll).any():
                raise ValueError(f"{source.name} produces logits that are not finite, in chunk {chunk_number}")
        chunk_metrics.append(metrics)
        progress(chunk_number * context, token_ids.numel())
    return Evaluation.from_scores(chunk_metrics, precision_name)
