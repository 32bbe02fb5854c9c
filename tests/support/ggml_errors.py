"""Measures and stores the weighted error of ggml's encoders on each weight sample.

To regenerate the stored errors: GGML_LIB_DIR=... PYTHONPATH=. python tests/support/ggml_errors.py
"""

import json

import numpy as np

import nuqcodec as nq
from nuqcodec.testing.oracles import compute_weighted_error, decode_bytes
from nuqcodec.testing.samples import GGML_WEIGHT_FORMATS, IMPORTANCE, WEIGHT_SAMPLES
from reference_data import DATA_DIRECTORY

ERRORS_PATH = DATA_DIRECTORY / "ggml_errors.json"


def measure_errors(encode_to_bytes, format):
    """Return each sample's errors without and with importance, given `encode_to_bytes(values, format, importance)`."""

    def measure_error(values, importance):
        restored = decode_bytes(encode_to_bytes(values, format, importance), format, values.size)
        return compute_weighted_error(values, restored.reshape(values.shape), importance)

    return {
        name: [measure_error(values, None), measure_error(values, IMPORTANCE)]
        for name, values in WEIGHT_SAMPLES.items()
    }


def find_higher_errors(reference_errors, format, backend=None):
    """Return the error ratios of the samples for which nuqcodec's default effort exceeds `reference_errors`."""
    errors = measure_errors(lambda *args: nq.encode(*args, backend=backend).data, format)
    return {
        name: np.divide(errors[name], reference_errors[name])
        for name in WEIGHT_SAMPLES
        if np.greater(errors[name], reference_errors[name]).any()
    }


def load_errors(format):
    """Return the stored result of `measure_errors` for ggml's encoder."""
    return json.loads(ERRORS_PATH.read_text())[format]


if __name__ == "__main__":
    from asv_benches.baselines.ggml_codec import encode_weights

    lines = [f'"{format}": {json.dumps(measure_errors(encode_weights, format))}' for format in GGML_WEIGHT_FORMATS]
    ERRORS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
