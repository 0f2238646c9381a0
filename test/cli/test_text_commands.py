"""mx-tensor quantize --calibration, and mx-tensor eval."""

import codecs
import gzip
import json
import os
import re
import threading
import tracemalloc

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import assert_same, tiny, transformers

import mx_tensor
from mx_tensor.cli import main
from mx_tensor.common.text import Text, read_text

WORDS = [f"wört{n}" for n in range(94)]


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.fixture
def source(tmp_path):
    """A saved model whose words are its tokens, and 40 of those in a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*WORDS, "a", "?"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model, ids = tiny("Llama", initializer_range=0.2), torch.randint(94, (40,))
    model.save_pretrained(tmp_path / "dense")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "dense")
    (tmp_path / "text.txt").write_text("\r\n".join(WORDS[n] for n in ids), encoding="utf-16", newline="")
    return type(model).from_pretrained(tmp_path / "dense", dtype=torch.float32), ids


def test_it_calibrates_as_quantize_does_and_scores_the_result(source, tmp_path, capsys):
    (model, ids), dense, out, text = source, *(tmp_path / name for name in ("dense", "out", "text.txt"))
    windows, sizes = ids[:32].view(2, 16), ("--windows", 2, "--window-length", 16, "--device", "cpu")
    with torch.no_grad():
        exact = model(windows, labels=windows)
    run("quantize", dense, out, "--weight", "mxfp4", "--calibration", text, *sizes)
    mx_tensor.quantize_(model, mx_tensor.MXInferenceConfig(weight="mxfp4"), calibration=windows.split(1))
    with torch.no_grad():
        rounded = model(windows, labels=windows)
    assert_same(mx_tensor.from_pretrained(out), model.bfloat16())

    capsys.readouterr()
    run("eval", out, "--text", text, "--reference", dense, *sizes)
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1].double()) for each in (exact, rounded))
    want = [rounded.loss.exp(), 30, exact.loss.exp(), torch.distributions.kl_divergence(p, q).mean()]
    figures = re.findall(r"\d+(?:\.\d+)?", capsys.readouterr().out)
    assert list(map(float, figures)) == pytest.approx(list(map(float, want)), rel=1e-3)
    run("eval", out, "--text", text, "--window-length", 16)
    said = capsys.readouterr()
    assert_expected_inline(
        re.sub(r"\d+\.\d+", "N", said.err + said.out),
        """\
