import copy

import pytest
import torch
from torch import nn

from mx_tensor import MXInferenceConfig, MXTensor, quantize_


def layers():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))


@pytest.fixture(params=[False, True])
def swapping(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_assigned_weights_are_frozen(keep_vars, swapping):
    quantize_(source := layers(), MXInferenceConfig())
    model = layers().to("meta")
    model.load_state_dict(source.state_dict(keep_vars=keep_vars), assign=True)
    assert isinstance(model[1].weight, MXTensor) and isinstance(model[1].weight, nn.Parameter)
    for each in (model, source):
        assert [name for name, p in each.named_parameters() if not p.requires_grad] == ["1.weight"]
    before = model[1].bias.clone()
    model(torch.randn(32)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(model[1].bias, before - 1)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("thaw", [lambda m: m.requires_grad_(), lambda m: setattr(m[1].weight, "requires_grad", True)])
def test_a_step_over_packed_weights_is_refused_before_it_changes_anything(thaw, optimizer):
    quantize_(model := layers(), MXInferenceConfig())
    thaw(model)
    before = copy.deepcopy(model.state_dict())
    model(torch.randn(32)).sum().backward()
    with pytest.raises(RuntimeError, match=r"cannot change packed weights.*LoRA.*MXQATConfig"):
        optimizer(model.parameters(), 1).step()
    assert all(torch.equal(t, before[name]) for name, t in model.state_dict().items())
