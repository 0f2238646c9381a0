"""Runs the snippets of the README and the manual, as written.

A page's blocks run in order, in one namespace and a new folder. Of a shell block, the `mx-tensor` commands run. A text
block straight after a Python block is what that prints. A block under `<!-- not run: why -->` is only parsed.

The README gets its real model, and so does the page on GGUF, for its tokenizer. Elsewhere a tiny one lies in a folder
named as the model is on the Hub, which loaders prefer to a download.
"""

import re
import shlex
from pathlib import Path

import pytest
from tiny_experts import tiny_moe
from tiny_models import tiny, transformers

import mx_tensor
from mx_tensor.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Its recipes change the package itself.
MANUAL = [name for name in PAGES if name != "development.md"]
BLOCK = re.compile(
    r"^(?P<not_run><!-- not run: .+? -->\n)?```(?P<language>python|sh)\n(?P<code>(?s:.*?))^```\n"
    r"(?:\n```text\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)
SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
FLUX = "black-forest-labs/FLUX.1-schnell"
OPTIONAL = ["diffusers", "peft", "sentence_transformers", "torchao", "matplotlib", "gguf"]


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def compiled(block, page):
    """With the page's line numbers, for tracebacks."""
    return compile("\n" * block.string.count("\n", 0, block.start("code")) + block["code"], PAGES[page], "exec")


def runnable(page):
    blocks = (block for block in BLOCK.finditer(text_of(page)) if not block["not_run"])
    return [block for block in blocks if block["language"] == "python" or "mx-tensor " in block["code"]]


def provide(name, folder, download, real):
    folder.parent.mkdir(exist_ok=True)
    if name == MINILM or (name == SMOLLM and real):
        folder.symlink_to(download(name))
    elif name == SMOLLM:
        tokenizer = transformers.ByT5Tokenizer()
        tokenizer.save_pretrained(folder)
        tiny("Llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    elif name == FLUX:
        pytest.importorskip("tiny_diffusion").tiny_pipeline().save_pretrained(folder)
    elif "gpt-oss" in name:
        mx_tensor.quantize_(model := tiny_moe("GptOss"), {"*.experts": mx_tensor.MXInferenceConfig(weight="mxfp4")})
        mx_tensor.export(model, folder, layout="gpt-oss")
    else:
        tiny_moe("Qwen3Moe").save_pretrained(folder)


@pytest.mark.filterwarnings("ignore:.*tokens")  # The sample texts are short.
@pytest.mark.parametrize("page", [page for page in MANUAL if runnable(page)])
def test_snippets_run(page, tmp_path, monkeypatch, capsys, download):
    blocks = runnable(page)
    code = "".join(block["code"] for block in blocks)
    for library in OPTIONAL:
        if library in code:
            pytest.importorskip(library)
    for name in (SMOLLM, MINILM, FLUX, "openai/gpt-oss-20b", "Qwen/Qwen3-30B-A3B"):
        if name in code:
            provide(name, tmp_path / name, download, real=page in ("README.md", "gguf.md"))
    for name in ("notes.txt", "other.txt"):
        (tmp_path / name).write_text(text_of("glossary.md")[:600], encoding="utf-8")
    monkeypatch.chdir(tmp_path)

    namespace = {}
    for block in blocks:
        capsys.readouterr()
        if block["language"] == "python":
            exec(compiled(block, page), namespace)
        else:
            for arguments in re.findall(r"^mx-tensor (.*)", block["code"], re.MULTILINE):
                main(shlex.split(arguments, comments=True))
        if block["output"]:
            assert capsys.readouterr().out == block["output"]


@pytest.mark.parametrize("page", PAGES)
def test_snippets_parse_and_name_what_exists(page):
    text = text_of(page)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"```(?:py|sh|bash)", text)), "a snippet is fenced in a way that is not read"
    for block in blocks:
        if block["language"] == "python":
            compiled(block, page)
    if page in MANUAL:
        paths = re.findall(r"\b(?:benchmarks|tutorials|test|mx_tensor)/[\w/]+(?:\.py)?", text)
        assert [path for path in paths if not (ROOT / path).exists()] == []
        imported = re.findall(r"\w+", " ".join(re.findall(r"^from mx_tensor import (.*)", text, re.MULTILINE)))
        assert set(imported) <= {*mx_tensor.__all__, "MXQuantizationConfig", "MXCache"}


@pytest.mark.parametrize("page", sorted(set(MANUAL) - {"glossary.md"}))
def test_a_page_leads_with_a_snippet(page):
    assert "\n```" in "\n".join(text_of(page).splitlines()[:15])
