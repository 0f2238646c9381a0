import copy
import math

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny
from torch import nn

from mx_tensor import MXInferenceConfig, compare, quantize_


class Gives(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_values_worked_out_on_paper():
    x = torch.tensor([[0.0, 0, -math.inf]])
    model, reference = Gives(lambda x: {"logits": x + torch.tensor([math.log(3), 0, 0])}), Gives(lambda x: x)
    assert compare(model, reference, [x]).value == pytest.approx(math.log(4 / 3) / 2)
    assert_expected_inline(
        str(compare(Gives(lambda x: model(x)["logits"]), reference, [x], logits=True)),
        """KL 0.1438 nats a prediction, on 1 predictions""",
    )
    model, reference = Gives(lambda x: (x + 1, x.sum(), x.long())), Gives(lambda x: (x, x.mean(), x.long()))
    assert_expected_inline(
        str(compare(model, reference, [torch.full([2], 3.0), torch.full([2], 4.0)])),
        """Relative error 0.2828, on 4 values""",
    )
    assert compare(model, reference, [torch.full([2], 3.0), torch.full([2], 4.0)]).value == pytest.approx(2 / 50**0.5)


def test_padding_and_dropout_do_not_count_and_nothing_changes(device):
    reference, ids = tiny("Bert").float().train(), torch.randint(96, (2, 7))
    quantize_(model := copy.deepcopy(reference).to(device), MXInferenceConfig(weight="mxfp4"))
    got = compare(model, reference, [{"input_ids": ids, "attention_mask": torch.arange(7) < torch.tensor([[7], [3]])}])
    assert model.training and reference.training
    p, q = (
        torch.distributions.Categorical(
            logits=torch.cat([m(x.to(m.device)).logits[0] for x in (ids[:1], ids[1:, :3])]).cpu().double()
        )
        for m in (reference.eval(), model.eval())
    )
    want = torch.distributions.kl_divergence(p, q).mean().item()
    assert (got.measure, got.value, got.count) == ("KL", pytest.approx(want, rel=1e-2), 10)


def test_the_dtypes_may_differ():
    reference, x = nn.Linear(32, 8), torch.randn(4, 32)
    model = copy.deepcopy(reference).bfloat16()
    want = (model(x.bfloat16()) - reference(x)).norm() / reference(x).norm()
    assert compare(model, reference, [x]).value == pytest.approx(want.item(), rel=1e-5)


def test_both_draw_the_same_noise():
    models = [Gives(lambda x: x + torch.randn_like(x)) for _ in range(2)]
    assert compare(*models, [torch.ones(4)]).value == 0


def test_refusals():
    same, messages = nn.Identity(), []
    for model, options in [
        (same, {}),
        (torch.ones(2), {}),
        (Gives(lambda x: x[:, :2]), {}),
        (Gives(torch.argmax), {}),
        (Gives(lambda x: x / 0), {}),
        (Gives(lambda x: (x, x)), {"logits": True}),
    ]:
        with pytest.raises((TypeError, ValueError)) as error:
            compare(model, same, [torch.ones(2, 3)], **options)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
the model is its own reference; quantize_ works in place, so copy.deepcopy it beforehand
compare takes nn.Modules, not Tensor; of a pipeline, pass a component
the model's outputs have the rows and columns [(2, 2)], and the reference's [(2, 3)]; give the model that was quantized
this model gives no floating-point tensor; pass the part that gives scores, before argmax
the model's output holds NaN or Inf; check the inputs, and its dtype
logits=True needs a model that gives one tensor, with two classes or more; leave it out""",
    )
