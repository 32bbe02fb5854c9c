"""A mutation fuzzer for the GGUF, .sbs and imatrix readers: `python tests/support/fuzz_files.py SEED COUNT`.

It makes COUNT mutations of each seed file, and uses each under a memory limit and a timeout. It prints how many were
accepted and how many rejected, and exits with a traceback on any other outcome.
"""

import contextlib
import faulthandler
import io
import os
import random
import resource
import struct
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import nuqcodec as nq
from nuqcodec import cli, models
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.testing.samples import sample_normal
from stored_files import GGUF_METADATA, SBS_METADATA, decode_tensors, make_gguf_tensors, make_sbs_tensors

sys.path.append(str(Path(__file__).parents[2]))

from asv_benches.support.synthetic_models import SyntheticModel

BOUNDARY_VALUES = [
    *(0, 1, 2, 3, 8, 9, 32, 255, 256),
    *(2**bits - offset for bits in (15, 16, 20, 31, 32, 40, 63, 64) for offset in (1, 32)),
]
MEMORY_HEADROOM_BYTES = 1 << 29
TIMEOUT_SECONDS = 20
"""The timeout for processing one mutated file."""


def create_seed_files(directory):
    """Return the contents of each seed file, by name."""
    model = SyntheticModel(
        layer_count=1, hidden_size=32, intermediate_size=32, expert_count=2, max_rows=2, vocab_size=259
    )
    metadata = {key: value for key, value in model.make_metadata().items() if "tokenizer" not in key}
    nq.save(directory / "types.gguf", make_gguf_tensors(), GGUF_METADATA)
    nq.save(directory / "model.gguf", model.make_tensors(), metadata | {"split.count": 1, "general.alignment": 32})
    nq.save(directory / "model.sbs", make_sbs_tensors() | {"matrix": sample_normal(2, 3)}, SBS_METADATA)
    model.save_imatrix(directory / "imatrix.gguf")
    legacy_entry = struct.pack("<i1sii2f", 1, b"w", 3, 2, 1, 2)
    (directory / "imatrix.dat").write_bytes(struct.pack("<i", 1) + legacy_entry + struct.pack("<ii4s", 3, 4, b"text"))
    return {path.name: path.read_bytes() for path in sorted(directory.iterdir())}


def find_mutation_offsets(content):
    """Return the offsets of the manifest's first bytes, and of likely counts and lengths.

    Those are small integers, so they are near a zero byte, but not in a long run of zeros, which is padding.
    """
    offsets = [
        offset
        for offset in range(len(content))
        if 0 in content[offset : offset + 4] and any(content[max(offset - 8, 0) : offset + 1])
    ]
    if (manifest_start := content.find(b'{"version"')) >= 0:
        offsets += range(manifest_start, manifest_start + 120)
    return offsets


def mutate_content(content, offsets, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        offset, selector = rng.choice(offsets), rng.random()
        if selector < 0.45:  # overwrite an integer
            width = rng.choice([1, 4, 8])
            content[offset : offset + width] = (rng.choice(BOUNDARY_VALUES) % 256**width).to_bytes(width, "little")
        elif selector < 0.75:  # overwrite a byte with a random one, a type ID or a JSON character
            content[offset : offset + 1] = rng.choice([rng.randbytes(1), bytes([rng.randrange(44)]), b"7", b'"'])
        elif selector < 0.9:  # copy another field
            source_offset = rng.choice(offsets)
            content[offset : offset + 8] = content[source_offset : source_offset + 8]
        else:  # insert, delete or truncate
            content[offset : offset + rng.choice([0, 1, 8, len(content)])] = rng.randbytes(rng.choice([0, 0, 4]))
    return content


def read_mutated_file(path):
    """Read all of the file. Returns its tensors, or None for an imatrix. May raise only FileFormatError."""
    if path.stem == "imatrix":
        dict(read_imatrix(path))
        return None
    tensors = nq.load(path)
    decode_tensors(tensors)
    return tensors


def try_write(write_function, *args, **kwargs):
    """Return whether the write succeeded. A writer may reject a readable file, but only with a ValueError."""
    try:
        write_function(*args, **kwargs)
    except ValueError:
        return False
    return True


def check_accepted_file(path, tensors):
    """Inspect, save and quantize a file that loaded. Every output file must load without an error."""
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["inspect", str(path)]) == cli.main(["inspect", "--json", str(path)]) == 0
    output_path, recipe = path.with_stem("output"), "NUQ" if path.suffix == ".sbs" else "Q4_K_M"
    if try_write(nq.save, output_path, tensors):
        assert nq.load(output_path).info == tensors.info
    if try_write(models.quantize, path, output_path, recipe, allow_requantize=True):
        assert len(models.compare(tensors, nq.load(output_path))) == len(tensors)


def run_test_case(path):
    """Return "accepted" or "rejected"."""
    try:
        tensors = read_mutated_file(path)
    except nq.FileFormatError:
        return "rejected"
    if tensors is not None:
        check_accepted_file(path, tensors)
    return "accepted"


def main(seed, mutation_count):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "ggml's default build")
    nq.set_num_threads(1)
    os.fsync = lambda _: None
    if sys.platform == "linux":
        address_space_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = address_space_bytes + MEMORY_HEADROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    rng, outcomes = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as directory:
        for name, content in create_seed_files(Path(directory)).items():
            offsets = find_mutation_offsets(content)
            for index in range(mutation_count):
                (path := Path(directory, name)).unlink()
                path.write_bytes(mutate_content(content, offsets, rng))
                faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
                try:
                    outcomes[run_test_case(path)] += 1
                except BaseException as error:
                    error.add_note(f"mutation {index} of {name}")
                    raise
    print(outcomes["accepted"], outcomes["rejected"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
