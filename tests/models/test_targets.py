"""Tests type selection for --target-bpw and --target-size."""

import itertools
import json

import numpy as np
import pytest

import nuqcodec as nq
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models
from nuqcodec.cli import main
from nuqcodec.files import TensorInfo
from nuqcodec.models.planning.bit_allocation import OutputSize, SizeTarget, parse_size
from nuqcodec.testing.samples import make_rng, sample_normal


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return SyntheticModel(intermediate_size=320, is_tied=False).save(tmp_path_factory.mktemp("targets") / "model.gguf")


def read_types(path):
    return {name: info.type for name, info in nq.load(path).info.items()}


@pytest.mark.parametrize("bits", [3.1, 4.25, 6])
def test_target_bpw_is_tight_upper_bound(command, source, tmp_path, bits):
    report = json.loads(command("quantize", "--target-bpw", bits, source, tmp_path / "out.gguf", "--json"))
    assert bits - 0.1 < report["bits_per_weight"] <= bits


@pytest.mark.parametrize("output", ["out.gguf", "out.safetensors", "out.sbs", "output_directory"])
def test_target_size_includes_all_output_files(tmp_path, output):
    (directory := tmp_path / "model").mkdir()
    nq.save(directory / "model.safetensors", {f"m{index}": sample_normal(8, 256, seed=index) for index in range(40)})
    (directory / "config.json").write_text("{}")
    (directory / "tokenizer.json").write_text(" " * 5000)
    for size in (65_536, 67_001):
        models.quantize(directory, output_path := tmp_path / output, target_size=size)
        assert (
            0.96 * size
            < sum(path.stat().st_size for path in [output_path, *output_path.glob("*")] if path.is_file())
            <= size
        )


def test_greedy_allocation_is_near_exhaustive_optimum():
    infos = {str(rows): TensorInfo.from_type("F32", (rows, 256)) for rows in (3, 4, 5, 6, 7, 8)}
    candidates = ("Q2_K", "Q3_K", "Q4_K", "Q6_K")
    costs = dict(zip(infos, make_rng().lognormal(0, 1.5, 6), strict=True))
    kl_increases = {
        name: {type: costs[name] / 4 ** nq.Format(type).bits_per_weight for type in candidates} for name in infos
    }

    def compute_size(types):
        byte_count = sum(nq.Format(type).packed_size(infos[name].size) for name, type in types.items())
        return OutputSize(byte_count, byte_count)

    def sum_kl(types):
        return sum(kl_increases[name][type] for name, type in types.items())

    all_selections = [dict(zip(infos, types, strict=True)) for types in itertools.product(candidates, repeat=6)]
    for size in range(3000, 7000, 500):
        selected = SizeTarget(None, size).allocate_types(
            infos, dict.fromkeys(infos, candidates), compute_size, lambda _: kl_increases
        )
        assert sum_kl(selected) < 1.2 * min(
            sum_kl(types) for types in all_selections if compute_size(types).total_bytes <= size
        )


def test_size_target_preserves_overridden_types(source, tmp_path):
    options = {"tensor_types": {"attn_q": "Q8_0"}, "token_embedding_type": "Q4_0", "leave_output_tensor": True}
    report = models.quantize(source, tmp_path / "out.gguf", target_bpw=5, **options)
    types = read_types(tmp_path / "out.gguf")
    assert [types[f"{name}.weight"] for name in ("blk.1.attn_q", "token_embd", "output")] == ["Q8_0", "Q4_0", "BF16"]
    assert len(report.allocated_names) == 12


def save_dry_run_output(capsys, source, path):
    assert main(["quantize", "--dry-run", "--target-bpw", "4", str(source)]) == 0
    path.write_text(capsys.readouterr().out)
    return path


def test_dry_run_prints_tensor_type_file(command, capsys, tmp_path):
    names = ("a.weight", "aXweight", "a b=\x1b[2J(\u00e9", "a.weight.more")
    tensors = {name: sample_normal(8, 256) * np.float32(4**index) for index, name in enumerate(names)}
    nq.save(source := tmp_path / "model.gguf", tensors)
    type_file = save_dry_run_output(capsys, source, tmp_path / "types")
    command("quantize", "--target-bpw", 4, source, tmp_path / "direct.gguf")
    command("quantize", "--tensor-type-file", type_file, source, tmp_path / "from_file.gguf", "Q8_0")
    assert read_types(tmp_path / "from_file.gguf") == read_types(tmp_path / "direct.gguf")
    assert len(set(read_types(tmp_path / "direct.gguf").values())) > 1


@pytest.mark.llamacpp
def test_llama_quantize_reads_dry_run_tensor_type_file(capsys, source, tmp_path):
    type_file = save_dry_run_output(capsys, source, tmp_path / "types")
    models.quantize(source, tmp_path / "ours.gguf", target_bpw=4)
    assert llama_programs.get_selected_types(source, "Q4_K_M", "--tensor-type-file", type_file) == read_types(
        tmp_path / "ours.gguf"
    )


@pytest.mark.parametrize(("text", "size"), [("12", 12), ("1.5GB", 1_500_000_000), ("2 MiB", 2 << 20), ("7k", 7000)])
def test_parse_size_accepts_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target-bpw", 2], "--target-bpw (2.0) is below the minimum for this model (2.9"),
        (["--target-size", "1kB"], "--target-size (1,000) is below the minimum"),
        (["--target-size", "1,5GB"], "is not a size"),
        (["--target-bpw", "nan"], "positive number"),
        (["--target-bpw", 4, "--target-size", "1GB"], "cannot be used together"),
        (["--target-bpw", 4, "--pure"], "cannot be combined with --pure"),
    ],
)
def test_quantize_rejects_invalid_size_targets(command, source, tmp_path, options, message):
    assert message in command("quantize", *options, source, tmp_path / "out.gguf", status=1)
    assert not list(tmp_path.iterdir())
