"""Generation's joined layers, with rotations that are alike and that are not."""

from tiny_decoders import assert_as_ordinary, prompt, tiny_decoder

from mx_tensor import MXInferenceConfig, optimize_for_generation_


def test_joined_layers_keep_their_rotations(graph_device):
    configs = {"*.up_proj": MXInferenceConfig(hadamard=64), "*": MXInferenceConfig(hadamard=32)}
    model = tiny_decoder("Llama", graph_device, quantization=configs, num_hidden_layers=1)
    assert_as_ordinary(model, optimize_for_generation_(model), prompt(model), max_new_tokens=2)
