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
from tiny_experts import tiny_moe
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


@pytest.mark.filterwarnings("ignore:calibration does little")
@pytest.mark.parametrize("layout", ["mx_tensor", "compressed-tensors"])
def test_what_a_high_effort_tunes_reaches_the_checkpoint(layout, source, tmp_path, capsys, device):
    (model, ids), dense, out, text = source, *(tmp_path / name for name in ("dense", "out", "text.txt"))
    # One text over and over, so that tuning helps on the part that is held out.
    text.write_text(" ".join(WORDS[n] for n in ids.repeat(4)), encoding="utf-8")
    options = "--weight", "mxfp4", "--layout", layout, "--effort", "high"
    run(
        "quantize",
        dense,
        out,
        *options,
        "--calibration",
        text,
        "--windows",
        4,
        "--window-length",
        40,
        "--device",
        device,
    )
    assert " Tuned 5 vectors, such as norms and biases. " in capsys.readouterr().out
    model = model.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    mx_tensor.quantize_(model, mx_tensor.MXInferenceConfig(weight="mxfp4"), calibration=[ids[None]] * 4, effort="high")
    loaded = mx_tensor.from_pretrained(out)
    assert loaded.model.norm.weight.ne(1).any()
    if device == "cpu":  # A GPU's backward pass need not give the same bits twice.
        assert_same(loaded, model.bfloat16())
    with pytest.raises(SystemExit, match="--effort is that of the calibration; add --calibration"):
        run("quantize", dense, tmp_path / "other", *options)


@pytest.mark.filterwarnings("ignore:calibration does little", "ignore:.*stays dense")
def test_a_high_effort_follows_a_checkpoint_that_joins_tensors(source, tmp_path, capsys):
    """Its q, k and v stay dense, but their biases are tuned. The bias of its head is tied."""
    dense, out, text, ids = *(tmp_path / name for name in ("dense", "out", "text.txt")), source[1]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.JinaEmbeddingsV3ForMaskedLM(transformers.JinaEmbeddingsV3Config(vocab_size=96, **sizes)).eval()
    for name, p in model.named_parameters():
        torch.nn.init.normal_(p, std=0 if name.endswith("k_proj.bias") else 0.3)
    model.save_pretrained(dense)
    text.write_text(" ".join(WORDS[n] for n in ids.repeat(4)), encoding="utf-8")
    options = "--effort", "high", "--windows", 4, "--window-length", 40, "--device", "cpu"
    run("quantize", dense, out, "--weight", "mxfp4", "--calibration", text, *options)
    configs = {"*.[qkv]_proj": None, "*": mx_tensor.MXInferenceConfig(weight="mxfp4")}
    report = mx_tensor.quantize_(model, configs, calibration=[ids[None]] * 4, effort="high")
    assert any(name.endswith("v_proj.bias") for name in report.tuned)
    assert f" Tuned {len(report.tuned)} vectors" in capsys.readouterr().out
    assert_same(mx_tensor.from_pretrained(out), model)


@pytest.mark.parametrize(
    ("family", "weight", "layout"),
    [
        ("Mixtral", "nvfp4", "mx_tensor"),
        ("Qwen3Moe", "mxfp4", "compressed-tensors"),
        ("GptOss", "mxfp4", "gpt-oss"),
        ("Llama4", "mxfp4", "mx_tensor"),
        ("Llama4", "mxfp4", "compressed-tensors"),
    ],
)
@pytest.mark.filterwarnings("ignore:calibration does little")
def test_calibrated_experts_reach_the_checkpoint(family, weight, layout, source, tmp_path):
    dense, out, text = (tmp_path / name for name in ("dense", "out", "text.txt"))
    (model := tiny_moe(family, num_hidden_layers=1)).save_pretrained(dense)
    run("quantize", dense, out, "--weight", weight, "--layout", layout, "--calibration", text, "--device", "cpu")
    config, stays_dense = (
        mx_tensor.MXInferenceConfig(weight=weight),
        (family, layout) == ("Llama4", "compressed-tensors"),
    )
    configs = {"*.experts": None if stays_dense else config, "*": None if layout == "gpt-oss" else config}
    mx_tensor.quantize_(model, configs, calibration=[source[1][None]])
    assert_same(mx_tensor.from_pretrained(out), model)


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


