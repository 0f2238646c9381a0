"""mx-tensor chat."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..integrations.lazy import module_needing_transformers
from .options import at_least, device_of, open_checkpoint
from .terminal import write

_MOST_TOKENS = 512


def add_chat(commands: Any) -> None:
    chat = commands.add_parser("chat", help="talk to a language model, and see its tokens a second")
    chat.set_defaults(run=_chat)
    chat.add_argument("source", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    chat.add_argument("--prompt", metavar="TEXT", help="answer this and stop; left out, each line of input is a turn")
    chat.add_argument("--system", metavar="TEXT", help="the system message; left out, the chat template's own")
    chat.add_argument(
        "--max-new-tokens", type=at_least(1), default=_MOST_TOKENS, metavar="N", help=f"left out, {_MOST_TOKENS}"
    )
    chat.add_argument("--device", help="where to run the model; left out, a GPU if there is one")


def _chat(options: argparse.Namespace) -> None:
    if options.prompt is not None and not options.prompt.strip():
        raise ValueError("--prompt is empty; give some text, or leave it out for a conversation")
    device, source = device_of(options), open_checkpoint(options.source)
    chat = module_needing_transformers("generation.chat")
    conversation = chat.Conversation(source, device, options.system)
    if device.type != "cpu":
        for line in conversation.report.not_done:
            warnings.warn(line, stacklevel=1)
    is_typed = options.prompt is None and sys.stdin.isatty()
    for text in [options.prompt] if options.prompt is not None else _typed() if is_typed else sys.stdin:
        if not text.strip():
            continue
        try:
            answer = conversation.answer(text.rstrip("\r\n"), options.max_new_tokens, write)
        except (KeyboardInterrupt, chat.PromptError) as error:
            if not is_typed:
                raise
            print(f"\n[{str(error) or 'stopped'}]", file=sys.stderr)
        else:
            write("\n")
            print(f"[{_figures(answer)}]", file=sys.stderr)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # Gives input its editing keys and history.
    print("Ctrl-C stops an answer, and Ctrl-D ends the conversation.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    write("\n")


def _figures(answer: Any) -> str:
    figures = [f"{answer.tokens} token{'s' * (answer.tokens > 1)}, the first after {answer.seconds_to_first:.2f} s"]
    figures += [] if answer.tokens_a_second is None else [f"then {answer.tokens_a_second:.1f} tokens/s"]
    return ", ".join(figures) + "; cut short at the limit" * answer.is_cut_short
