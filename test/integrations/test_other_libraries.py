"""Each library's own way to save, and then its own way to load."""

import copy
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, load_model, save, save_file, save_model
from tiny_models import output, tiny
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, quantize_, to_mx

accelerate, hub = pytest.importorskip("accelerate"), pytest.importorskip("huggingface_hub")
W4A8 = MXInferenceConfig(weight="mxfp4", activation="mxfp8")
X = torch.linspace(-3, 3, 3 * 40).view(3, 40)


class Net(nn.Module, hub.PyTorchModelHubMixin):
    def __init__(self, tied=True):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(40, 40) for _ in range(3))
        if tied:
            self.third.weight = self.first.weight

    def forward(self, x):
        return self.third(self.second(self.first(x)))


def packed_net(**options):
    quantize_(model := Net(**options), W4A8)
    return model


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name, t in want.items():
        assert isinstance(got[name], MXTensor) == isinstance(t, MXTensor) and torch.equal(got[name], t), name
        if isinstance(t, MXTensor):
            assert repr(got[name]) == repr(t), name


def assert_loaded(got, want):
    assert_same_tensors(got.state_dict(), want.state_dict())
    weights = [p for p in got.parameters() if isinstance(p, MXTensor)]
    assert weights and not any(p.requires_grad for p in weights)
    assert len(list(got.parameters())) == len(list(want.parameters()))


def raw(file):
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.offset_keys()}, opened.metadata()


def test_load_file_gives_what_save_file_was_given(device, tmp_path):
    t = to_mx(torch.randn(6, 70, device=device), "mxfp6")
    tensors = {"t": t, "tie": t, "rows": t[2:4], "turned": t.T, "none": t[:0], "plain": torch.ones(2, device=device)}
    tensors["down"] = to_mx(torch.randn(3, 64, 2, device=device).half(), "mxint8", axis=1, block_size=16)
    given, metadata = tensors | {"cut": t[:, 5:40]}, {"note": "mine"}
    save_file(tensors=given, filename=(file := tmp_path / "t.safetensors"), metadata=metadata)
    assert given["t"] is t and len(given) == 8 and metadata == {"note": "mine"} and raw(file)[1]["note"] == "mine"
    want = tensors | {"cut": t.dequantize()[:, 5:40]}
    assert_same_tensors(load_file(file, device=device), want)
    assert_same_tensors({name: t.to(device) for name, t in load(save(given)).items()}, want)


def test_the_file_is_in_our_layout(tmp_path):
    save_file((model := packed_net(tied=False)).state_dict(), file := tmp_path / "theirs")
    mx_tensor.save(model, tmp_path / "ours")
    (theirs, metadata), (ours, our_metadata) = raw(file), raw(tmp_path / "ours")
    assert_same_tensors(theirs, ours)
    assert json.loads(metadata["mx_tensor"]) == json.loads(our_metadata["mx_tensor"])
    assert_same_tensors(load_file(tmp_path / "ours"), ours)
    mx_tensor.load(loaded := Net(tied=False), file)
    assert_loaded(loaded, model)


def test_a_saved_file_still_loads():
    (t,) = load_file(Path(__file__).parents[1] / "fixtures/save_file_v1.safetensors").values()
    assert t.format == "mxfp4" and t.tolist() == [[0.5, -1, 6, 0], [8, 12, -48, 4]]


def test_calls_without_packed_tensors_are_unchanged(tmp_path):
    tensors = {"a": torch.ones(2), "a.scale": torch.ones(1, dtype=torch.uint8)}
    assert save(tensors) == inspect.unwrap(save)(tensors)
    assert list(inspect.signature(save_file).parameters)[:3] == ["tensors", "filename", "metadata"]
    save_file(tensors, file := tmp_path / "plain")
    assert raw(file)[1] is None
    assert_same_tensors(load_file(file), tensors)
    with pytest.raises(RuntimeError, match="share memory"):
        save({"a": tensors["a"], "b": tensors["a"]})
    with pytest.raises(ValueError, match="Expected a dict"):
        save([tensors["a"]])


def test_metadata_that_is_copied_from_another_file(tmp_path):
    t, other = to_mx(torch.randn(2, 32), "mxfp8"), to_mx(torch.randn(2, 32), "mxfp8_e5m2")
    save_file({"t": t}, file := tmp_path / "t")
    parts, metadata = raw(file)
    for given, want in [
        ({"t": other},) * 2,
        ({"t": t.dequantize()},) * 2,
        (parts | {"u": other}, {"t": t, "u": other}),
    ]:
        assert_same_tensors(load(save(given, metadata)), want)
    assert b"mx_tensor" not in save({"t": t.dequantize()}, metadata)


def test_clashing_names_and_damaged_files_are_refused(tmp_path):
    t = to_mx(torch.ones(32), "mxfp4")
    with pytest.raises(ValueError, match=r"the scales of t are stored as t\.scale; rename"):
        save_file({"t": t, "t.scale": torch.ones(1)}, tmp_path / "t")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="format version 7"):
        load(save({"t": t}).replace(b'version\\": 1', b'version\\": 7'))


def test_storages_tell_ties_and_have_no_data():
    t = to_mx(torch.randn(4, 32), "mxfp8")
    halves = [MXTensor.from_parts(t.qdata[rows], t.scale[rows], "mxfp8") for rows in (slice(2), slice(2, 4))]
    tied, apart = [t, t.detach(), t.T, t[1:], t[:, 5:]], [t.clone(), *halves]
    assert len({each.untyped_storage().data_ptr() for each in tied}) == 1
    assert len({each.untyped_storage().data_ptr() for each in apart}) == 3
    with pytest.raises(RuntimeError):
        t.untyped_storage().clone()


