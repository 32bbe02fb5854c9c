"""Reduces per-token scores of an original and a quantized model to means with standard errors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Estimate(NamedTuple):
    """A statistic over tokens.

    Attributes:
        value: The estimated value.
        standard_error: Its standard error, assuming independent tokens, as llama-perplexity does.
    """

    value: float
    standard_error: float


def _estimate_mean(samples: NDArray[np.float64]) -> Estimate:
    return Estimate(float(samples.mean()), float(samples.std() / np.sqrt(max(len(samples) - 1, 1))))


def _estimate_perplexity(nll: NDArray[np.float64]) -> Estimate:
    """Estimate exp(mean(nll)), with the standard error propagated to first order."""
    mean = _estimate_mean(nll)
    with np.errstate(over="ignore"):
        value = float(np.exp(mean.value))
    return Estimate(value, value * mean.standard_error)


class Evaluation(NamedTuple):
    """The quality of a quantized model relative to the original, on one text.

    Attributes:
        kl_divergence: The mean of KL(original || quantized) over the next-token distributions, in nats.
        original_perplexity: The original model's perplexity.
        perplexity: The quantized model's perplexity.
        perplexity_ratio: `perplexity / original_perplexity`. The samples are paired by token, so its relative standard
            error is far smaller than that of either perplexity.
        top_token_agreement: The fraction of positions at which both models predict the same token.
        tokens: The number of scored tokens.
        chunks: The number of text chunks.
        precision: The activation precision of the quantized model's layers: "fast", "fine", "exact" or "ggml", or
            "per-layer" if each layer has the precision that `from_pretrained` gives it.
    """

    kl_divergence: Estimate
    original_perplexity: Estimate
    perplexity: Estimate
    perplexity_ratio: Estimate
    top_token_agreement: Estimate
    tokens: int
    chunks: int
    precision: str

    @classmethod
    def from_scores(cls, scores: list[NDArray[np.float64]], precision: str) -> "Evaluation":
        """Summarize per-token scores.

        Args:
            scores: One array of shape (4, tokens) for each chunk. Its rows are the KL divergence, the original model's
                negative log-likelihood (NLL) of the next token, the quantized model's NLL, and 1 where the top tokens
                agree, else 0.
            precision: The value of the `precision` attribute.

        Returns:
            The statistics over all tokens of all chunks.
        """
        divergences, original_nll, quantized_nll, agreements = np.concatenate(scores, axis=1)
        return cls(
            kl_divergence=_estimate_mean(divergences),
            original_perplexity=_estimate_perplexity(original_nll),
            perplexity=_estimate_perplexity(quantized_nll),
            perplexity_ratio=_estimate_perplexity(quantized_nll - original_nll),
            top_token_agreement=_estimate_mean(agreements),
            tokens=len(divergences),
            chunks=len(scores),
            precision=precision,
        )
