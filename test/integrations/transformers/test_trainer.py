import copy
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny, transformers
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, quantize_

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(pin_memory|Could not find a config|save_embedding_layers)", "ignore:this model's .* packed weights"
)
FP4 = MXInferenceConfig(weight="mxfp4")
TOKENS = torch.arange(4 * 5).view(4, 5)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, input_ids, labels):
        return {"loss": (self.head(self.body(self.embedding(input_ids)))[..., 0] - labels).square().mean()}


def packed(kind):
    torch.manual_seed(0)
    if kind == "module":
        quantize_(model := Regressor(), FP4, lambda module, name: name == "body")
        return model
    # The checkpoints of ViT rename its layers, and those of NomicBert join some.
    model = tiny(kind.removeprefix("LoRA on "), num_hidden_layers=1).float()
    if kind == "NomicBert":
        model.__class__ = type("UsersOwn", (type(model),), {"__module__": type(model).__module__})
    config = {"classifier": None, "*": FP4} if kind == "ViT" else FP4
    quantize_(model, config, (lambda module, name: True) if kind == "LoRA on GPT2" else None)
    if kind == "LoRA on ViT":
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"]))
    if kind == "LoRA on GPT2":
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], task_type="CAUSAL_LM"))
    return model


def trainer_of(model, folder, kind=transformers.Trainer, **settings):
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    if getattr(model, "main_input_name", None) == "pixel_values":
        rows = [{"pixel_values": torch.linspace(-1, n, 768).view(3, 16, 16), "labels": n % 2} for n in range(4)]
    settings = {"max_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True} | settings
    arguments = transformers.TrainingArguments(folder, report_to=[], remove_unused_columns=False, **settings)
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows)


def assert_same_state(got, want):
    assert [type(t) for t in got.values()] == [type(t) for t in want.values()]
    assert MXTensor in map(type, got.values())
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
@pytest.mark.parametrize("kind", ["Llama", "ViT", "NomicBert", "module", "LoRA on ViT", "LoRA on GPT2"])
def test_resuming_and_the_best_model_are_those_of_an_unbroken_run(kind, tmp_path):
    states = []

    class Record(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            states.append(copy.deepcopy(model.state_dict()))

    # By this measure the first step is the best.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch", "greater_is_better": False}
    trainer = trainer_of(packed(kind), tmp_path, save_steps=1, eval_strategy="steps", eval_steps=1, **best)
    trainer.evaluate = lambda *_, **__: {"eval_epoch": trainer.state.epoch}
    trainer.add_callback(Record)
    trainer.train()
    assert any(not torch.equal(states[0][name], t) for name, t in states[1].items())
    assert_same_state(trainer.model.state_dict(), states[0])

    resumed = trainer_of(packed(kind), tmp_path / "resumed", save_strategy="no")
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_state(resumed.model.state_dict(), states[1])


def test_resuming_another_model_is_refused(tmp_path):
    packed("Llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\..* resume with the model that the run began with"):
        trainer_of(tiny("Llama"), tmp_path).train(str(tmp_path))


@pytest.mark.parametrize("load", [None, mx_tensor.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
def test_a_packed_model_without_an_adapter_gets_a_warning(load, tmp_path):
    (model := packed("Llama")).save_pretrained(tmp_path)
    subclass = type("Subclass", (transformers.Trainer,), {})
    with pytest.warns(UserWarning, match="LoRA") as caught:
        trainer_of(load(tmp_path) if load else model, tmp_path, subclass, save_strategy="no").train()
    (message,) = (str(warning.message) for warning in caught if "LoRA" in str(warning.message))
    assert_expected_inline(
        message,
        """this model's 7 packed weights are frozen, and it has no adapter, so Trainer changes only model.embed_tokens.weight, model.layers.0.input_layernorm.weight, model.layers.0.post_attention_layernorm.weight and 1 more. To adapt the packed layers, add LoRA with peft.get_peft_model; or for QAT, call dequantize_ and then quantize_ with an MXQATConfig""",
    )


def test_other_models_and_evaluation_get_none(tmp_path):
    quantize_(qat := Regressor(), MXQATConfig())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LoRA")
        for model in (Regressor(), qat, packed("LoRA on ViT")):
            assert trainer_of(model, tmp_path, save_strategy="no").train().global_step == 2
        assert "eval_loss" in trainer_of(packed("module"), tmp_path).evaluate()