mx-tensor: warning: the text has only 40 of the 128 tokens that were asked for
Perplexity N on 37 tokens. For KL, name the unquantized model with --reference.
""",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["A café.\n\n😀 at the end", "Это текст на русском языке.\n"])
def test_text_is_read_as_people_save_it(text, newline, encoding, tmp_path):
    (tmp_path / "text").write_text(text, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_characters_and_line_endings_may_straddle_the_pieces_that_are_read(encoding, tmp_path):
    text = "\n" * 9000 + "a 😀é\n" * 70_000
    (tmp_path / "text").write_text(text, encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text", ["a", "é", "GIF89a is old.", "\x1b[31mred\x1b[0m\n", "天下大势。" * 9000], ids=lambda t: t[:3]
)
def test_tiny_odd_and_joined_files_are_read(text, encoding, tmp_path):
    for copies in (1, 2):
        (tmp_path / "text").write_bytes(text.encode(encoding) * copies)
        assert read_text(tmp_path / "text") == text * copies


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a", "Hi\n", "\x1b[31mred\x1b[0m ✓ log\n" * 9], ids=["letter", "word", "log"])
def test_utf16_needs_no_mark_when_tiny_or_full_of_control_codes(text, encoding, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("天下大势", "gbk"), ("吾輩は猫である", "shift_jis"), ("Это текст.", "cp1251")],
    ids=["gbk", "shift_jis", "cp1251"],
)
def test_a_file_is_read_rightly_or_refused(text, encoding, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    try:
        assert read_text(tmp_path / "text") == text
    except ValueError as error:
        assert str(error).endswith("save it as UTF-8")


def test_only_what_is_used_is_read(source, tmp_path, capsys):
    words = " ".join(WORDS).encode() + b"\n"
    with open(path := tmp_path / "long.txt", "wb") as file:
        file.write(words * 1000 + b"\xff")
        file.truncate(2**31)
    tracemalloc.start()
    text = Text(path)
    assert text.start(6) == "wört0 " and tracemalloc.get_traced_memory()[1] < 2**20
    tracemalloc.stop()
    with pytest.raises(ValueError, match=f"at byte {len(words) * 1000}"):
        text.start(10**6)

    def feed():
        with open(writer, "wb", buffering=0) as pipe, pytest.raises(BrokenPipeError):
            while True:
                sent.append(pipe.write(words))

    (reader, writer), sent = os.pipe(), []
    (feeder := threading.Thread(target=feed, daemon=True)).start()
    for name in (path, f"/dev/fd/{reader}"):
        run("eval", tmp_path / "dense", "--text", name, "--windows", 2, "--window-length", 16)
    os.close(reader)
    feeder.join(10)
    from_file, from_pipe = capsys.readouterr().out.splitlines()
    assert from_file == from_pipe and sum(sent) < 2**21


RECORDS = [{"text": "é and so on", "id": 1}] * 2


@pytest.mark.parametrize(
    ("name", "text", "is_records"),
    [
        ("a.JSONL", '"one"\n"two"\n', True),
        ("a.json", "[[1, 2], [3]]", True),
        ("lines.txt", "\n".join(map(json.dumps, RECORDS)), True),
        ("array", json.dumps(RECORDS, indent=2), True),
        ("strings", json.dumps(["one", "two"]), True),
        ("nested", json.dumps({"rows": RECORDS * 5000}), True),
        ("long", json.dumps({"text": "é" * 10**5}), True),
        ("prose.json", "Once upon a time", False),
        ("notes", "[1] A reference.\n[2] Another.", False),
        ("quoted", '["Hello," she said] and left.', False),
        ("front matter", '{"title": "A tale"}\nOnce upon a time', False),
        ("code", '{"a": f(x)} is a dict. ' * 5000, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_json_records_are_refused_and_prose_is_not(name, text, is_records, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-16")
    if is_records:
        with pytest.raises(ValueError, match="JSON records"):
            Text(tmp_path / name)
    else:
        assert read_text(tmp_path / name) == text


def test_refusals_write_nothing(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"latin": "café.".encode("cp1252"), "empty": codecs.BOM_UTF8, "zipped": gzip.compress(b"a"), "word": b"a"}
    for name, data in (files | {"binary": bytes(64)}).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "records").write_text('{"text": "a"}')
    tiny("Llama").save_pretrained("bare")
    tiny("ViT").save_pretrained("vit")
    quantize, lines = ("out", "--weight", "mxfp4"), []
    for arguments in [
        *(
            ("quantize", "dense", *quantize, "--calibration", name)
            for name in (*files, "binary", "records", "lost", "dense")
        ),
        ("quantize", "vit", *quantize, "--calibration", "text.txt"),
        ("quantize", "dense", *quantize, "--windows", 4),
        ("eval", "bare", "--text", "text.txt"),
        ("eval", "vit", "--text", "text.txt"),
        ("eval", "dense", "--text", "text.txt", "--window-length", 9999),
    ]:
        with pytest.raises(SystemExit) as error:
            run(*arguments)
        lines.append(str(error.value).removeprefix("mx-tensor: error: ").partition(" from bare (")[0])
        assert not (tmp_path / "out").exists()
    assert_expected_inline(
        "\n".join(lines),
        """\
latin is not UTF-8 or UTF-16 (invalid continuation byte at byte 3); save it as UTF-8
empty has no text; give a file with some
zipped is a gzip file; save its text as UTF-8
the text has fewer than two tokens; give a longer one
binary is not text: it has NUL characters; save it as UTF-8
records holds JSON records, which the model would be fed as they are; save their text as a plain file, as with jq -r .text
cannot read lost: No such file or directory; give a text file
cannot read dense: Is a directory; give a text file
ViTForImageClassification does not read text; call quantize_ with batches of its inputs
--windows, --window-length and --device are for calibration; add --calibration TEXT_FILE
cannot load a tokenizer
ViTForImageClassification does not predict the next token; give a causal language model
the model has 2048 positions, so it cannot take windows of 9999 tokens; lower --window-length""",
    )
