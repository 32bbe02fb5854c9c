"""Accumulates GPTQ's Hessian, and the cross-covariance for the target weights, over batches of tokens."""

import torch
from torch import Tensor

from nuqcodec.core.dtypes import Float32Array
from nuqcodec.core.hessian import Hessian

_BUFFER_TOKEN_COUNT = 2048
"""Batches are concatenated until they have this many tokens, and then multiplied together."""
_PANEL_ROW_COUNT = 512
"""The number of result rows that one matmul updates."""
_DAMPING_FRACTION = 0.7
"""This fraction of the median diagonal entry is added to the diagonal, since input variances differ between texts."""
_DAMPING_PRIOR_TOKEN_COUNT = 64
"""This value divided by the token count is added to `_DAMPING_FRACTION`, since fewer tokens give more noise."""


class HessianAccumulator:
    """Sums the Hessian `x.T @ x` and, if batches have errors, the cross-covariance `errors.T @ x`, in float32.

    Args:
        input_size: K, the number of columns of `x`.
        dtype: The dtype of the matmuls.
        device: The device of the batches and the sums.

    Attributes:
        token_count: The number of rows of `x` so far.
    """

    def __init__(self, input_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.token_count, self._dtype = 0, dtype
        self._hessian = torch.zeros(input_size, input_size, device=device)
        self._cross_covariance = torch.zeros(0)  # allocated when the width of the errors is known
        self._buffered_inputs, self._buffered_errors = list[Tensor](), list[Tensor]()

    def add_batch(self, x: Tensor, errors: Tensor | None = None) -> None:
        """Add inputs of shape (tokens, K), with errors of shape (tokens, error size) in either all batches or none."""
        self.token_count += len(x)
        self._buffered_inputs.append(x.to(self._dtype))
        if errors is not None:
            self._buffered_errors.append(errors.to(self._dtype))
        if sum(map(len, self._buffered_inputs)) >= _BUFFER_TOKEN_COUNT:
            self._flush_buffers()

    def _flush_buffers(self) -> None:
        if not self._buffered_inputs:
            return
        x = torch.cat(self._buffered_inputs)
        for start in range(0, x.shape[1], _PANEL_ROW_COUNT):  # the Hessian is symmetric: only its lower block triangle
            stop = start + _PANEL_ROW_COUNT
            self._hessian[start:stop, :stop] += x[:, start:stop].T @ x[:, :stop]
        if self._buffered_errors:
            errors = torch.cat(self._buffered_errors)
            if not self._cross_covariance.numel():
                self._cross_covariance = self._hessian.new_zeros(errors.shape[1], x.shape[1])
            for start in range(0, errors.shape[1], _PANEL_ROW_COUNT):
                stop = start + _PANEL_ROW_COUNT
                self._cross_covariance[start:stop] += errors[:, start:stop].T @ x
        self._buffered_inputs, self._buffered_errors = [], []

    def finalize_statistics(self, tensor_name: str) -> tuple[Hessian, Float32Array | None]:
        """Damp and factor the Hessian. This frees the sums, so the accumulator cannot be used afterwards.

        Args:
            tensor_name: For the error message.

        Returns:
            The Hessian, and the cross-covariance as float32 of shape (error size, K), or None if there were no errors.

        Raises:
            ValueError: The sums are not finite.
        """
        self._flush_buffers()
        hessian, cross_covariance = self._hessian, self._cross_covariance
        del self._hessian, self._cross_covariance
        if not (hessian.diagonal().isfinite().all() and cross_covariance.isfinite().all()):
            raise ValueError(f"the input activations of {tensor_name!r} are not finite on the calibration text")
        for start in range(0, len(hessian), _PANEL_ROW_COUNT):  # mirror the lower triangle
            stop = start + _PANEL_ROW_COUNT
            hessian[:start, start:stop] = hessian[start:stop, :start].T
        damping_fraction = _DAMPING_FRACTION + _DAMPING_PRIOR_TOKEN_COUNT / max(self.token_count, 1)
        hessian.diagonal().add_(hessian.diagonal().median() * damping_fraction)
        return (
            Hessian(hessian.cpu().numpy(), self.token_count),
            cross_covariance.cpu().numpy() if cross_covariance.numel() else None,
        )
