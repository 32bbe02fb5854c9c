"""The Hessian of a linear layer's squared output error, regularized and factored for GPTQ.

For inputs x of shape (samples, K), the Hessian is proportional to H = x.T @ x. Its diagonal is proportional to the
mean square of each input. The columns are divided into blocks of 256, which are permuted into descending order of
mean square. The permuted H is factored as R @ R.T, where R is block upper triangular.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.arrays import copy_to_host, validate_non_negative
from nuqcodec.core.dtypes import Float32Array
from nuqcodec.core.formats import TILE

_MAX_SHRINKAGE_FACTOR = 0.85
"""The upper bound of `Hessian.trust`. Correlations differ between texts, even for a large calibration set."""
_DAMPING_THRESHOLD = 0.05
"""The correlations of an input are damped if its mean square is below this fraction of the median. Otherwise GPTQ
would move very large errors into its column."""
_MIN_DIAGONAL = 1e-20
"""Keeps the matrix positive definite if an input is always zero."""
_RANK_TOLERANCE = 1e-4

_RENAMED_ATTRIBUTES = {"windows": "column_blocks", "_largest": "_max_diagonal", "_order": "_permutation"}
"""Maps the attribute names in pickles of version 0.1.0 to the current names."""


class ColumnBlock(NamedTuple):
    """Up to 256 adjacent columns that GPTQ quantizes together, after all earlier blocks of `Hessian.column_blocks`.

    Attributes:
        columns: The block's columns in the weight matrix. Their number is `width`.
        permuted_columns: The block's columns when all blocks are concatenated in quantization order.
        order: Shape (width,). Step i quantizes column `order[i]` of the block, in descending order of mean square.
        error_coefficients: Shape (width, width). `error_coefficients[j, i]` times the error of step i is added to the
            target weight of a later step j.
        importance: Shape (width,). The cost of a unit of squared error in each column, after later columns have
            compensated for it.
        inverse_factor: Shape (width, width). The inverse of the block's diagonal block of the Cholesky factor R.
    """

    columns: slice
    permuted_columns: slice
    order: NDArray[np.uint8]
    error_coefficients: Float32Array
    importance: Float32Array
    inverse_factor: Float32Array


def _make_hessian_error(reason: str) -> ValueError:
    return ValueError(f"hessian must be x.T @ x for inputs x, or a multiple of it, but {reason}")


def _validate_moments(moments: Any) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Return `moments` as a square host array, and its diagonal."""
    matrix = copy_to_host(moments, "hessian")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"hessian must be a square matrix, got shape {matrix.shape}")
    return matrix, validate_non_negative(matrix.diagonal(), "the diagonal of hessian")[0].astype(np.float64)


def _compute_correlations(
    matrix: NDArray[Any], diagonal: NDArray[np.float64], permutation: NDArray[np.intp]
) -> Float32Array:
    """Return `matrix` normalized to a unit diagonal, with permuted rows and columns.

    An input that is always zero gets a zero row and column, including the diagonal entry.
    """
    compute_dtype = np.float64 if matrix.dtype.itemsize > 4 else np.float32
    inverse_rms = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0).astype(compute_dtype)
    result = np.empty(matrix.shape, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, len(permutation), TILE):
            rows = permutation[start : start + TILE]
            normalized = matrix[rows] * inverse_rms[rows, None] * inverse_rms
            result[start : start + TILE] = normalized.take(permutation, axis=1)
        # Products with one pseudo-random vector check finiteness and symmetry without a K x K temporary.
        probe = np.cos(np.arange(len(permutation), dtype=np.float32) ** 2)
        left, right = probe @ result, result @ probe
    if not np.isfinite(right).all():
        raise _make_hessian_error("it is not finite")
    if np.linalg.norm(left - right) > 0.02 * np.linalg.norm(right):
        raise _make_hessian_error("it is not symmetric")
    return result


def _estimate_sample_count(correlations: Float32Array) -> float:
    """Return the rank if it is below 90% of the number of nonzero inputs, and otherwise infinity.

    With fewer samples than inputs, the rank equals the sample count. Block Gaussian elimination computes it.
    """
    remainder, rank = correlations.copy(), 0
    for start in range(0, len(remainder), TILE):
        eigenvalues, eigenvectors = np.linalg.eigh(remainder[start : start + TILE, start : start + TILE])
        is_nonzero, trailing = eigenvalues > _RANK_TOLERANCE, slice(start + TILE, None)
        whitening = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        panel = remainder[trailing, start : start + TILE] @ whitening
        remainder[trailing, trailing] -= panel @ panel.T
        rank += int(is_nonzero.sum())
    return rank if rank < 0.9 * np.count_nonzero(correlations.diagonal()) else math.inf


def _compute_shrinkage_factor(correlations: Float32Array, sample_count: float) -> float:
    """Return the factor for the off-diagonal entries. It is 0 if sampling noise explains all of them."""
    input_count = int(np.count_nonzero(correlations.diagonal()))
    sum_of_squares = float(np.einsum("ij,ij->i", correlations, correlations).sum(dtype=np.float64)) - input_count
    noise = input_count * (input_count - 1) / sample_count if sample_count else math.inf
    if sum_of_squares > noise:
        return _MAX_SHRINKAGE_FACTOR * (1 - noise / sum_of_squares) / (1 + input_count / (2 * sample_count))
    return 0.0


