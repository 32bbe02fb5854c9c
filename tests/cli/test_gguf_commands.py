import json
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import nuqcodec as nq
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models
from nuqcodec.files.gguf import splits
from nuqcodec.models.pipeline import chunking
from nuqcodec.models.plots import group_errors_by_role
from nuqcodec.testing.oracles import compute_squared_error
from nuqcodec.testing.samples import sample_normal
from stored_files import assert_tensors_equal, decode_tensors

MODEL = SyntheticModel(expert_count=2, is_tied=False, max_rows=6)
DOWN = "blk.1.ffn_down_exps.weight"


@pytest.fixture(autouse=True)
def _input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save(Path("in.gguf"))
    MODEL.save_imatrix(Path("imatrix.gguf"))


def read_tensor_types(path="out.gguf"):
    return {name: info.type for name, info in nq.load(path).info.items()}


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def save_imatrix(entries, path="imatrix.gguf"):
    sums = {f"{name}.in_sum2": np.float32(importance) for name, importance in entries.items()}
    nq.save(path, sums | {f"{name}.counts": np.ones((*np.shape(i)[:-1], 1), np.float32) for name, i in entries.items()})


def test_quantize_applies_imatrix_entry_per_tensor(command):
    summary = command("quantize", "--imatrix", Path("imatrix.gguf").resolve(), "in.gguf", "out.gguf", "Q4_K_M", 2)
    written, imatrix = nq.load("out.gguf"), nq.load("imatrix.gguf")
    for name, original in MODEL.make_tensors().items():
        if original.dtype == np.float32:
            np.testing.assert_array_equal(written[name], original, strict=True)
        else:
            importance = imatrix[f"{name}.in_sum2"] / 512 if name.startswith("blk") else None
            np.testing.assert_array_equal(
                written[name].data, nq.encode(original, written[name].format, importance).data
            )
    assert "Importance: for 14 of 16 quantized tensors" in summary
    added = {key: value for key, value in written.metadata.items() if key not in MODEL.make_metadata()}
    assert added == {
        "general.file_type": 15,
        "general.quantization_version": 2,
        "quantize.imatrix.file": "imatrix.gguf",
        "quantize.imatrix.dataset": "synthetic.txt",
        "quantize.imatrix.entries_count": 16,
        "quantize.imatrix.chunks_count": 1,
    }