@pytest.mark.parametrize("config", [None, W4A8, MXInferenceConfig(weight="mxfp8")])
def test_load_model_packs_as_the_file_says(config, tmp_path):
    save_model(model := packed_net(), file := tmp_path / "model")
    loaded = Net()
    if config:
        quantize_(loaded, config)
    load_model(loaded, file)
    assert_loaded(loaded, model)
    mx_tensor.load(other := Net(), file)
    assert_loaded(other, model)
    dequantize_(loaded)
    assert all(p.requires_grad for p in loaded.parameters())


def test_the_hubs_mixin_twice(tmp_path):
    loaded = model = packed_net()
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder)
        assert_loaded(loaded := Net.from_pretrained(str(folder)), model)
    assert torch.equal(loaded(X), model(X))


@pytest.mark.parametrize("max_shard_size", [1500, "1GB"])
def test_the_hubs_functions(max_shard_size, tmp_path):
    hub.save_torch_model(model := packed_net(), tmp_path, max_shard_size=max_shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (max_shard_size == 1500)
    hub.load_torch_model(loaded := packed_net(), tmp_path, strict=False)
    assert_loaded(loaded, model)
    mx_tensor.load(loaded := Net(), tmp_path)
    assert_loaded(loaded, model)
    with pytest.warns(UserWarning, match="will not cast its activations"):
        hub.load_torch_model(Net(), tmp_path, strict=False)


def test_accelerates_state(tmp_path):
    def step(model, optimizer):
        model(X).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    runs = []
    for is_resumed in (False, True):
        accelerator, model = accelerate.Accelerator(cpu=True), packed_net()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
        if is_resumed:
            accelerator.load_state(tmp_path)
        else:
            step(model, optimizer)
            accelerator.save_state(tmp_path)
        step(model, optimizer)
        runs.append(model)
    assert_loaded(*runs)


@pytest.mark.parametrize(
    ("max_shard_size", "device_map"),
    [(1500, None), (1500, {"": "cpu"}), ("1GB", {"first": "cpu", "second": "cpu:0", "third": "cpu"})],
)
def test_accelerates_checkpoints(max_shard_size, device_map, tmp_path):
    accelerate.Accelerator(cpu=True).save_model(model := packed_net(tied=False), tmp_path, max_shard_size)
    loaded = packed_net(tied=False) if device_map is None else Net(tied=False).to("meta")
    accelerate.load_checkpoint_in_model(loaded, str(tmp_path), device_map)
    assert_loaded(loaded, model)
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        accelerate.load_checkpoint_in_model(Net(), str(tmp_path), {"": "disk"}, offload_folder=tmp_path / "disk")


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|Could not find a config)")
@pytest.mark.parametrize("tied", [False, True])
def test_peft_with_a_packed_head(tied, tmp_path):
    peft = pytest.importorskip("peft")
    quantize_(base := tiny("Llama", tie_word_embeddings=tied), W4A8, lambda module, name: True)
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    (model := peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(tmp_path)
    assert any(isinstance(t, MXTensor) for t in load_file(tmp_path / "adapter_model.safetensors").values())
    assert torch.equal(output(peft.PeftModel.from_pretrained(base, tmp_path)), output(model))


@pytest.mark.parametrize(
    ("saving", "loading"), [({}, {}), ({"max_shard_size": "9KB"}, {}), ({}, {"disable_mmap": True})]
)
def test_diffusers(saving, loading, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=4, num_embeds_ada_norm=4).eval()
    dense = model.get_memory_footprint()
    quantize_(model, W4A8)
    packed = [p for p in model.parameters() if isinstance(p, MXTensor)]
    assert dense - model.get_memory_footprint() == sum(4 * p.numel() - p.qdata.nbytes - p.scale.nbytes for p in packed)
    model.save_pretrained(tmp_path, **saving)
    assert_loaded(loaded := type(model).from_pretrained(tmp_path, **loading), model)
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([1]), torch.tensor([2])
    assert torch.equal(loaded(*inputs).sample, model(*inputs).sample)


def test_sentence_transformers(tmp_path):
    st, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "bert")
    parts = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32), modules.Dense(32, 32)]
    quantize_(model := st.SentenceTransformer(modules=parts, device="cpu"), W4A8)
    assert isinstance(model[2].linear.weight, MXTensor)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_loaded(loaded := st.SentenceTransformer(str(tmp_path / "saved"), device="cpu"), model)
    assert (loaded.encode("a b a") == model.encode("a b a")).all()


def test_names_bound_before_the_import_work_and_a_library_that_does_not_fit_still_imports(tmp_path):
    (tmp_path / "peft.py").write_text("__version__ = '99'")
    script = """
import sys, torch
from safetensors.torch import load, save
import mx_tensor
print(load(save({"t": mx_tensor.to_mx(torch.ones(32), "mxfp4")}))["t"].format.value)
sys.path.insert(0, sys.argv[1])
import peft
optimizer = sys.modules["torch.optim.optimizer"]
print(peft.__version__, len(optimizer._global_optimizer_pre_hooks))
"""
    root = Path(mx_tensor.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, capture_output=True, text=True)
    assert result.stdout.split() == ["mxfp4", "99", "0"], result.stderr
    assert "could not set up its support for peft" in result.stderr