def test_records_score_and_calibrate_as_their_text_does(source, tmp_path, capsys):
    lines = [" ".join(WORDS[n] for n in part) for part in source[1].split(10)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    (tmp_path / "a.json").write_text(json.dumps([{"messages": [{"role": "user", "content": x}]} for x in lines]))
    (tmp_path / "dense/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    sizes, said, weights = ("--windows", 2, "--window-length", 16), set(), set()
    for name in ("text.txt", "a.jsonl", "a.json"):
        out = tmp_path / f"{name}.out"
        run("quantize", tmp_path / "dense", out, "--weight", "mxfp4", "--calibration", tmp_path / name, *sizes)
        capsys.readouterr()
        run("eval", out, "--text", tmp_path / name, *sizes)
        said.add(capsys.readouterr().out)
        weights.add(str(mx_tensor.from_pretrained(out).model.layers[1].mlp.down_proj.weight.tolist()))
    assert len(said) == len(weights) == 1


def test_chats_go_through_the_template_and_start_once(source, tmp_path):
    from tokenizers import processors

    from mx_tensor.integrations.transformers.language import Sample, windows_of

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "dense", bos_token="?")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("? $A", special_tokens=[("?", 95)])
    chat = [{"role": "wört1", "content": "wört2"}, {"role": "wört3", "content": [{"type": "text", "text": "wört4"}]}]
    (path := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 2)

    def windows(template):
        tokenizer.chat_template = template
        return [w[0].tolist() for w in windows_of(Sample(Text(path), 2, 5), tokenizer, source[0].config)]

    template = "? {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    assert windows(template) == [[95, 1, 2, 3, 4], [95, 1, 2, 3, 4]]
    messages = []
    for template in (None, "{{ raise_exception('roles must alternate') }}"):
        with pytest.raises(ValueError) as error:
            windows(template)
        messages.append(str(error.value).replace(str(path), "FILE"))
    assert_expected_inline(
        "\n".join(messages),
        """\
record 1, at line 1 of FILE, has messages, but the model has no chat template; give records with "text"
record 1, at line 1 of FILE, does not fit the model's chat template (roles must alternate); correct or remove it""",
    )


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "T5ForConditionalGeneration"])
def test_encoders_and_encoder_decoders_are_compared(kind, source, tmp_path, capsys):
    config, windows = tiny("Bert").config, source[1][:32].view(2, 16)
    if is_t5 := kind.startswith("T5"):
        config = transformers.T5Config(
            vocab_size=96, d_model=32, d_ff=32, num_layers=1, num_heads=1, decoder_start_token_id=7
        )
    model, dense, out = getattr(transformers, kind)(config).eval(), tmp_path / "other", tmp_path / "out"
    model.save_pretrained(dense)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "dense").save_pretrained(dense)
    run("quantize", dense, out, "--weight", "mxfp4")
    capsys.readouterr()
    run("eval", out, "--text", tmp_path / "text.txt", "--reference", dense, "--windows", 2, "--window-length", 16)
    with torch.no_grad():
        p, q = (m(windows, **{"labels": windows} if is_t5 else {}) for m in (model, mx_tensor.from_pretrained(out)))
    if "logits" in p:
        p, q = (torch.distributions.Categorical(logits=each.logits.double()) for each in (p, q))
        want = "KL", torch.distributions.kl_divergence(p, q).mean()
    else:
        p, q = (torch.cat([t.flatten() for t in each.values()]) for each in (p, q))
        want = "Relative error", (p - q).norm() / p.norm()
    measure, value = re.match(r"(\D+) ([\d.e-]+)", capsys.readouterr().out).groups()
    assert (measure, float(value)) == (want[0], pytest.approx(want[1].item(), rel=2e-3))
    with pytest.raises(SystemExit, match="has no perplexity; name the unquantized model with --reference"):
        run("eval", out, "--text", tmp_path / "text.txt")


def test_refusals_write_nothing(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"latin": "café.".encode("cp1252"), "empty": codecs.BOM_UTF8, "zipped": gzip.compress(b"a"), "word": b"a"}
    for name, data in (files | {"binary": bytes(64)}).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "records").write_text('{"prompt": "a"}')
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
record 1, at line 1 of records, has no "text" or "messages", but only prompt; give each record one of the two
cannot read lost: No such file or directory; give a text file
cannot read dense: Is a directory; give a text file
ViTForImageClassification does not read text; call quantize_ with batches of its inputs
--windows, --window-length and --device are for calibration; add --calibration TEXT_FILE
cannot load a tokenizer
ViTForImageClassification does not read text; call mx_tensor.compare with its inputs
the model has 2048 positions, so it cannot take windows of 9999 tokens; lower --window-length""",
    )