@pytest.mark.parametrize("shape", [(3, 40, 256), (3, 37, 96), (2, 2, 4352), (50, 2, 128), (3, 31, 99)])
@pytest.mark.parametrize("threads", [1, 3])
def test_chunk_boundaries_do_not_change_encoded_bytes(shape, threads, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_SIZE", 4096)
    nq.set_num_threads(threads)
    weights, importance = sample_normal(*shape), np.exp(100 * sample_normal(shape[0], shape[2], seed=1))
    nq.save("in.gguf", {"w": weights})
    save_imatrix({"w": importance})
    format = "NUQ" if shape[-1] % 32 else "Q4_1"
    models.quantize("in.gguf", "out.safetensors", format, imatrix="imatrix.gguf")
    np.testing.assert_array_equal(nq.load("out.safetensors")["w"].data, nq.encode(weights, format, importance).data)


@pytest.mark.parametrize("trailer", [b"", struct.pack("<ii8s", 4, 8, b"text.txt")])
def test_legacy_imatrix_matches_gguf_imatrix(command, trailer):
    entries = {name[:-8].encode(): sums / 512 for name, sums in nq.load("imatrix.gguf").items() if "sum2" in name}
    packed = [
        struct.pack(f"<i{len(name)}sii", len(name), name, 4, v.size) + (4 * v).tobytes() for name, v in entries.items()
    ]
    Path("imatrix.dat").write_bytes(struct.pack("<i", len(packed)) + b"".join(packed) + trailer)
    for form in ("dat", "gguf"):
        command("quantize", "--imatrix", f"imatrix.{form}", "in.gguf", f"{form}.gguf", "Q3_K_M")
    assert_tensors_equal(decode_tensors(nq.load("dat.gguf")), decode_tensors(nq.load("gguf.gguf")))


def test_expert_without_tokens_uses_uniform_importance():
    imatrix = dict(nq.load("imatrix.gguf")) | {f"{DOWN}.counts": np.float32([[512], [0]])}
    nq.save("imatrix.gguf", imatrix)
    models.quantize("in.gguf", "out.gguf", "Q4_0", imatrix="imatrix.gguf")
    importance = np.stack([imatrix[f"{DOWN}.in_sum2"][0] / 512, np.ones(512, np.float32)])
    np.testing.assert_array_equal(
        nq.load("out.gguf")[DOWN].data, nq.encode(MODEL.make_tensors()[DOWN], "Q4_0", importance).data
    )


def test_imatrix_applies_to_untransposed_hugging_face_tensors():
    names = {
        "h.1.mlp.experts.1.w2.weight": (4, 512),
        "h.0.attn.o_proj.weight": (4, 256),
        "h.1.attn.c_proj.weight": (256, 256),
    }
    nq.save("in.safetensors", {name: sample_normal(*shape) for name, shape in names.items()})
    models.quantize("in.safetensors", "out.safetensors", "Q4_1", imatrix="imatrix.gguf")
    sums, written = nq.load("imatrix.gguf"), nq.load("out.safetensors")
    expected = [sums[f"{DOWN}.in_sum2"][1] / 512, sums["blk.0.attn_output.weight.in_sum2"] / 512, None]
    for (name, shape), importance in zip(names.items(), expected, strict=True):
        np.testing.assert_array_equal(written[name].data, nq.encode(sample_normal(*shape), "Q4_1", importance).data)


@pytest.mark.parametrize("is_tied", [True, False])
def test_norm_weights_estimate_missing_importance(is_tied):
    model, norm_weights = MODEL._replace(is_tied=is_tied), np.exp(50 * sample_normal(256))
    norms = dict.fromkeys(["output_norm.weight", "blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"], norm_weights)
    nq.save("in.gguf", model.make_tensors() | norms | {"blk.1.attn_norm.weight": norm_weights * np.float32(1e30)})
    save_imatrix({"blk.0.attn_k.weight": 1 / norm_weights})
    models.quantize("in.gguf", "out.gguf", "Q4_0", imatrix="imatrix.gguf", pure=True)
    estimated_names = [
        "token_embd.weight" if is_tied else "output.weight",
        "blk.0.attn_q.weight",
        "blk.0.attn_v.weight",
    ]
    importance = dict.fromkeys(estimated_names, norm_weights**2 + np.median(norm_weights**2)) | {
        "blk.0.attn_k.weight": 1 / norm_weights
    }
    for name, written in nq.load("out.gguf").items():
        if isinstance(written, nq.QuantizedTensor):
            np.testing.assert_array_equal(
                written.data, nq.encode(model.make_tensors()[name], "Q4_0", importance.get(name)).data
            )


@pytest.mark.parametrize(("option", "count"), [("--include-weights", 4), ("--exclude-weights", 10)])
def test_include_and_exclude_weights_filter_imatrix(command, option, count):
    arguments = ["--imatrix", "imatrix.gguf", option, "ffn_down", option, "attn_v", "in.gguf", "out.gguf", "Q4_0"]
    assert f"Importance: for {count} of 16" in command("quantize", *arguments)
    is_unweighted = np.array_equal(nq.load("out.gguf")[DOWN].data, nq.encode(MODEL.make_tensors()[DOWN], "Q4_0").data)
    assert is_unweighted == (option == "--exclude-weights")


@pytest.mark.parametrize("content", [b"attn_q=q8_0 attn_=Q2_K\n", b"\xef\xbb\xbfattn_q=q8_0\r\n\r\n\tattn_=Q2_K \r\n"])
def test_first_matching_pattern_selects_type(command, content):
    Path("types.txt").write_bytes(content)
    arguments = [
        "--tensor-type",
        r"blk\.0\.attn_q=f16",
        "--tensor-type-file",
        "types.txt",
        "--tensor-type",
        "attn_k=Q5_0",
    ]
    assert "No effect: the pattern 'attn_k'" in command("quantize", *arguments, "in.gguf", "out.gguf", "Q4_K_S")
    types = read_tensor_types()
    assert [types[f"blk.{name}.weight"] for name in ("0.attn_q", "1.attn_q", "1.attn_k")] == ["F16", "Q8_0", "Q2_K"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ("Q4_K", "Q6_K", "Q6_K")),
        ("--pure", ("Q4_K", "Q4_K", "Q4_K")),
        ("--leave-output-tensor", ("Q4_K", "BF16", "Q6_K")),
        ("--token-embedding-type q8_0 --output-tensor-type F16", ("Q8_0", "F16", "Q6_K")),
    ],
)
def test_options_parse_between_positionals(command, options, expected):
    command("quantize", "in.gguf", "out.gguf", *options.split(), "Q4_K_M", "--effort", "fast", 0)
    assert tuple(read_tensor_types()[name] for name in ("token_embd.weight", "output.weight", DOWN)) == expected


