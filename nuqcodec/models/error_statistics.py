"""Accumulates the difference between original and reconstructed weights."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nuqcodec import codec


class ErrorStatistics(NamedTuple):
    """The elementwise error of a tensor, part of a tensor or several tensors.

    Attributes:
        squared: The sum of squared errors.
        squared_original: The sum of squared original values.
        largest: The maximum absolute error.
    """

    squared: float = 0.0
    squared_original: float = 0.0
    largest: float = 0.0

    @classmethod
    def from_arrays(cls, original: NDArray[Any], other: NDArray[Any]) -> "ErrorStatistics":
        """Measure the error of `other` against `original`, which are float arrays of equal size."""
        return cls(*codec.compute_error_stats(original, other))

    @classmethod
    def merge_all(cls, errors: Iterable["ErrorStatistics"]) -> "ErrorStatistics":
        """Combine the statistics of any number of disjoint sets of weights."""
        return functools.reduce(cls.merge_with, errors, cls())

    def merge_with(self, other: "ErrorStatistics") -> "ErrorStatistics":
        """Return the statistics of this set of weights together with the disjoint set `other`."""
        return ErrorStatistics(
            self.squared + other.squared,
            self.squared_original + other.squared_original,
            max(self.largest, other.largest),
        )

    @property
    def relative(self) -> float:
        """The RMS error divided by the RMS of the original values: 0 without error, inf if only the divisor is 0."""
        if not self.squared:
            return 0.0
        return math.sqrt(self.squared / self.squared_original) if self.squared_original else math.inf
