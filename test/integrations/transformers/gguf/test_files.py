"""The files, by gguf's own reader and dequantizer."""

import json
import sys
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_gguf import (
    FAMILIES,
    TEMPLATE,
    VOCABULARY,
    byte_level_tokenizer,
    fields_of,
    gguf,
    llama2_tokenizer,
    qwen_tokenizer,
    tensors_of,
    tiny,
    tokenizers,
    transformers,
)
from tiny_models import edit_config
from tiny_models import tiny as tiny_other

from mx_tensor import MXInferenceConfig, MXTensor, export, from_pretrained, save, to_mx
from mx_tensor.checkpoint.reading import Checkpoint
from mx_tensor.cli import main
from mx_tensor.integrations.lazy import convert_to_gguf

FP4, INT8, NVFP4 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxint8", "nvfp4"))
_LAYER = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "o_proj": "attn_output"}
_LAYER |= {f"{x}_proj": f"attn_{x}" for x in "qkv"} | {f"{x}_norm": f"attn_{x}_norm" for x in "qk"}
_LAYER |= {f"{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")} | {"gate": "ffn_gate_inp"}
_OUTER = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out" / "model.gguf"


def expected_values(model, is_llama):
    want = {}
    for name, p in model.named_parameters():
        values, (*_, module, kind) = p.dequantize() if isinstance(p, MXTensor) else p.detach(), name.split(".")
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if is_llama and module in ("q_proj", "k_proj"):
            d = model.config.head_dim
            values = values[[row - row % d + row % d // 2 + row % 2 * d // 2 for row in range(len(values))]]
        if kind == "gate_up_proj":
            want[f"{block}.ffn_gate_exps.weight"], want[f"{block}.ffn_up_exps.weight"] = values.chunk(2, 1)
        elif kind == "down_proj":
            want[f"{block}.ffn_down_exps.weight"] = values
        else:
            want[f"{block}.{_LAYER[module]}.{kind}" if block else f"{_OUTER[module]}.{kind}"] = values
    return want


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config, type_name", [(FP4, "MXFP4"), (INT8, "Q8_0")])
def test_every_value_is_kept(family, config, type_name, file, device):
    model = tiny(family, dtype=torch.bfloat16, quantization=config, device=device)
    export(model, file, layout="gguf", tokenizer=qwen_tokenizer())
    got, want = tensors_of(file), expected_values(model, "Qwen" not in family)
    assert got.keys() == want.keys()
    for name, (kind, values) in got.items():
        assert torch.equal(values, want[name].float().cpu()), name
        is_small, is_outer = values.ndim == 1 or "gate_inp" in name, not name.startswith("blk.")
        assert kind == ("F32" if is_small else "BF16" if is_outer else type_name), name


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_nvfp4_is_kept_with_a_tensor_scale_for_each_matrix(family, file, device):
    model = tiny(family, quantization=NVFP4, mlp_bias=False, device=device)
    export(model, file, tokenizer=qwen_tokenizer())
    got, want = tensors_of(file), expected_values(model, family == "Llama")
    packed = [name for name, (kind, _) in got.items() if kind == "NVFP4"]
    assert len(packed) == 14 == len(got) - len(want)
    for name in packed:
        values, scales = got[name][1], got[name.replace("weight", "scale")][1]
        assert len(scales.unique()) == values.shape[:-2].numel()
        # Only the order of the two multiplications differs.
        torch.testing.assert_close(values * scales.view(*values.shape[:-2], 1, 1), want[name].cpu(), rtol=2e-7, atol=0)


def test_every_code_and_scale_of_mxfp4_is_kept(file):
    model = tiny("Qwen2")
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.qdata.copy_(torch.arange(128 * 32).view(128, 32) * 7 % 256)
    weight.scale.view(torch.uint8).copy_(torch.arange(256).view(128, 2) % 253)
    export(model, file, tokenizer=qwen_tokenizer())
    assert torch.equal(tensors_of(file)["blk.0.ffn_up.weight"][1], weight.dequantize())


def test_a_dense_matrix_takes_the_least_room_that_keeps_its_values(file):
    model = tiny("Qwen2", quantization={"*.self_attn": FP4})
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.bfloat16().float(), mlp.up_proj.half().float(), mlp.down_proj.double()
    export(model, file, tokenizer=qwen_tokenizer())
    for name, type_name in {"gate": "BF16", "up": "F16", "down": "F32"}.items():
        kind, values = tensors_of(file)[f"blk.0.ffn_{name}.weight"]
        assert kind == type_name and torch.equal(values, getattr(mlp, f"{name}_proj").weight.float())


def test_the_tokenizer_is_whole(file):
    model, tokenizer = tiny("Qwen3"), qwen_tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>", "<think>"])
    export(model, file, tokenizer=tokenizer)
    got = {name.removeprefix("tokenizer.").removeprefix("ggml."): value for name, value in fields_of(file).items()}
    assert got["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    assert len(set(got["tokens"])) == VOCABULARY
    kinds = {token: gguf.TokenType(kind).name for token, kind in zip(got["tokens"], got["token_type"], strict=True)}
    some = "a", "<|im_start|>", "<think>", got["tokens"][-1]
    assert [kinds[token] for token in some] == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert [got["tokens"][got[f"{kind}_token_id"]] for kind in ("eos", "eot")] == ["<|im_end|>", "<think>"]
    assert (got["chat_template"], got["chat_template.tool_use"]) == (TEMPLATE, "tools")


def test_the_tokenizer_is_found_beside_the_model_and_its_file_counts(tmp_path, file):
    steps = tokenizers.pre_tokenizers
    byte_level_tokenizer(steps.Digits(True), steps.ByteLevel(False)).save_pretrained(folder := tmp_path / "mine")
    # As SmolLM2 does. That class has no step for digits.
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    tiny().save_pretrained(folder)
    export(from_pretrained(folder), file)
    assert (fields_of(file)["tokenizer.ggml.pre"], fields_of(file)["general.name"]) == ("smollm", "mine")
    llama2_tokenizer().save_pretrained(tmp_path / "other")
    export(from_pretrained(folder), file, tokenizer=tmp_path / "other")
    assert fields_of(file)["tokenizer.ggml.model"] == "llama"


def saved(model, folder, how="mx_tensor"):
    if how == "stacks":
        model.save_pretrained(folder, save_original_format=False)
    elif how == "save":
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        save(model, folder / "model.safetensors")
    else:
        export(model, folder, layout=how)
    qwen_tokenizer().save_pretrained(folder)
    model.name_or_path = str(folder)
    return folder


@pytest.mark.parametrize(
    "family, how",
    [
        *((family, "mx_tensor") for family in FAMILIES),
        *(
            ("Llama", "compressed-tensors"),
            ("Qwen3", "compressed-tensors"),
            ("Qwen3", "save"),
            ("Mixtral", "stacks"),
            ("Mixtral", "compressed-tensors"),
        ),
    ],
)
def test_a_checkpoint_gives_the_same_file_as_its_model(family, how, tmp_path, file):
    model = tiny(family, dtype=torch.bfloat16, quantization=NVFP4 if family in ("Mistral", "Qwen3Moe") else FP4)
    folder = saved(model, tmp_path / "packed", how)
    export(model, file)
    size = convert_to_gguf(Checkpoint(folder), other := tmp_path / "other.gguf")
    with pytest.raises(SystemExit, match="exists; give another name"):
        main(command := ["convert", str(folder), str(other)])
    other.write_bytes(b"")
    main([*command, "--overwrite"])
    assert size == other.stat().st_size and fields_of(other) == fields_of(file)
    got, want = tensors_of(other), tensors_of(file)
    assert got.keys() == want.keys()
    assert all(kind == want[name][0] and torch.equal(values, want[name][1]) for name, (kind, values) in got.items())


def test_the_commands_tell_a_gguf_file_from_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tiny(), tmp_path / "packed")
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    assert "the file if it ends in .gguf" in " ".join(capsys.readouterr().out.split())
    main(["convert", "packed", "model.gguf"])
    main(["dequantize", "packed", "dense"])
    assert "llama.cpp" not in capsys.readouterr().err
    main(["quantize", "dense", "folder.gguf", "--weight", "mxfp4"])
    assert "folder.gguf will be a folder of safetensors" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="the gguf layout is one file"):
        main(["convert", "packed", "folder.gguf"])
    for command in ("inspect model.gguf", "chat model.gguf", "convert model.gguf back"):
        with pytest.raises(SystemExit, match="is a GGUF file, which mx_tensor writes but does not read"):
            main(command.split())


def edit_tensors(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    metadata = Checkpoint(folder).shards.metadata[path]
    change(tensors)
    save_file({name: t.clone() for name, t in tensors.items()}, path, metadata)


@pytest.mark.parametrize("differs", [False, True])
def test_a_checkpoint_may_store_what_follows_from_the_rest(differs, tmp_path, file):
    folder = saved(tiny("Qwen3"), tmp_path / "packed")
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    edit_tensors(folder, lambda t: t.update(spare | {"lm_head.weight": t["model.embed_tokens.weight"] + differs}))
    convert_to_gguf(Checkpoint(folder), file)
    assert ("output.weight" in tensors_of(file)) == differs


def test_a_checkpoint_is_never_held_whole(tmp_path, file):
    source, alive, most = Checkpoint(saved(tiny(), tmp_path / "packed")), weakref.WeakValueDictionary(), []

    def read(name):
        t = alive[len(most)] = Checkpoint.read(source, name)
        most.append(len(alive))
        return t

    source.read = read
    convert_to_gguf(source, file)
    assert len(most) >= len(source.names) > 20 and max(most) <= 2


def test_a_failure_leaves_the_old_file(file, monkeypatch):
    export(tiny(), file, tokenizer=qwen_tokenizer())
    before = file.read_bytes()

    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="No space"):
        export(tiny("Qwen2"), file, tokenizer=qwen_tokenizer())
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == before


def test_warnings(file):
    model, tokenizer = tiny(quantization=MXInferenceConfig(weight="mxfp4", activation="mxfp8")), qwen_tokenizer()
    tokenizer.add_tokens(tokenizers.AddedToken("<mask>", lstrip=True))
    model.generation_config.eos_token_id = [10, 11, 12]
    with pytest.warns(UserWarning) as caught:
        export(model, file, tokenizer=tokenizer)
    assert_expected_inline(
        "\n".join(str(warning.message) for warning in caught),
        """\
llama.cpp will match <mask> without the tokenizer's rules for spaces
GGUF has no room to say that - ends a text
GGUF has no format for activations, so llama.cpp will not round those of model.layers.0.mlp.down_proj.weight, model.layers.0.mlp.gate_proj.weight, model.layers.0.mlp.up_proj.weight and 11 more as this model does; only the weights are written""",
    )


@pytest.fixture
def refusal(file, tmp_path):
    def message(model, path=file, **options):
        with pytest.raises((ValueError, TypeError, ImportError)) as caught:
            if isinstance(model, Checkpoint):
                convert_to_gguf(model, path)
            else:
                export(model, path, **{"layout": "gguf", "tokenizer": qwen_tokenizer()} | options)
        assert not file.parent.exists()
        return str(caught.value).replace(str(tmp_path), "TMP")

    return message


def test_models_that_llama_cpp_would_run_otherwise_are_refused(refusal):
    rope = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    llama3 = rope | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    pruned, extended = tiny(), tiny()
    del pruned.model.layers[1]
    extended.model.layers[0].register_buffer("rotation", torch.eye(4))
    models = [
        tiny_other("GPT2"),
        tiny().model,
        tiny(hidden_act="gelu"),
        tiny(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
        tiny("Qwen2", rope_parameters=llama3),
        tiny("Qwen3", rope_parameters=rope | {"rope_type": "yarn", "beta_fast": 16.0}),
        tiny("Mistral", sliding_window=128),
        tiny("Qwen2", use_sliding_window=True, max_window_layers=1),
        tiny("Qwen2", head_dim=32),
        tiny("Qwen3", attention_bias=True),
        tiny("Qwen3Moe", norm_topk_prob=False),
        tiny("Qwen3Moe", mlp_only_layers=[0]),
        pruned,
        extended,
    ]
    assert_expected_inline(
        "\n".join(map(refusal, models)),
        """\
the gguf layout holds LlamaForCausalLM, MistralForCausalLM, MixtralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM, but not GPT2LMHeadModel; use the layout compressed-tensors or mx_tensor
the gguf layout holds LlamaForCausalLM, MistralForCausalLM, MixtralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM, but not LlamaModel; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's llama has only hidden_act='silu', not 'gelu'; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's llama is written with the rope types default, linear, yarn, llama3, but not dynamic; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's qwen2 is written with the rope types default, linear, yarn, but not llama3; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's qwen3 is not written with the rope parameter beta_fast=16.0; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's llama has no sliding window, and this one's is 128 tokens. It is the same model up to that length, so set its config's max_position_embeddings to 128
the gguf layout cannot hold this model: llama.cpp's qwen2 has no sliding window, and this one's is 5 tokens. It is the same model up to that length, so set its config's max_position_embeddings to 5
the gguf layout cannot hold this model: llama.cpp's qwen2 has only head_dim=hidden_size / num_attention_heads; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's qwen3 has only attention_bias=False, not True; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's qwen3moe has only norm_topk_prob=True, not False; use the layout compressed-tensors or mx_tensor
the gguf layout cannot hold this model: llama.cpp's qwen3moe has only mlp_only_layers=[], not [0]; use the layout compressed-tensors or mx_tensor
the model's config gives it a model.layers.1.self_attn.q_proj.weight of shape (128, 64), which it lacks, and llama.cpp goes by the config; correct that, or use the layout mx_tensor
the gguf layout has no place for model.layers.0.rotation, which a plain LlamaForCausalLM lacks; remove what the model does not need, or use the layout mx_tensor""",
    )


def test_a_window_that_never_slides_is_no_obstacle(file):
    for model in (tiny("Mistral", sliding_window=256), tiny("Qwen2", use_sliding_window=True, max_window_layers=2)):
        export(model, file, tokenizer=qwen_tokenizer())
        assert "blk.1.attn_q.weight" in tensors_of(file)


def with_head(weight):
    model = tiny()
    model.lm_head.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


def test_weights_that_have_no_type_are_refused(refusal):
    head = torch.randn(VOCABULARY, 64)
    holed = head.index_fill(0, torch.tensor(3), torch.nan)
    models = [
        *(tiny(quantization=name) for name in ("mxfp6", "mxfp8", None)),
        tiny(quantization=MXInferenceConfig(weight="mxfp4", block_size=16)),
        tiny(intermediate_size=80),
        *map(with_head, (to_mx(head, "mxfp4", axis=0), to_mx(holed, "mxfp4"), to_mx(head * 1e-9, "mxint8"))),
        *map(with_head, (holed, head.double() / 3, head.to(torch.float8_e4m3fn))),
        *(tiny(family, quantization=NVFP4) for family in ("Qwen2", "Llama")),
        tiny(quantization={"model.embed_tokens": NVFP4}),
        tiny("Mistral", quantization=NVFP4, intermediate_size=96),
        with_head(torch.cat([to_mx(half, "nvfp4") for half in head.chunk(2)])),
        tiny(quantization=MXInferenceConfig(weight="mxfp4", hadamard=32)),
    ]
    assert_expected_inline(
        "\n".join(map(refusal, models)),
        """\
the gguf layout cannot hold model.layers.0.self_attn.q_proj.weight: it has no mxfp6_e2m3, only mxfp4, nvfp4, mxint8. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
the gguf layout cannot hold model.layers.0.self_attn.q_proj.weight: it has no mxfp8_e4m3, only mxfp4, nvfp4, mxint8. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
this model has no packed weights; call quantize_ first
the gguf layout cannot hold model.layers.0.self_attn.q_proj.weight: it has mxfp4 only in blocks of 32 along the input features. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
the gguf layout cannot hold model.layers.0.mlp.down_proj.weight: its 80 input features are not a multiple of 32. Leave it dense
the gguf layout cannot hold lm_head.weight: it has mxfp4 only in blocks of 32 along the input features. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
the gguf layout cannot hold lm_head.weight: a block's scale is NaN or negative, which llama.cpp would misread. Repair the weight, and quantize again
the gguf layout cannot hold lm_head.weight: it stores mxint8 as Q8_0, and one of the scales is outside the range of float16. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
the gguf layout cannot hold lm_head.weight: it holds NaN or Inf. Repair the weight
the gguf layout cannot hold lm_head.weight: llama.cpp runs no float64. Cast the model to float32
the gguf layout cannot hold lm_head.weight: it is torch.float8_e4m3fn, without scales. Quantize it to mxfp4 in blocks of 32, leave it dense, or use the layout mx_tensor
the gguf layout cannot hold model.layers.0.self_attn.q_proj.weight: llama.cpp does not rightly apply nvfp4's tensor scale in a Qwen2ForCausalLM. Quantize it to mxfp4, or leave it dense
the gguf layout cannot hold model.layers.0.mlp.gate_proj.weight: llama.cpp does not rightly apply nvfp4's tensor scale of an MLP with biases. Quantize it to mxfp4, or leave it dense
the gguf layout cannot hold model.embed_tokens.weight: llama.cpp does not rightly apply nvfp4's tensor scale of an embedding or a router. Quantize it to mxfp4, or leave it dense
the gguf layout cannot hold model.layers.0.mlp.down_proj.weight: its 96 input features are not a multiple of 64. Leave it dense
the gguf layout cannot hold lm_head.weight: it has one tensor scale for a matrix, but these rows differ. Quantize the whole weight at once
the gguf layout cannot hold model.layers.0.self_attn.q_proj.weight: it has no rotations. Leave hadamard out, or use the layout mx_tensor""",
    )


def test_tokenizers_that_llama_cpp_lacks_are_refused(refusal, tmp_path):
    steps, model = tokenizers.pre_tokenizers, tiny()
    lowering, large, framing = qwen_tokenizer(), qwen_tokenizer(), qwen_tokenizer()
    lowering.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    lowering.backend_tokenizer.pre_tokenizer = steps.ByteLevel(False)
    large.add_tokens([f"<{n}>" for n in range(VOCABULARY - len(large) + 1)][::-1])
    framing.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("! $A", None, [("!", 0)])
    splitting = llama2_tokenizer()
    splitting.backend_tokenizer.pre_tokenizer = steps.Metaspace(split=True)
    (tmp_path / "empty").mkdir()
    model.config.save_pretrained(tmp_path / "empty")
    given = [byte_level_tokenizer(steps.Whitespace()), lowering, splitting, large, framing]
    given += [transformers.BertTokenizer(), transformers.ByT5Tokenizer(), transformers.LlamaTokenizer(), 3, None]
    assert_expected_inline(
        "\n".join(refusal(model, tokenizer=tokenizer) for tokenizer in given),
        """\
the gguf layout does not know the pre-tokenizer [{"type": "Whitespace"}], so llama.cpp would cut text into other tokens. It knows those of SentencePiece, gpt-2, smollm, qwen2, llama-bpe, smaug-bpe, tekken; use another layout
the gguf layout does not know the pre-tokenizer [{"type": "Lowercase"}, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true}], so llama.cpp would cut text into other tokens. It knows those of SentencePiece, gpt-2, smollm, qwen2, llama-bpe, smaug-bpe, tekken; use another layout
the gguf layout does not know the pre-tokenizer [{"type": "Metaspace", "replacement": "\\u2581", "prepend_scheme": "always", "split": true}], so llama.cpp would cut text into other tokens. It knows those of SentencePiece, gpt-2, smollm, qwen2, llama-bpe, smaug-bpe, tekken; use another layout
the model has 448 tokens, and none for the tokenizer's <0>; give its own tokenizer, or call resize_token_embeddings before quantize_
llama.cpp adds only bos and eos to a text, but the tokenizer makes ['!', 'a'] of 'a'; correct its bos_token and eos_token
the gguf layout holds plain BPE tokenizers, not WordPiece; use another layout
the gguf layout cannot hold a ByT5Tokenizer; give a BPE tokenizer that has a tokenizer.json
llama.cpp needs a token for each byte, and the tokenizer lacks <0x00>, <0x01>, <0x02> and 253 more
tokenizer must be one of transformers', a folder or a name, not int
a GGUF file holds the tokenizer, and this model was not loaded from a folder; give tokenizer=""",
    )
    model.name_or_path = str(tmp_path / "empty")
    assert "give tokenizer=" in refusal(model, tokenizer=None)


def test_other_mistakes_are_refused(refusal, tmp_path, monkeypatch):
    model = tiny()
    messages = [refusal(model, tmp_path / "model.safetensors"), refusal(model, layout="mx_tensor")]
    messages.append(refusal(torch.nn.Linear(32, 32)))
    with pytest.raises(ValueError, match=r"unknown layout 'ggml'; use one of .*, gguf$"):
        export(model, tmp_path / "out", "ggml")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_expected_inline(
        "\n".join([*messages, refusal(model)]),
        """\
the gguf layout is one file; give a name that ends in .gguf and is no folder's, not TMP/model.safetensors
only the layout gguf holds a tokenizer; for mx_tensor, call its save_pretrained afterwards
export takes a transformers model, not Linear; for any module, use save
the layout gguf needs the package gguf: pip install 'mx_tensor[gguf]'""",
    )


def test_adapters_are_refused(refusal):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"]))
    assert_expected_inline(
        refusal(model), """an export cannot hold adapters; merge them, call quantize_ again, and export that"""
    )


def test_checkpoints_that_would_lose_something_are_refused(refusal, tmp_path):
    folders = [saved(tiny("Mixtral"), tmp_path / name) for name in ("extra", "short", "adapted")]
    edit_tensors(folders[0], lambda tensors: tensors.update({"model.draft.weight": torch.ones(4)}))
    edit_config(folders[1], num_hidden_layers=3)
    (folders[2] / "adapter_config.json").write_text("{}")
    tiny(quantization=None).save_pretrained(tmp_path / "dense")
    sources = [*map(Checkpoint, [*folders, tmp_path / "dense", folders[0] / "model.safetensors"])]
    mixed = Checkpoint(saved(tiny("Mixtral"), tmp_path / "mixed"))
    read = mixed.read
    mixed.read = lambda name: read(name).dequantize() if ".experts.2." in name else read(name)
    assert_expected_inline(
        "\n".join(map(refusal, [*sources, mixed])),
        """\
the gguf layout has no place for model.draft.weight, which a plain MixtralForCausalLM lacks; remove what the model does not need, or use the layout mx_tensor
TMP/short lacks model.layers.2.block_sparse_moe.experts.0.w1.weight, model.layers.2.block_sparse_moe.experts.0.w2.weight, model.layers.2.block_sparse_moe.experts.0.w3.weight and 16 more, which MixtralForCausalLM needs; fetch or save it again, or correct its config.json
TMP/adapted also holds an adapter, which GGUF would lose; merge it, or move it away
TMP/dense has no packed weights; quantize it first
TMP/extra/model.safetensors is a file; give the model's folder, with its config.json and its tokenizer
the gguf layout has one type for a layer's experts, but model.layers.0.block_sparse_moe.experts.0.w1.weight, model.layers.0.block_sparse_moe.experts.1.w1.weight, model.layers.0.block_sparse_moe.experts.2.w1.weight and 1 more differ; quantize them alike, or use the layout mx_tensor""",
    )
