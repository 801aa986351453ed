"""Reads JSON records of chats or documents, in the shapes that data sets commonly have."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedstride.common.errors import FedstrideError

SUFFIXES = ".json", ".jsonl", ".ndjson"
_OPENING = re.compile(r'[\s\[]*\{\s*"')
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte order marks
_CHATS = "messages", "conversations", "conversation"
_QUESTIONS = "prompt", "instruction", "question", "context", "input"
_ANSWERS = "completion", "response", "output", "answer"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = "system", "developer", "user", "assistant", "tool", "function"


class Record(NamedTuple):
    line: int
    content: str | list[dict[str, Any]]
    """A document, or a chat's messages."""
    tools: Any = None


class BadRecord(FedstrideError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"The record on line {line} of the data cannot be used: {cause}.")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def read_records(text: str) -> list[Record]:
    """Of JSON Lines, or of one JSON array."""
    records = []
    for line, value in _values(text):
        try:
            records.append(Record(line, _content(value), value.get("tools")))
        except ValueError as error:
            raise BadRecord(line, error) from None
    if not records:
        raise FedstrideError("The data holds no JSON record.")
    return records


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on."""
    text, decoder = text.rstrip(), json.JSONDecoder()
    line, start, end = 1, 0, 0
    if text.lstrip().startswith("[") and text.endswith("]"):
        text, end = text[:-1], text.index("[") + 1
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise BadRecord(line, f"it is not JSON ({error.msg}: {where})") from None
        yield line, value


def _content(record: Any) -> str | list[dict[str, Any]]:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    chats, questions, answers = (
        [record[key] for key in keys if record.get(key) not in (None, "", [])]
        for keys in (_CHATS, _QUESTIONS, _ANSWERS)
    )
    if chats:
        messages = _messages(chats[0])
    elif questions and answers:
        messages = _turn("user", questions) + _turn("assistant", answers[:1])
    elif isinstance(record.get("text"), str) and record["text"] and not answers:
        return str(record["text"])
    else:
        raise ValueError(
            'it needs "messages", "conversations", "prompt" with "completion", '
            '"instruction" with "output", or "text", and not an empty one'
        )
    if record.get("system") and messages[0]["role"] != "system":
        messages = _turn("system", [record["system"]]) + messages
    return messages


def _turn(role: str, parts: list[Any]) -> list[dict[str, Any]]:
    """The parts are texts that make one turn, or the first is a list of messages already."""
    if isinstance(parts[0], list):
        return _messages(parts[0])
    return [{"role": role, "content": "\n\n".join(map(_text, parts))}]


def _messages(turns: Any) -> list[dict[str, Any]]:
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError("its messages are not a list of objects")
    messages = []
    for number, turn in enumerate(turns, 1):
        role = str(turn.get("role", turn.get("from"))).strip().lower()
        if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
            raise ValueError(f"message {number} needs a role: system, user, assistant or tool")
        content = turn.get("content", turn.get("value"))
        content = "" if content is None and turn.get("tool_calls") else _text(content)
        # Exported tables fill what a message lacks with null, which a template takes as given.
        given = {key: value for key, value in turn.items() if value is not None}
        messages.append(given | {"role": role, "content": content})
    return messages


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(_text(part.get("text")) for part in content)
    if type(content) not in (str, int, float):
        raise ValueError("the content of a message is missing, or is not text")
    return str(content)