def test_override_kv_sets_metadata(command):
    arguments = [
        f"--override-kv={text}" for text in ("a=int:3", "b=int:-3", "c=float:0.1", "d=bool:true", "e=str:x=y:z")
    ]
    command("quantize", *arguments, "in.gguf", "out.gguf", "COPY")
    fields = gguf.GGUFReader("out.gguf").fields
    expected = [("UINT32", 3), ("INT32", -3), ("FLOAT32", np.float32(0.1)), ("BOOL", True), ("STRING", "x=y:z")]
    assert [(fields[key].types[0].name, fields[key].contents()) for key in "abcde"] == expected
    assert_tensors_equal(nq.load("out.gguf"), MODEL.make_tensors())


def test_dry_run_reports_types_without_writing(command):
    before = read_files()
    planned = json.loads(command("quantize", "--dry-run", "--json", "in.gguf", "new/out.gguf", "Q3_K_L"))
    assert "needs an --imatrix" in command("quantize", "--dry-run", "in.gguf", "Q2_K_S", 2)
    assert read_files() == before
    command("quantize", "in.gguf", "13")
    assert {tensor["name"]: tensor["type"] for tensor in planned["tensors"]} == read_tensor_types(
        "ggml-model-Q3_K_L.gguf"
    )


def test_requantize_encodes_decoded_weights_and_copies_unsupported_types(command):
    command("quantize", "in.gguf", "q8.gguf", "Q8_0")
    odd = nq.UnsupportedTensor(np.arange(34, dtype=np.uint8), "MXFP4", (2, 32), 1, True, "odd")
    first = nq.load("q8.gguf")
    nq.save("q8.gguf", dict(first) | {"blk.0.odd.weight": odd}, first.metadata)
    assert "--allow-requantize" in command("quantize", "q8.gguf", "out.gguf", "Q4_0", status=1)
    assert "Copied: 1 tensor of MXFP4" in command("quantize", "--allow-requantize", "q8.gguf", "out.gguf", "Q4_0")
    second = nq.load("out.gguf")
    np.testing.assert_array_equal(second[DOWN].data, nq.encode(nq.decode(first[DOWN]), "Q4_0").data)
    assert second["blk.0.odd.weight"].data.tolist() == list(range(34))
    assert "unsupported type MXFP4" in command("dequantize", "out.gguf", "plain.gguf", status=1)


def test_quantize_reports_f16_overflow_position(command):
    nq.save("in.gguf", {"blk.0.w.weight": np.float32([[1, 2, 3], [4, 1e5, 6]])})
    message = command("quantize", "in.gguf", "out.gguf", "Q4_K_M", status=1)
    assert "(1, 1) of tensor 'blk.0.w.weight' is 100000: that is too large for F16" in message


def test_dequantize_matches_gguf_package(command):
    command("quantize", "in.gguf", "out.gguf", "Q3_K_M")
    command("dequantize", "out.gguf", "plain.gguf")
    expected = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader("out.gguf").tensors}
    assert_tensors_equal(nq.load("plain.gguf"), expected)
    assert nq.load("plain.gguf").metadata["general.file_type"] == 0


