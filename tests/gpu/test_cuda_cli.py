"""The command line with `--backend cuda`."""

import nuqcodec as nq
from nuqcodec.cli import main
from nuqcodec.testing.samples import sample_normal


def test_quantize_command_output_matches_cpu(tmp_path):
    source = tmp_path / "model.safetensors"
    nq.save(
        source,
        {
            "up.weight": sample_normal(4200, 512).astype("bfloat16"),
            "odd.weight": sample_normal(64, 96),
            "b": sample_normal(9),
        },
    )
    for recipe in ("Q4_K", "NUQ"):
        for backend in ("cpu", "cuda"):
            assert not main(
                ["quantize", "--backend", backend, str(source), f"{tmp_path}/{backend}.safetensors", recipe]
            )
        assert (tmp_path / "cuda.safetensors").read_bytes() == (tmp_path / "cpu.safetensors").read_bytes()
