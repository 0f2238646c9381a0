import json
import re
import tracemalloc

import pytest
from expecttest import assert_expected_inline

from mx_tensor.common.text import Text, read_text

ROWS = [{"id": {"text": "no"}, "text": "é 😀\nand so on"}, {"text": " "}, {"score": float("nan"), "text": "The end"}]
LINES = "\n".join(map(json.dumps, ROWS))
FILES = {
    "a.jsonl": LINES,
    "blank lines.JSONL": "\n" + LINES.replace("\n", "\n\n") + "\n",
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "array": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "strings": json.dumps([row["text"] for row in ROWS]),
}


@pytest.mark.parametrize("name", FILES)
def test_records_are_read_as_people_save_them(name, tmp_path):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
        assert read_text(tmp_path / name) == "é 😀\nand so on\n\nThe end"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prose.json", "Once upon a time"),
        ("notes", "[1] A reference.\n[2] Another."),
        ("quoted", '["Hello," she said] and left.'),
        ("front matter", '{"title": "A tale"}\nOnce upon a time'),
        ("code", '{"a": f(x)} is a dict. ' * 5000),
    ],
    ids=lambda value: value[:12],
)
def test_prose_that_starts_like_records_is_prose(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-16")
    assert read_text(tmp_path / name) == text


def test_careless_records_are_not_taken_for_prose(tmp_path):
    (tmp_path / "tab").write_text('{"text": "a\traw tab"}\n{"text": "b"}\n')
    assert read_text(tmp_path / "tab") == "a\traw tab\n\nb"
    (tmp_path / "empty").write_text('{}\n{"text": "b"}\n')
    with pytest.raises(ValueError, match=r"line 1 .* no field at all"):
        Text(tmp_path / "empty")


def test_a_record_may_be_longer_than_the_pieces_that_are_read(tmp_path):
    (tmp_path / "long").write_text(json.dumps({"text": "é😀" * 30_000}))
    assert read_text(tmp_path / "long") == "é😀" * 30_000


@pytest.mark.parametrize(("opening", "separator"), [("", "\n"), ("[", ",")])
def test_only_what_is_used_is_read(opening, separator, tmp_path):
    with open(path := tmp_path / "long.json", "w") as file:
        file.write(opening + ('{"text": "word"}' + separator) * 10_000)
        file.truncate(2**31)
    Text(path)  # Its imports do not count.
    tracemalloc.start()
    text = Text(path)
    assert text.start(8) == text.start(600)[:8] == "word\n\nwo" and tracemalloc.get_traced_memory()[1] < 2**21
    tracemalloc.stop()
    with pytest.raises(ValueError, match=r"^\S+ is not text: it has NUL"):
        text.start(10**6)


def test_a_chat_keeps_its_tools_and_comes_before_a_text(tmp_path):
    chat = [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]
    rows = [{"text": "a", "messages": None}, {"text": "b", "messages": chat, "tools": ["f"]}, {"text": "c"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    text = Text(tmp_path / "a.json").start(99, lambda chat: f"<{chat.tools} {chat.messages[0]['tool_calls']}>")
    assert text == "a\n\n<['f'] [{'name': 'f'}]>c"


def test_a_bad_record_is_named_by_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good, messages = '{"text": "a"}', []
    bad = [
        *('{"text": "a"', '{"text": "a', "oops", "3", '{"text": "\\ud83d"}', '{"text": null}', '{"text": ["a"]}'),
        *('{"prompt": "a", "answer": "b"}', '{"messages": "Hi"}', '{"messages": []}', '{"messages": [{"from": "a"}]}'),
        '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
    ]
    for text in [
        *(f"{good}\n\n{line}\n{good}\n" for line in bad),
        f"My data\n{good}",
        json.dumps([{"text": "a"}, {"body": "b"}], indent=2),
        f"[\n{good},\n{good}\n",
        "[]",
    ]:
        (tmp_path / "a.json").write_text(text)
        with pytest.raises(ValueError) as error:
            read_text("a.json")
        messages.append(re.sub(r"JSON \(.+\);", "JSON (the parser's words);", str(error.value)))
    assert_expected_inline(
        "\n".join(messages),
        """\
record 2, at line 3 of a.json, is not valid JSON (the parser's words); correct or remove it
record 2, at line 3 of a.json, is not valid JSON (the parser's words); correct or remove it
line 3 of a.json is not valid JSON (the parser's words); correct or remove it
record 2, at line 3 of a.json, is a number; give an object with "text" or "messages"
record 2, at line 3 of a.json, is not valid JSON (the parser's words); correct or remove it
record 2, at line 3 of a.json, has null as its "text"; give each record one string
record 2, at line 3 of a.json, has a list as its "text"; give each record one string
record 2, at line 3 of a.json, has no "text" or "messages", but only prompt, answer; give each record one of the two
record 2, at line 3 of a.json, has a string as its "messages"; give a list such as [{"role": "user", "content": "Hello"}]
record 2, at line 3 of a.json, has nothing as its "messages"; give a list such as [{"role": "user", "content": "Hello"}]
record 2, at line 3 of a.json, has no "role" in message 1; give a list such as [{"role": "user", "content": "Hello"}]
record 2, at line 3 of a.json, has a "content" that is not text in message 1; give a list such as [{"role": "user", "content": "Hello"}]
line 1 of a.json is not valid JSON (the parser's words); correct or remove it
record 2, at line 5 of a.json, has no "text" or "messages", but only body; give each record one of the two
line 4 of a.json is not valid JSON (the parser's words); correct or remove it
a.json has no text; give a file with some""",
    )
