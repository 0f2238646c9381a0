"""mx-tensor chat."""

import io
import re

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny, transformers

import mx_tensor
from mx_tensor.cli import main
from mx_tensor.cli.terminal import write

WORDS = ["system", "user", "assistant", *(f"w{n}" for n in range(92)), "?"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Writes a packed model whose words are its tokens. Gives its greedy continuation of a text, without a cache."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def save(template=TEMPLATE, end=None, activation=None, dtype=torch.float32, **changes):
        torch.manual_seed(0)
        model = tiny("Llama", initializer_range=0.2, eos_token_id=None, **changes).to(dtype)
        mx_tensor.quantize_(model, mx_tensor.MXInferenceConfig(weight="mxfp4", activation=activation))
        model.save_pretrained("model")
        fields = {"tokenizer_object": words, "chat_template": template, "eos_token": end}
        transformers.PreTrainedTokenizerFast(**fields).save_pretrained("model")
        model = mx_tensor.from_pretrained("model")

        def continued(text, count):
            ids = [WORDS.index(word) for word in text.split()]
            for _ in range(count):
                ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
            return " ".join(WORDS[n] for n in ids[-count:])

        return continued

    return save


def chat(capsys, *options):
    capsys.readouterr()
    main(["chat", "model", "--device", "cpu", "--max-new-tokens", "5", *options])
    out, err = capsys.readouterr()
    return out.splitlines(), re.sub(r"\d+\.\d+", "N", err)


def test_a_conversation_remembers_its_turns(saved, capsys, monkeypatch):
    continued = saved()
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\r\n\nw3\n"))
    first = continued(start := "system w9 user w1 w2 assistant", 5)
    out, err = chat(capsys, "--system", "w9")
    assert out == [first, continued(f"{start} {first} user w3 assistant", 5)]
    assert err == "[5 tokens, the first after N s, then N tokens/s; cut short at the limit]\n" * 2


def test_chat_answers_as_the_optimized_model_does(saved, capsys, device):
    saved(dtype=torch.bfloat16)
    report = mx_tensor.optimize_for_generation_(model := mx_tensor.from_pretrained("model").to(device))
    assert device == "cpu" or report.done
    ids = model.generate(torch.tensor([[1, 4, 2]], device=device), max_new_tokens=5)[0, 3:]
    out, err = chat(capsys, "--prompt", "w1", "--device", device)
    assert out == [" ".join(WORDS[n] for n in ids)]
    assert err == "[5 tokens, the first after N s, then N tokens/s; cut short at the limit]\n"


def test_an_answer_is_streamed_and_ends_with_the_tokenizers_end(saved, capsys, monkeypatch):
    words = saved()("user w1 assistant", 5).split()
    saved(end=words[3])
    pieces = []
    monkeypatch.setattr("mx_tensor.cli.chat.write", pieces.append)
    assert chat(capsys, "--prompt", "w1")[1] == "[4 tokens, the first after N s, then N tokens/s]\n"
    assert [piece.strip() for piece in pieces if piece.strip()] == words[:3]


def test_old_turns_make_room(saved, capsys, monkeypatch):
    continued = saved(max_position_embeddings=12)
    monkeypatch.setattr("sys.stdin", io.StringIO("w1\nw2\n"))
    out, err = chat(capsys)
    assert out == [continued(f"user {word} assistant", 5) for word in ("w1", "w2")] and "forgets the oldest" in err


def test_at_a_terminal_it_outlasts_ctrl_c_and_a_long_prompt(saved, capsys, monkeypatch):
    continued, stops = saved(max_position_embeddings=24), [KeyboardInterrupt]

    def write_or_stop(text):
        if stops:
            raise stops.pop()
        write(text)

    monkeypatch.setattr("sys.stdin", io.StringIO("w1\n" + "w2 " * 30 + "\nw3\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("mx_tensor.cli.chat.write", write_or_stop)
    out, err = chat(capsys)
    begun = f"user w1 assistant {continued('user w1 assistant', 1)}"
    assert out[0] == "> > > " + continued(f"{begun} user w3 assistant", 5)
    assert_expected_inline(
        err,
        """\
Ctrl-C stops an answer, and Ctrl-D ends the conversation.

[stopped]

[the prompt has 32 tokens, and the model takes 24; shorten it]
[5 tokens, the first after N s, then N tokens/s; cut short at the limit]
""",
    )


def test_a_model_without_a_template_continues_the_text(saved, capsys):
    continued = saved(template=None)
    out, err = chat(capsys, "--prompt", "w1 w2")
    assert out == [continued("w1 w2", 5)] and "no chat template" in err
    tiny("Bert").save_pretrained("encoder")
    messages = []
    for arguments in (["model", "--prompt", " "], ["model", "--system", "w1"], ["encoder"]):
        with pytest.raises(SystemExit) as error:
            main(["chat", *arguments])
        messages.append(error.value.code)
    assert_expected_inline(
        "\n".join(messages),
        """\
mx-tensor: error: --prompt is empty; give some text, or leave it out for a conversation
mx-tensor: error: model has no chat template, so it takes no --system; leave that out
mx-tensor: error: BertForMaskedLM does not predict the next token; give a causal language model""",
    )


def test_an_answer_cannot_steer_the_terminal(capsys):
    write("a\x1b[2J\r\tb\n\u00a0é")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\tb\n\u00a0é"