def write_split_input():
    writer = gguf.GGUFWriter(Path("shard.gguf"), "llama", split_max_tensors=12, small_first_shard=True)
    for name, array in MODEL.make_tensors().items():
        writer.add_tensor(name, array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return splits.make_shard_paths(Path("shard"), 3)


def test_quantize_merges_shards_unless_keep_split(command):
    shards = write_split_input()
    command("quantize", shards[1], "whole.gguf", "Q4_K_M")
    command("quantize", "--keep-split", shards[1], "out.gguf", "Q4_K_M")
    assert not any("split" in key for key in gguf.GGUFReader("whole.gguf").fields)
    for number, shard in enumerate(shards):
        before, after = gguf.GGUFReader(shard), gguf.GGUFReader(f"out-{number + 1:05}-of-00003.gguf")
        assert [t.name for t in after.tensors] == [t.name for t in before.tensors]
        for key in ("split.no", "split.count", "split.tensors.count"):
            assert (after.fields[key].types, after.fields[key].contents()) == (
                before.fields[key].types,
                before.fields[key].contents(),
            )
    assert_tensors_equal(decode_tensors(nq.load("out-00003-of-00003.gguf")), decode_tensors(nq.load("whole.gguf")))
    for arguments in (["--keep-split", shards[0], "shard"], [shards[0], shards[2]]):
        assert "is the input" in command("quantize", *arguments, "Q8_0", status=1)


@pytest.mark.parametrize("options", [[], ["--keep-split"]])
@pytest.mark.parametrize(
    "interruption", ["os.write(os.open('/dev/full', os.O_WRONLY), b'.')", "os.kill(os.getpid(), 9)"]
)
def test_interrupted_quantize_preserves_previous_shards(command, options, interruption):
    arguments = ["quantize", *options, write_split_input()[0], "out.gguf"]
    command(*arguments, "Q8_0")
    before = read_files()
    source = (
        "import itertools, os; from nuqcodec.cli import main; write, calls = os.pwrite, itertools.count(); "
        f"os.pwrite = lambda *_: write(*_) if next(calls) < 16 else {interruption}; raise SystemExit(main())"
    )
    result = subprocess.run([sys.executable, "-B", "-c", source, *arguments, "Q4_0"], capture_output=True, text=True)
    assert (
        result.returncode == -9
        if "kill" in interruption
        else result.stderr.endswith(".gguf'\n") and "No space left" in result.stderr
    )
    assert {
        path: path.read_bytes() for path in Path().iterdir() if "kill" not in interruption or path.suffix != ".partial"
    } == before


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in.gguf in.gguf Q8_0", 1, "is the input"),
        ("--imatrix imatrix.gguf in.gguf imatrix.gguf Q8_0", 1, "is the input"),
        ("in.gguf out.gguf IQ2_XS", 1, "llama.cpp's IQ2_XS is not supported"),
        ("in.gguf TQ1_0", 1, "llama.cpp's TQ1_0 is not supported"),
        ("in.gguf out.gguf Q8_0 --tensor-type a=iq1_s", 1, "llama.cpp's IQ1_S is not supported"),
        ("in.gguf out.gguf Q8_0 --prune-layers 1,2", 2, "--prune-layers is not supported"),
        ("in.gguf out.gguf", 2, "not a recipe"),
        ("in.gguf out.gguf Q8_0 many", 2, "thread count"),
        ("in.gguf out.gguf Q2_K_S", 1, "needs an --imatrix"),
        ("in.gguf out.gguf SFP", 1, "write .safetensors or .sbs"),
        ("in.gguf out.gguf Q8_0 --tensor-type attn_q", 1, "PATTERN=TYPE"),
        ("in.gguf out.gguf Q8_0 --tensor-type (=q8_0", 1, "not a regular expression"),
        ("in.gguf out.gguf Q8_0 --tensor-type-file utf16.txt", 1, "line 1: it is not UTF-8"),
        ("in.gguf out.gguf Q8_0 --override-kv a=int:x", 1, "KEY=int:1"),
        ("in.gguf out.gguf Q8_0 --override-kv a=float:1e99", 1, "KEY=int:1"),
        ("in.gguf out.gguf Q8_0 --include-weights a", 1, "--imatrix"),
        ("in.gguf out.gguf Q8_0 --imatrix imatrix.gguf --include-weights a --exclude-weights b", 1, "together"),
        ("in.gguf out.gguf Q8_0 --imatrix in.gguf", 1, "not an importance matrix"),
        ("in.gguf out.gguf Q8_0 --imatrix utf16.txt", 1, "not an importance matrix"),
        ("in.gguf out.gguf Q8_0 --imatrix short.gguf", 1, "is for another model"),
        ("in.gguf out.gguf Q8_0 --imatrix nan.gguf", 1, "negative or not finite"),
        ("in.gguf out.gguf Q8_0 --imatrix foreign.gguf", 1, "no entry for any tensor"),
        ("in.gguf out.safetensors Q8_0 --keep-split", 1, "only GGUF"),
        ("in.gguf out.safetensors Q8_0 --split-max-size 1GB", 1, "--split-max-size supports only GGUF"),
        ("in.gguf out.gguf Q8_0 --split-max-size 1GB --keep-split", 1, "together"),
        (". out.gguf Q8_0 --keep-split", 1, "use --split-max-size"),
        ("in.gguf out.gguf Q8_0 --split-max-size 0", 1, "positive"),
        ("in.gguf out.gguf Q8_0 --split-max-size large", 1, "not a size"),
    ],
)
def test_quantize_rejects_invalid_arguments_without_writing(command, arguments, status, message):
    Path("utf16.txt").write_text("attn_q=q8_0", "utf-16")
    save_imatrix({DOWN: np.ones(512)}, "short.gguf")
    save_imatrix({DOWN: np.full((2, 512), np.nan)}, "nan.gguf")
    save_imatrix({"other": np.ones(512)}, "foreign.gguf")
    before = read_files()
    assert message in command("quantize", *arguments.split(), status=status)
    assert read_files() == before


