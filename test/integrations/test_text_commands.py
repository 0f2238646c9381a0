"""mx-tensor quantize --calibration, and mx-tensor eval."""

import codecs
import gzip
import re

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import assert_same, tiny, transformers

import mx_tensor
from mx_tensor.cli import main
from mx_tensor.workflow.text import read_text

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


def test_refusals_write_nothing(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"latin": "café.".encode("cp1252"), "empty": codecs.BOM_UTF8, "zipped": gzip.compress(b"a"), "word": b"a"}
    for name, data in (files | {"binary": bytes(64)}).items():
        (tmp_path / name).write_bytes(data)
    with open("huge", "wb") as file:
        file.truncate(2**30 + 1)
    tiny("Llama").save_pretrained("bare")
    tiny("ViT").save_pretrained("vit")
    quantize, lines = ("out", "--weight", "mxfp4"), []
    for arguments in [
        *(
            ("quantize", "dense", *quantize, "--calibration", name)
            for name in (*files, "binary", "huge", "lost", "dense")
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
huge is larger than 1 GiB; give a part of it, since only its start is used
cannot read lost: No such file or directory; give a text file
cannot read dense: Is a directory; give a text file
ViTForImageClassification does not read text; call quantize_ with batches of its inputs
--windows, --window-length and --device are for calibration; add --calibration TEXT_FILE
cannot load a tokenizer
ViTForImageClassification does not predict the next token; give a causal language model
the model has 2048 positions, so it cannot take windows of 9999 tokens; lower --window-length""",
    )