class Hessian:
    """The second moments of a weight matrix's inputs, factored for GPTQ. Pass it to `encode` as `hessian`.

    Factoring takes O(K**3) time on the CPU, so use one instance for all matrices that have the same inputs.

    Attributes:
        size: K, the number of inputs, which is the number of columns of the weights.
        trust: The shrinkage factor that multiplies the measured correlations, from 0 to 0.85. It decreases with the
            sample count. At 0, only the diagonal is used.
        importance: The diagonal divided by its maximum, as float32 of shape (K,).
        column_blocks: The `ColumnBlock`s, in the order in which GPTQ quantizes them.
    """

    def __init__(self, moments: Any, samples: float | None = None) -> None:
        """Regularize and factor a matrix of second moments.

        Args:
            moments: `x.T @ x` for inputs x of shape (samples, K), or any positive multiple of it, in host or GPU
                memory. It is not modified.
            samples: The number of rows of x. If it is None, it is the rank if that is below 90% of full rank, and
                otherwise infinite.

        Raises:
            TypeError: `moments` does not contain real numbers.
            ValueError: `samples` is negative, or `moments` is not a square, finite, symmetric, positive
                semi-definite matrix.
        """
        if samples is not None and not samples >= 0:
            raise ValueError(f"samples must be non-negative, got {samples}")
        matrix, diagonal = _validate_moments(moments)
        self.size, self._max_diagonal = len(diagonal), float(diagonal.max(initial=0)) or 1.0
        mean_square = diagonal / self._max_diagonal
        self.importance = mean_square.astype(np.float32)

        starts = sorted(range(0, self.size, TILE), key=lambda start: -mean_square[start : start + TILE].mean())
        column_ranges = [slice(start, min(start + TILE, self.size)) for start in starts]
        self._permutation = np.concatenate(
            [np.arange(0), *(np.arange(columns.start, columns.stop) for columns in column_ranges)]
        )

        # One K x K buffer holds the correlations, then the regularized Hessian, then its factor.
        self._factor = _compute_correlations(matrix, diagonal, self._permutation)
        sample_count = _estimate_sample_count(self._factor) if samples is None else samples
        self.trust = _compute_shrinkage_factor(self._factor, sample_count)
        mean_square = mean_square[self._permutation]
        damping = _DAMPING_THRESHOLD * np.median(mean_square[mean_square > 0]) if mean_square.any() else 1.0
        damped_rms = (mean_square * np.sqrt(self.trust / (mean_square + damping))).astype(np.float32)
        self._factor *= damped_rms
        self._factor *= damped_rms[:, None]
        np.fill_diagonal(self._factor, np.maximum(mean_square, _MIN_DIAGONAL))
        self.column_blocks = self._factorize_blocks(column_ranges)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()})

    def _factorize_blocks(self, column_ranges: list[slice]) -> list[ColumnBlock]:
        """Run a block Cholesky factorization from the last block to the first.

        Each block is thereby conditioned on the blocks after it. The blocks of R above the diagonal overwrite
        `_factor`, and the returned `ColumnBlock`s describe those on the diagonal.
        """
        factor, stop, blocks = self._factor, self.size, []
        for columns in reversed(column_ranges):
            permuted = slice(start := stop - (columns.stop - columns.start), stop)
            panel = factor[:stop, permuted] - factor[:stop, stop:] @ factor[permuted, stop:].T
            order = np.argsort(-self.importance[columns], kind="stable")
            # Reversing rows and columns before and after makes the Cholesky factor upper triangular.
            reversed_block = panel[permuted][np.ix_(order[::-1], order[::-1])].astype(np.float64)
            try:
                upper = np.linalg.cholesky(reversed_block)[::-1, ::-1]
            except np.linalg.LinAlgError:
                raise _make_hessian_error("it is not positive semi-definite") from None
            pivots, inverse_order = upper.diagonal(), np.argsort(order)
            inverse = np.linalg.inv(upper)[:, inverse_order].astype(np.float32)
            factor[:start, permuted] = panel[:start] @ inverse.T
            coefficients = np.ascontiguousarray((upper / pivots).T, np.float32)
            importance = (pivots[inverse_order] ** 2 * (self.importance[columns] > 0)).astype(np.float32)
            blocks.append(ColumnBlock(columns, permuted, order.astype(np.uint8), coefficients, importance, inverse))
            stop = start
        return blocks[::-1]

    def get_factor_panel(self, block: ColumnBlock) -> Float32Array:
        """Return the part of the Cholesky factor R that couples the columns of all earlier blocks to `block`.

        The result is a view of shape (block.permuted_columns.start, width), with its rows in permuted order.
        """
        return self._factor[: block.permuted_columns.start, block.permuted_columns]

    def compute_compensation(self, errors: Float32Array, block: ColumnBlock) -> Float32Array:
        """Return the GPTQ update that compensates, in `block`, for the errors of all earlier blocks.

        Args:
            errors: The original minus the quantized weights, of shape (N, K), with columns in permuted order. Only
                the columns of earlier blocks are read.
            block: An element of `column_blocks`.

        Returns:
            The values to add to `weights[:, block.columns]`, of shape (N, width).
        """
        earlier_errors = errors[:, : block.permuted_columns.start]
        compensation: Float32Array = earlier_errors @ self.get_factor_panel(block) @ block.inverse_factor
        return compensation

    def apply_inverse(self, rows: Float32Array) -> Float32Array:
        """Return `rows @ inverse(H)` for `rows` of shape (N, K), where H is `moments` after shrinkage and damping."""
        work, result = rows.take(self._permutation, axis=1) / np.float32(self._max_diagonal), np.empty_like(rows)
        for block in reversed(self.column_blocks):  # solves with R.T
            current, later = block.permuted_columns, slice(block.permuted_columns.stop, None)
            residual = work[:, current] - work[:, later] @ self._factor[current, later].T
            work[:, current] = residual @ block.inverse_factor.T
        for block in self.column_blocks:  # solves with R
            current = block.permuted_columns
            work[:, current] = work[:, current] @ block.inverse_factor - self.compute_compensation(work, block)
            result[:, block.columns] = work[:, current]
        return result
