"""Turns text, documents and chats into blocks of tokens, each beside the tokens to predict."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.lora.records import BadRecord, Record

UNSCORED = -100  # the label that cross entropy skips
_PIECE = 1 << 16  # characters tokenised at once; a tokenizer needs over 100 bytes for each


class Blocks:
    """Each has `context` tokens, and starts with those that the tokenizer puts before any text."""

    def __init__(self, tokenizer: Any, context: int) -> None:
        probe = tokenizer("a", return_special_tokens_mask=True)
        added = len(list(takewhile(bool, probe["special_tokens_mask"])))
        self._tokenizer, self._start = tokenizer, probe["input_ids"][:added]
        self._room = context - added
        if self._room < 1:
            raise FedstrideError(f"options.context must be over {added} for this base.")

    def of_text(self, text: str) -> TensorDataset:
        """Whole blocks only."""
        tokens = torch.cat([_long(self._encode(piece)) for piece in _pieces(text)])
        end = max(len(tokens) - 1, 0) // self._room * self._room
        return self._dataset(tokens[:end], tokens[1 : end + 1])

    def of_records(self, records: list[Record]) -> TensorDataset:
        """No block holds two records. Its padding comes last, so no scored token attends to it."""
        inputs, targets, long = [_long([])], [_long([])], set()
        for record in records:
            for tokens, labels in self._sequences(record):
                skip = len(self._start) if tokens[: len(self._start)] == self._start else 0
                tokens, labels = tokens[skip:-1], labels[skip + 1 :]
                padding = -len(tokens) % self._room
                inputs.append(_long(tokens + [0] * padding))
                targets.append(_long(labels + [UNSCORED] * padding))
                if len(tokens) > self._room and not isinstance(record.content, str):
                    long.add(record.line)
        if long:
            log.warning(
                "%d chats, the first on line %d, are longer than options.context, so their later "
                "blocks are learned without the earlier ones",
                len(long),
                min(long),
            )
        return self._dataset(torch.cat(inputs), torch.cat(targets))

    def _sequences(self, record: Record) -> list[tuple[list[int], list[int]]]:
        """Tokens, each with a label that is itself or UNSCORED."""
        try:
            if not isinstance(record.content, str):
                return list(self._chat(record.content, record.tools))
            end = self._tokenizer.eos_token_id
            tokens = [token for piece in _pieces(record.content) for token in self._encode(piece)]
            tokens += [] if end is None else [end]
            return [(tokens, tokens)]
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(record.line, str(error).rstrip(".")) from None

    def _chat(
        self, messages: list[dict[str, Any]], tools: Any
    ) -> Iterator[tuple[list[int], list[int]]]:
        """An answer is what the template adds to its prompt, up to the token that ends the turn."""
        if not self._tokenizer.chat_template:
            raise ValueError(
                "it is a chat, and the base has no chat template. Choose an instruction-tuned "
                'base, or give records with only "text"'
            )

        def render(count: int, **options: bool) -> str:
            chat = self._tokenizer.apply_chat_template
            return str(chat(messages[:count], tools=tools, tokenize=False, **options))

        tokens: list[int] = []
        labels: list[int] = []
        for index, message in enumerate(messages):
            if not index or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt = self._encode(render(index, add_generation_prompt=True))
            whole = self._encode(render(index + 1).rstrip())
            if whole[: len(tokens)] != tokens:  # some templates rewrite earlier turns
                yield tokens, labels
                labels = []
            begin = max(sum(takewhile(bool, map(eq, prompt, whole, strict=False))), len(labels))
            tokens, labels = whole, labels + [UNSCORED] * (begin - len(labels)) + whole[begin:]
        if set(labels) <= {UNSCORED}:
            raise ValueError("it has no answer of the assistant's to learn from")
        yield tokens, labels

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _dataset(self, inputs: Tensor, targets: Tensor) -> TensorDataset:
        inputs, targets = inputs.view(-1, self._room), targets.view(-1, self._room)
        inputs = torch.cat([_long(self._start).expand(len(inputs), -1), inputs], 1)
        targets = nn.functional.pad(targets, (len(self._start), 0), value=UNSCORED)
        is_scored = (targets != UNSCORED).any(1)
        return TensorDataset(inputs[is_scored], targets[is_scored])


def _long(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.long)


def _pieces(text: str) -> Iterator[str]:
    """Cut where a line ends, if one does, so that no token is split."""
    start = 0
    while len(text) - start > _PIECE:
        stop = text.rfind("\n", start, start + _PIECE) + 1 or start + _PIECE
        yield text[start:stop]
        start = stop
    yield text[start:]
