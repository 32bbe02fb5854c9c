"""Locates the stored test data, and loads gemma.cpp's reference vectors."""

from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
GEMMA_VECTORS = dict(np.load(DATA_DIRECTORY / "gemma_vectors.npz"))
"""Seeded inputs, and the bytes and decoded values that gemma.cpp (commit 3ed403e) produced for them."""
NUQ_CASES = sorted({key.split("/")[1] for key in GEMMA_VECTORS if key.startswith("nuq/")})