def test_inspect_escapes_control_characters_in_metadata(command):
    odd = "a\x1b[2J\x9b\n\udcff"
    nq.save("odd.gguf", {odd: sample_normal(2)}, {odd: odd, "arguments": [odd] * 9, "nan": np.nan})
    listing, printed = command("inspect", "odd.gguf"), command("inspect", "--json", "odd.gguf")
    assert all(line.isprintable() for line in (listing + printed).split("\n")) and "9 in total" in listing
    assert listing.count(r"a\x1b[2J\x9b\n\udcff") >= 4
    parsed = json.loads(printed, parse_constant=pytest.fail)
    assert parsed["metadata"] == {odd: odd, "arguments": [odd] * 9, "nan": None}
    assert parsed["tensors"] == [
        {"name": odd, "type": "F32", "shape": [2], "weights": 2, "bytes": 8, "bits_per_weight": 32}
    ]


def test_compare_writes_json_and_plot(command):
    command("quantize", "in.gguf", "$out$.gguf", "Q4_K_M")
    parsed = json.loads(command("compare", "--json", "--plot", "errors.svg", "in.gguf", "$out$.gguf"))
    original, quantized = nq.load("in.gguf"), nq.load("$out$.gguf")
    expected = (
        compute_squared_error(original[DOWN], nq.decode(quantized[DOWN])) / compute_squared_error(original[DOWN], 0)
    ) ** 0.5
    (row,) = (row for row in parsed["tensors"] if row["name"] == DOWN)
    assert (row["role"], row["layer"], row["relative_error"]) == ("ffn_down", 1, pytest.approx(expected, rel=1e-4))
    errors = group_errors_by_role(models.compare(original, quantized), original.info)
    assert errors["ffn_down"][1].relative == row["relative_error"] and list(errors["output"]) == [None]
    assert all(label in Path("errors.svg").read_text() for label in [*errors, "$out$.gguf against in.gguf"])
    assert ".png" in command("compare", "--plot", "in.gguf", "in.gguf", "$out$.gguf", status=1)


def test_split_max_size_bounds_each_file(command):
    command("quantize", "in.gguf", "whole.gguf", "Q8_0")
    max_size = Path("whole.gguf").stat().st_size // 2
    command("quantize", "in.gguf", "out.gguf", "Q8_0", "--split-max-size", max_size)
    shards = sorted(Path().glob("out*"))
    assert [path.name for path in shards] == [f"out-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert all(path.stat().st_size <= max_size for path in shards)
    readers, expected = list(map(gguf.GGUFReader, shards)), gguf.GGUFReader("whole.gguf").tensors
    for index, reader in enumerate(readers):
        values = [reader.fields[f"split.{key}"].contents() for key in ("no", "count", "tensors.count")]
        assert values == [index, 3, len(expected)] and ("general.architecture" in reader.fields) == (index == 0)
    actual = [tensor for reader in readers for tensor in reader.tensors]
    assert [(t.name, t.data.tobytes()) for t in actual] == [(t.name, t.data.tobytes()) for t in expected]
    assert "is the input" in command("quantize", shards[0], "out", "COPY", "--split-max-size", max_size, status=1)

    summary = command("quantize", "in.gguf", "out.gguf", "Q8_0", "--split-max-size", "1GB")
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert "Not replaced: out-00001-of-00003.gguf" in summary and all(map(Path.exists, shards))


def test_split_max_size_gives_oversized_tensor_its_own_shard():
    report = models.quantize("in.gguf", "out.gguf", "Q8_0", split_max_size="2KB")
    assert any(note.startswith("Larger than --split-max-size") for note in report.notes)
    assert all(path.stat().st_size <= 2000 or len(gguf.GGUFReader(path).tensors) <= 1 for path in report.paths)
    assert list(nq.load(report.paths[-1])) == list(report.tensors)


def test_target_size_counts_all_shards():
    target_size = models.quantize("in.gguf", "out.gguf", "Q4_K_M").paths[0].stat().st_size
    paths = models.quantize("in.gguf", "split.gguf", target_size=target_size, split_max_size=target_size // 4).paths
    assert len(paths) > 3 and 0.95 * target_size < sum(path.stat().st_size for path in paths) <= target_size
