import json
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from mx_tensor import MXInferenceConfig, MXQATConfig, load_plan, save_plan

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan_v1.json"
SETTINGS = {"rounding": "floor", "activation_rounding": "rceil", "block_size": 16, "backend": "torch"}
PLAN = [
    ("model.layers.0", None),
    ("model.embed_tokens", MXInferenceConfig(weight="mxfp8")),
    ("*.down_proj", MXInferenceConfig(weight="mxfp6", activation="mxfp8", **SETTINGS)),
    ("*.o_proj", MXInferenceConfig(weight="nvfp4")),
    ("*", MXInferenceConfig(weight="mxfp4")),
]


def test_version_1_is_read_and_written(tmp_path):
    assert list(load_plan(FIXTURE).items()) == PLAN
    save_plan(dict(PLAN) | {"never": None}, tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == FIXTURE.read_text()
    with pytest.raises(TypeError, match="not MXQATConfig"):
        save_plan(MXQATConfig(), tmp_path / "plan.json")
    assert list(load_plan(tmp_path / "plan.json").items()) == PLAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_plan_as_people_edit_and_save_it(encoding, tmp_path):
    text = FIXTURE.read_text().replace('"mxfp8_e4m3"', '"MXFP8 "').replace('"dense"', "null").replace("  ", "\t")
    text = text.replace(": 16", ": 16.0").replace(": 1,", ': "1",')
    (tmp_path / "plan.json").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert list(load_plan(tmp_path / "plan.json").items()) == PLAN


def test_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entries = ["fp5", 4, {"block_size": 16}, {"weight": "mxfp4", "blocksize": 16}, {"weight": "mxfp4", "block_size": 7}]
    texts = [json.dumps({"version": 1, "layers": {"a": entry}}) for entry in entries]
    texts += ['{"version": 1, "layers": {\n"a": "mxfp4"\n"b": "mxfp6"}}', '{"version": 1, "layers": {"a": 1, "a": 2}}']
    texts += ['{"version": 2}', '{"version": "one"}', '{"version": 1, "*": "mxfp4"}', '{"version": 1}', "[]", '"é"']
    texts += [json.dumps(json.loads(FIXTURE.read_text()), sort_keys=True)]
    lines = []
    for text in texts:
        Path("plan.json").write_text(text, encoding="cp1252")
        with pytest.raises(ValueError) as error:
            load_plan("plan.json")
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
plan.json, at 'a': unknown MX format 'fp5'; use one of mxfp8_e4m3 (or mxfp8), mxfp8_e5m2, mxfp6_e2m3 (or mxfp6), mxfp6_e3m2, mxfp4, mxint8, nvfp4, or dense to leave a layer as it is
plan.json, at 'a': give a format, "dense", or an object with a "weight", not 4
plan.json, at 'a': give a format, "dense", or an object with a "weight", not {"block_size": 16}
plan.json, at 'a': unknown field 'blocksize'; use weight, activation, rounding, block_size, backend, activation_rounding, hadamard
plan.json, at 'a': block_size must be 16, 32, 64 or 128, not 7
plan.json is not valid JSON at line 3, column 1 (Expecting ',' delimiter): `"b": "mxfp6"}}`. It takes straight double quotes, a comma between entries but none after the last, and no comments
cannot read the plan plan.json: 'a' is there twice; remove one
plan.json has version 2, and this mx_tensor reads 1; upgrade mx_tensor
plan.json has version 'one', and this mx_tensor reads 1; write "version": 1
plan.json has the unknown key '*'; a plan looks like {"version": 1, "layers": {"*.down_proj": "mxfp6", "*": "mxfp4"}}
plan.json gives no layers by pattern; a plan looks like {"version": 1, "layers": {"*.down_proj": "mxfp6", "*": "mxfp4"}}
plan.json is not a plan, which looks like {"version": 1, "layers": {"*.down_proj": "mxfp6", "*": "mxfp4"}}
plan.json is not UTF-8 or UTF-16; save the plan as UTF-8
in plan.json the first match counts, so nothing after "*" would; move it to the end""",
    )
