"""mx-tensor quantize with patterns, --size and plans."""

import json
import re
import shlex
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_experts import tiny_moe
from tiny_models import assert_same, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, quantize_
from mx_tensor.cli import main

SAMPLE = "--calibration text.txt --windows 2 --window-length 160 --device cpu"


def run(command):
    main(shlex.split(command))


def formats_in(folder):
    parameters = mx_tensor.from_pretrained(folder).named_parameters(remove_duplicate=False)
    return {name.removesuffix(".weight"): p.format.value for name, p in parameters if isinstance(p, MXTensor)}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(map(chr, torch.randint(33, 90, (400,)))))
    characters = Tokenizer(models.BPE({chr(32 + n): n for n in range(95)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained("dense")


@pytest.mark.parametrize(
    ("tied", "named"), [(True, "*.embed_tokens"), (True, "lm_head"), (False, "*embed*"), (False, "lm_head")]
)
def test_patterns_give_what_quantize_gives(tied, named, capsys, tmp_path):
    (model := tiny("Llama", tie_word_embeddings=tied)).save_pretrained("dense")
    patterns = f"--weight '*.0.mlp=nvfp4' --weight '*.down_proj=mxfp6' --weight {named}=mxfp8 --weight *.o_proj=dense"
    capsys.readouterr()
    run(f"quantize dense out --weight mxfp4 {patterns} --block-size 64 --rounding floor")
    assert "warning" not in capsys.readouterr().err
    fp4, fp6, fp8 = (MXInferenceConfig(weight=f"mxfp{bits}", block_size=64, rounding="floor") for bits in (4, 6, 8))
    exact = "lm_head" if named == "lm_head" else "model.embed_tokens"
    nvfp4 = MXInferenceConfig(weight="nvfp4")
    quantize_(model, {"*.0.mlp": nvfp4, "*.down_proj": fp6, exact: fp8, "*.o_proj": None, "*": fp4})
    assert_same(loaded := mx_tensor.from_pretrained("out"), model)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    said = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert said["weight_formats"] == ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "nvfp4"]


def test_a_wide_pattern_leaves_embeddings_heads_and_routers():
    tiny_moe("Qwen2Moe").save_pretrained("dense")
    run("quantize dense out --weight *mlp*=mxfp6 --weight model.*=mxfp4 --weight *=mxfp8")
    assert not [name for name in formats_in("out") if re.search("embed_tokens|lm_head|gate$", name)]


@pytest.mark.parametrize("kind", ["stored twice", "compressed-tensors", "experts"])
def test_a_size_is_met(kind, tmp_path, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 384, "num_hidden_layers": 1}
    model = tiny_moe("Mixtral", torch.bfloat16, **sizes) if kind == "experts" else tiny("Llama", **sizes)
    model.save_pretrained("dense", max_shard_size="1GB" if kind == "stored twice" else "100KB")
    if kind == "stored twice":
        tensors = {name: t.clone() for name, t in load_file("dense/model.safetensors").items()}
        extra = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone(), "draft.weight": torch.ones(99, 99)}
        save_file(tensors | extra, "dense/model.safetensors")
    options = f"{SAMPLE} --layout {kind if kind == 'compressed-tensors' else 'mx_tensor'}"
    with pytest.raises(SystemExit) as error:
        run(f"quantize dense out --size 1kB {options}")
    least = int(re.search(r"\(([\d,]+) bytes\)", error.value.code)[1].replace(",", ""))
    for size in (least, int(1.25 * least)):
        run(f"quantize dense out --size {size} --overwrite {options}")
        assert 0.95 * size <= size_of(tmp_path / "out") <= size
        assert f"take {size_of(tmp_path / 'out'):,} bytes" in capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        formats = formats_in("out")
    assert len({formats.get(f"model.layers.0.self_attn.{p}_proj") for p in "qkv"}) == 1
    assert ("model.embed_tokens" in formats) == (kind != "compressed-tensors")


def test_a_size_that_the_original_fits_gives_the_best_format(capsys):
    tiny("Llama", num_hidden_layers=1).save_pretrained("dense")
    run(f"quantize dense out --size 1GB --formats mxfp4,mxint8 {SAMPLE}")
    assert "fits as it is" in capsys.readouterr().err and list(formats_in("out").values()) == ["mxint8"] * 9


def test_a_plan_is_saved_edited_and_given_back(tmp_path, capsys):
    tiny("Llama", vocab_size=384).save_pretrained("dense")
    given = "--weight *.0.*.q_proj=mxint8 --skip *.1.*.o_proj --activation mxfp8 --formats mxfp4,mxfp6"
    run(f"quantize dense first --size 75kB {given} {SAMPLE} --save-plan first/plan.json")
    assert "plan.json" not in capsys.readouterr().err
    first = formats_in("first")
    assert size_of(tmp_path / "first") <= 75_000 and "model.layers.1.self_attn.o_proj" not in first
    assert [name for name, fmt in first.items() if fmt not in ("mxfp4", "mxfp6_e2m3")] == [
        f"model.layers.0.self_attn.{p}_proj" for p in "qkv"
    ]
    run(f"quantize dense again --plan first/plan.json {SAMPLE}")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()

    plan = json.loads((tmp_path / "first/plan.json").read_text())
    plan["layers"]["model.embed_tokens"] = "mxfp8_e5m2"
    (tmp_path / "edited.json").write_text(json.dumps(plan))
    capsys.readouterr()
    run("quantize dense edited --plan edited.json --weight *.1.mlp.down_proj=nvfp4")
    assert "warning" not in capsys.readouterr().err
    changed = dict.fromkeys(["model.embed_tokens", "lm_head"], "mxfp8_e5m2")
    assert formats_in("edited") == first | changed | {"model.layers.1.mlp.down_proj": "nvfp4"}


@pytest.mark.filterwarnings("always")
def test_what_a_plan_overrules_is_said_once(tmp_path, capsys):
    tiny("Llama", vocab_size=384).save_pretrained("dense")
    exact = {f"model.layers.{n}.mlp.{kind}_proj": "mxfp6" for n in (0, 1) for kind in ("gate", "up", "down")}
    (tmp_path / "plan.json").write_text(json.dumps({"version": 1, "layers": {"*.mlp": "mxint8", **exact, "*": None}}))
    run(f"quantize dense out --plan plan.json --weight mxfp4 {SAMPLE}")
    assert formats_in("out") == dict.fromkeys(exact, "mxint8")
    assert_expected_inline(
        "\n".join(line for line in capsys.readouterr().err.splitlines() if "no effect" in line),
        """\
mx-tensor: warning: --weight mxfp4 has no effect, since "*" in plan.json comes first; edit that entry
mx-tensor: warning: the patterns 'model.layers.0.mlp.gate_proj', 'model.layers.0.mlp.up_proj', 'model.layers.0.mlp.down_proj' and 3 more have no effect: an earlier pattern takes their layers, or they are converted only by their exact names""",
    )


def test_a_saved_plan_replaces_nothing_but_a_plan(tmp_path):
    tiny("Llama").save_pretrained("dense")
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    for name in ("out/config.json", "out/tokenizer.json", "out/model.safetensors.index.json"):
        with pytest.raises(SystemExit, match="would replace a file of the checkpoint"):
            run(f"quantize dense out --weight mxfp4 --save-plan {name}")
    for name in ("dense/config.json", "text.txt"):
        with pytest.raises(SystemExit, match="exists and is not a valid plan"):
            run(f"quantize dense out --weight mxfp4 --save-plan {name} --overwrite")
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before
    (tmp_path / "plan.json").touch()
    for fmt in ("mxfp4", "mxint8"):
        run(f"quantize dense out --weight {fmt} --save-plan plan.json --overwrite")
        assert mx_tensor.load_plan("plan.json") == {"*": MXInferenceConfig(weight=fmt)}


def test_bad_input_ends_in_one_line_and_writes_nothing(tmp_path):
    tiny("Llama", vocab_size=384).save_pretrained("dense")
    (tmp_path / "other.json").write_text('{"version": 1, "layers": {"h.0.attn": "mxfp4"}}')
    before, messages = sorted(tmp_path.rglob("*")), []
    for options in (
        "--weight =mxfp4",
        "--weight *.down_prj=mxfp6 --weight mxfp4",
        "--weight down_proj=mxfp6",
        "--weight *.down_proj=bf16",
        "--weight mxfp4 --block-size 48",
        "--weight nvfp4 --block-size 32",
        "--weight lm_head=mxfp8 --layout compressed-tensors --save-plan plan.json",
        "--weight mxfp4 --formats mxfp6",
        "--size 60kB",
        f"--size big {SAMPLE}",
        f"--size 10kB {SAMPLE} --save-plan plan.json",
        f"--size 60kB --weight mxfp4 {SAMPLE}",
        f"--size 60kB --skip * {SAMPLE}",
        f"--size 60kB --plan other.json {SAMPLE}",
        f"--size 60kB --save-plan other.json {SAMPLE}",
        f"--size 60kB --save-plan text.txt/plan.json {SAMPLE}",
        "--plan other.json",
        "--plan other.json --activation mxfp8",
        "--plan missing.json",
    ):
        with pytest.raises(SystemExit) as error:
            run(f"quantize dense out {options}")
        messages.append(error.value.code.removeprefix("mx-tensor: error: "))
    assert sorted(tmp_path.rglob("*")) == before
    assert_expected_inline(
        "\n".join(messages),
        """\
--weight takes FORMAT or PATTERN=FORMAT, such as '*.down_proj=mxfp6', not '=mxfp4'
no layer matches '*.down_prj'; the layers have names such as 'model.embed_tokens', 'model.layers.0.self_attn.q_proj', 'model.layers.0.self_attn.k_proj'
no layer matches 'down_proj'; a pattern starts at the model's root, so write '*.down_proj'
unknown MX format 'bf16'; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4, or dense to leave a layer as it is
block_size must be 16, 32, 64 or 128, not 48
nvfp4 has blocks of 16, not 32; leave block_size out
compressed-tensors cannot hold model.embed_tokens: it has only the weights of nn.Linear. Leave it dense, or use the layout mx_tensor
--formats are those that --size chooses among; add --size, or use --weight
--size measures each layer on a sample of text; add --calibration TEXT_FILE
cannot read the size 'big'; write it as 4.5GB, 700MB, 2GiB or a number of bytes
no mix fits in 10,000 bytes; the least that can be met is 58.43KB (58,422 bytes)
--weight mxfp4 would leave --size nothing to choose; give a pattern, or use --formats
--weight and --skip leave no layer for --size to choose a format for; leave one of them out
--size makes a plan, and --plan reads one; give one of them. To write it, use --save-plan
other.json exists; give --save-plan another name, or add --overwrite
cannot write a plan to text.txt/plan.json; give a file in a folder that can be written
no layer matches 'h.0.attn'; the layers have names such as 'model.embed_tokens', 'model.layers.0.self_attn.q_proj', 'model.layers.0.self_attn.k_proj'
a plan has each layer's activation, rounding, block_size and hadamard; set them there
cannot read the plan missing.json: No such file or directory""",
    )


def test_a_size_need_not_rotate_the_layers_that_are_skipped():
    tiny("Llama").save_pretrained("dense")
    run(f"quantize dense out --size 110KB --hadamard 64 --skip *.down_proj {SAMPLE}")
    layer = mx_tensor.from_pretrained("out").model.layers[0].mlp
    assert layer.up_proj.weight.hadamard == 64 and not isinstance(layer.down_proj.weight, MXTensor)


@pytest.mark.parametrize("layout", ["mx_tensor", "compressed-tensors"])
def test_a_size_allows_for_the_matrices_of_rotations_only_where_they_are_stored(layout, tmp_path):
    tiny("Llama").save_pretrained("dense")
    options = f"--hadamard 32 --layout {layout}"
    run(f"quantize dense least --weight mxfp4 {options}")
    size = size_of(tmp_path / "least") + 8000
    run(f"quantize dense out --size {size} {options} {SAMPLE}")
    assert size - 8000 < size_of(tmp_path / "out") <= size
