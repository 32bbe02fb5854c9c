"""Tests that the documentation's Python examples run, that its links and paths resolve, and that its commands parse."""

import re
import shlex
from pathlib import Path

import pytest

import nuqcodec as nq
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models
from nuqcodec.cli.parser import parse_arguments

ROOT = Path(__file__).parent.parent
PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


def read_python_examples(page):
    """Return a page's Python code blocks, each padded with newlines so that a traceback has the page's line numbers."""
    text = (ROOT / page).read_text()
    blocks = re.finditer(r"^```py\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def write_text(path):
    Path(path).write_text(" ".join(str(number) for number in range(200)))  # one chunk of 512 tokens


def write_float_gguf(path):
    model = SyntheticModel(layer_count=1, intermediate_size=256)
    nq.save(path, model.make_tensors(), model.make_bpe_metadata())


def write_quantized_gguf(path):
    write_float_gguf("source.gguf")
    models.quantize("source.gguf", path, "Q4_K_M")


def make_float_model():
    from pytorch.tiny_models import make_tiny_model

    return make_tiny_model("llama", num_hidden_layers=1)


def write_quantized_directory(path, recipe):
    make_float_model().save_pretrained("source")
    models.quantize("source", path, recipe)


def write_adapter(path):
    import peft

    peft.get_peft_model(make_float_model(), peft.LoraConfig()).save_pretrained(path)


INPUT_WRITERS = {
    "text.txt": write_text,
    "model-bf16.gguf": write_float_gguf,
    "model-q4.gguf": write_quantized_gguf,
    "smol-nuq": lambda path: write_quantized_directory(path, "NUQ"),
    "smol-q4": lambda path: write_quantized_directory(path, "Q4_K_M"),
    "original": lambda path: make_float_model().save_pretrained(path),
    "adapter": write_adapter,
}
"""For each path that the examples read, a function that writes a small synthetic input there."""


def has_gpu():
    return nq.backends()["cuda"].available and pytest.importorskip("torch").cuda.is_available()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:.*torch.jit:FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if read_python_examples(page)])
def test_python_examples_run(page, working_directory):
    """A page's examples share a namespace, and run in order up to the first whose dependencies are missing."""
    if page == "docs/gpu.md" and not has_gpu():
        pytest.skip("needs a GPU, for the cuda backend and for torch")
    namespace = {}
    for example in read_python_examples(page):
        if re.search(r"\b(torch|transformers)\b", example):
            pytest.importorskip("nuqcodec.torch")
        if re.search(r"\bpeft\b", example):
            pytest.importorskip("peft")
        if 'device="cuda"' in example and not has_gpu():
            example = example.replace('device="cuda"', 'device="cpu"')
        for path, write_input in INPUT_WRITERS.items():
            if f'"{path}"' in example and not Path(path).exists():
                write_input(path)
        exec(compile(example, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    source = ROOT / page
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / path if path else source
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_named_source_files_exist(page):
    """The pages abbreviate a path to its last components."""
    sources = [ROOT / "setup.py"]
    for directory in ("nuqcodec", "backends", "tests", "asv_benches"):
        sources += (ROOT / directory).rglob("*")
    names = set(re.findall(r"[\w/]+\.(?:pyx?|cuh?|[ch])\b", (ROOT / page).read_text()))
    assert names
    assert not {name for name in names if not any(path.as_posix().endswith(f"/{name}") for path in sources)}


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        for arguments in re.findall(r"(?:^|/)nuqcodec ([^#>\n]*)", block, re.MULTILINE):
            assert callable(parse_arguments(shlex.split(arguments)).run)
