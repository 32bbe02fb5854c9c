"""Digests of the encoded bytes of every format. Run as a script, it prints them as JSON with details of the build."""

import json
import sys

import nuqcodec as nq
from nuqcodec.testing.check_determinism import compute_fingerprint
from nuqcodec.testing.samples import FORMATS

KERNEL_EXTENSIONS = ("nuqcodec.codec._native", "nuqcodec_cpu._matmul")


def compute_fingerprints():
    return {format: compute_fingerprint(format) for format in FORMATS}


if __name__ == "__main__":
    backend_detail = nq.backends()["cpu"].detail
    extension_paths = [sys.modules[name].__file__ for name in KERNEL_EXTENSIONS]
    print(json.dumps({"backend": backend_detail, "modules": extension_paths, "digests": compute_fingerprints()}))
