"""Which cells are one category, and which are gaps, where no job lists the categories."""

import re
from collections import defaultdict

from fedstride.table.reading.cells import MIN_ROWS, Cells, Mask, stated
from fedstride.table.reading.spelling import is_genotype, is_missing, tidy, truth, value_key

_SIGNS = re.compile(r"\++|\+/?-|±|[1-4]\+")
_REGION = re.compile(r"(?!NA|NO)[A-Z]{2}|APAC|EMEA|LATAM")


def category_names(cells: Cells) -> list[str | None]:
    """Each distinct cell's category, or None for a gap. A name depends on its cell alone."""
    names = [_name(cell) for cell in cells.distinct]
    _refuse_merged(cells, names)
    kept = _minus_grades(cells) | _na_as_category(cells)
    return [
        tidy(cell) if is_kept else None if is_missing(name) else name
        for cell, name, is_kept in zip(cells.distinct, names, kept, strict=True)
    ]


def _name(cell: object) -> str:
    key = value_key(cell)
    return tidy(cell) if is_genotype(key) else {"true": "yes", "false": "no"}.get(key, key)


def _refuse_merged(cells: Cells, names: list[str]) -> None:
    """Refuses short codes that differ only by case, are each common, and got the same name."""
    spellings: dict[str, set[str]] = defaultdict(set)
    for at in (cells.counts >= MIN_ROWS).nonzero()[0].tolist():
        name, text = names[at], tidy(cells.distinct[at])
        is_word = is_missing(name) or name == "m" or truth(name) is not None
        if 0 < sum(map(str.isalpha, text)) <= 2 and not is_word:
            spellings[name].add(text)
    if clash := next((sorted(each) for each in spellings.values() if len(each) > 1), None):
        cells.refuse(
            cells.where(lambda cell: tidy(cell) == clash[1]),
            f"differs from {clash[0]!r} only by case. If they mean the same, spell them alike. "
            "If not, list both among the column's categories in the job.",
        )


def _minus_grades(cells: Cells) -> Mask:
    """The cells - and --, where the column also has grades such as + and ++."""
    found = cells.where(lambda cell: str(cell).strip() in ("-", "--"))
    return found & (found.any() and any(_SIGNS.fullmatch(tidy(c)) for c in cells.distinct))


def is_meaningful_gap(text: str, categories: set[str]) -> bool:
    """Whether a mark for a gap fits among these categories: - with + or ++, or NA with EU."""
    if text == "NA":
        return bool(categories & {"EU", "APAC", "EMEA", "LATAM"})
    return text in ("-", "--") and any(map(_SIGNS.fullmatch, categories))


def _na_as_category(cells: Cells) -> Mask:
    """NA among codes such as EU, or NA or - alone, is a category only if the site says so."""
    found = cells.where(lambda cell: str(cell).strip() == "NA")
    if all(is_missing(value_key(cell)) for cell in cells.distinct):
        found |= cells.where(lambda cell: str(cell).strip() == "-")
    elif not (found.any() and any(_REGION.fullmatch(tidy(cell)) for cell in cells.distinct)):
        return found & False
    if not (choice := stated("FEDSTRIDE_NA", "gap", "category")):
        cells.refuse(found, "may be a gap or a category. Set FEDSTRIDE_NA to gap or category.")
    return found & (choice == "category")
