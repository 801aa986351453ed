"""The union of the sites' sets of texts, found from sums alone, so that it works under masks.

Each site adds each text to three cells of a table: an invertible Bloom lookup table (Goodrich and
Mitzenmacher 2011). In the sum, a cell that holds copies of only one text gives that text away, and
taking it out of its other cells frees more.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from fedstride.common.analysis.questions import Asking, Question, Sums
from fedstride.common.errors import FedstrideError
from fedstride.common.tensors.dtypes import Array

LONGEST = 384  # bytes of a text
_WORD = 6  # bytes, which leave room for the sum over all sites
_MOST_CELLS = 1500  # in each of a table's three parts; more texts take several tables
_MOST_TEXTS = 200_000


def ask_union(topic: str, given: dict[str, Any]) -> Asking[dict[str, int]]:
    """Each text that any site has on this topic, with the number of sites that have it."""
    counted = yield Question(kind=topic, given=given)
    if not (total := int(counted.total["texts"])):
        return {}
    expected = 1.5 * total / counted.sites
    while expected < _MOST_TEXTS:
        tables = int(expected / 2 / _MOST_CELLS) + 1
        shape, found = (
            {"cells": int(expected / 2 / tables) + 10, "tables": tables},
            dict[str, int](),
        )
        for table in range(tables):
            answers = yield Question(kind=topic, given=given | shape | {"table": table})
            if (texts := _peeled(answers.total["table"].copy())) is None:
                break
            found |= texts
        else:
            return dict(sorted(found.items()))
        expected = 2 * expected + 10
    raise FedstrideError(f"The sites have over {_MOST_TEXTS} different {topic}, too many to list.")


def answer_union(texts: Collection[str], given: dict[str, Any]) -> Sums:
    if "table" not in given:
        return {"texts": np.array(len(texts))}
    table = np.zeros((3, given["cells"], 2 + LONGEST // _WORD), np.int64)
    for text in map(str.encode, texts):
        check, part, *_ = hashes = _hashes(text, given["cells"])
        if part % given["tables"] == given["table"]:
            table[range(3), hashes[2:]] += [1, check, *_words(text)]
    return {"table": table}


def _peeled(table: Array) -> dict[str, int] | None:
    """Take the texts out of a summed table. None if it was too full."""
    found: dict[str, int] = {}
    while singles := dict(_singles(table)):
        for text, copies in singles.items():
            check, _, *cells = _hashes(text, table.shape[1])
            table[range(3), cells] -= copies * np.array([1, check, *_words(text)])
            if (name := text.decode(errors="replace")) in found:  # no honest sum repeats one
                return None
            found[name] = copies
    return None if table.any() else found


def _singles(table: Array) -> Iterator[tuple[bytes, int]]:
    cells = table[table[..., 0] > 0]
    for cell in cells[~(cells % cells[:, :1]).any(1)]:
        copies, (_, check, *words) = int(cell[0]), (cell // cell[0]).tolist()
        if all(0 <= word < 256**_WORD for word in words):
            text = b"".join(word.to_bytes(_WORD) for word in words).rstrip(b"\0")
            if _hashes(text, table.shape[1])[0] == check:
                yield text, copies


def _hashes(text: bytes, cells: int) -> list[int]:
    """A checksum, a number that chooses the table, and a cell in each part."""
    digest = hashlib.sha256(b"%d %b" % (cells, text)).digest()
    check, part, *places = (int.from_bytes(digest[at : at + _WORD]) for at in range(0, 30, _WORD))
    return [check, part, *(place % cells for place in places)]


def _words(text: bytes) -> list[int]:
    padded = text.ljust(LONGEST, b"\0")
    return [int.from_bytes(padded[at : at + _WORD]) for at in range(0, LONGEST, _WORD)]
