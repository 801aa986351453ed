"""The description of the sites' data as a "Table 1", with a column for all sites and for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from fedstride.common.analysis.flags import Description, Statistics

MOST_SITES, MOST_COLUMNS, MOST_CATEGORIES = 12, 200, 12
_FEW_VALUES = 5  # whole numbers, which are shown as categories
_LEAST_UNLISTED = 10  # a smaller total of withheld cells would often be one cell's count
_EPOCH = date(1970, 1, 1)


class Cell(NamedTuple):
    text: str = ""
    aside: str = ""
    is_withheld: bool = False
    bars: Sequence[int | None] = ()
    """A histogram's heights in percent. None is a bar that may have been withheld."""


_WITHHELD, _NOTHING = Cell("withheld", is_withheld=True), Cell("\N{EN DASH}")


@dataclass(frozen=True)
class Block:
    """One column of the data."""

    name: str
    counts: list[Cell]
    lines: list[tuple[str, list[Cell]]]
    flagged: set[str | None]
    """The sites that stand apart. None stands for all sites."""


@dataclass(frozen=True)
class TableOne:
    sites: list[str]
    rows: list[int]
    """Of all sites, and then of each that is shown."""
    blocks: list[Block]
    """The label comes first."""

    @property
    def has_withheld(self) -> bool:
        cells = [cell for block in self.blocks for _, line in block.lines for cell in line]
        return any(cell.is_withheld or None in cell.bars or "≥" in cell.text for cell in cells)


def table_one(description: Description) -> TableOne:
    """Where there are too many sites, those with a flag are shown first."""
    flagged = {flag.site for flag in description.flags}
    sites = sorted(description.sites, key=lambda site: site not in flagged)[:MOST_SITES]
    sites = [site for site in description.sites if site in sites]
    tables = [description.pooled, *(description.sites[site] for site in sites)]
    blocks = []
    for name in sorted(description.pooled, key=lambda x: x != description.label)[:MOST_COLUMNS]:
        parts = [table[name] for table in tables]
        at_sites = [table[name] for table in description.sites.values()]
        pooled = parts[0]
        is_coded = 0 < len(pooled.categories) <= _FEW_VALUES
        is_coded &= (pooled.withheld or 0) <= pooled.count / 10
        lines = _categories(parts, at_sites) if is_coded or pooled.kind == "category" else None
        lines = _quantities(parts) if lines is None else lines
        if any(part.missing for part in parts):
            lines.append(("missing", [_share(x.missing, x.count + x.missing) for x in parts]))
        counts = [Cell(f"n = {part.count:,}") for part in parts]
        marked = {flag.site for flag in description.flags if flag.column == name}
        blocks.append(Block(name, counts, lines, marked))
    rows = [max((x.count + x.missing for x in table.values()), default=0) for table in tables]
    return TableOne(sites, rows, blocks)


def _categories(parts: list[Statistics], sites: list[Statistics]) -> list[tuple[str, list[Cell]]]:
    pooled, lines = parts[0], []
    common = sorted(pooled.categories, key=lambda name: -pooled.categories[name])
    for name in (name for name in pooled.categories if name in common[:MOST_CATEGORIES]):
        cells = [_category(part, name) for part in parts]
        may_lack = any(_category(site, name).is_withheld for site in sites)
        if may_lack if sites else pooled.withheld:
            cells[0] = cells[0]._replace(text=f"≥ {cells[0].text}")
        lines.append((name, cells))
    if rest := common[MOST_CATEGORIES:]:
        counts = [(sum(part.categories.get(name, 0) for name in rest), part) for part in parts]
        cells = [_share(n, x.count) if n or not _unlisted(x) else _WITHHELD for n, x in counts]
        lines.append((f"{len(rest)} more, as far as listed", cells))
    if _unlisted(pooled) >= _LEAST_UNLISTED or (pooled.count and not lines):
        counts = [(_unlisted(part), part) for part in parts]
        cells = [_WITHHELD if 0 < n < _LEAST_UNLISTED else _share(n, x.count) for n, x in counts]
        lines.append(("all withheld values", cells))
    return lines


def _unlisted(part: Statistics) -> int:
    return part.count - sum(part.categories.values())


def _category(part: Statistics, name: str) -> Cell:
    """It is 0 only if all of the site's values are known to be in other categories."""
    if name not in part.categories and _unlisted(part):
        return _WITHHELD
    return _share(part.categories.get(name, 0), part.count)


def _share(count: int, total: int) -> Cell:
    return Cell(f"{count:,}", f"({count / total:.1%})") if total else _NOTHING


def _quantities(parts: list[Statistics]) -> list[tuple[str, list[Cell]]]:
    pooled = parts[0]
    spread = pooled.quantiles.get("0.75", 0) - pooled.quantiles.get("0.25", 0)
    # The same decimals at every site: those of the usual spread's third digit.
    digits = 2 - math.floor(math.log10(spread or pooled.std or abs(pooled.mean or 0) or 100))

    def show(value: float, digits: int = digits) -> str:
        if pooled.kind == "date":
            return str(_EPOCH + timedelta(min(max(value, -719_162), 2_932_896)))
        is_plain, comma = digits <= 6 and abs(value) < 1e12, "," * (abs(value) >= 10_000)
        return f"{value:z{comma}.{max(0, digits)}f}" if is_plain else f"{value:.4g}"

    is_whole = all(x % 1 == 0 for part in parts for x in part.quantiles.values())
    means, medians = [], []
    for part in parts:
        if part.mean is None:
            means.append(_WITHHELD if part.count else _NOTHING)
            medians.append(means[-1])
            continue
        std = f"{part.std or 0:,.0f} days" if pooled.kind == "date" else show(part.std or 0)
        means.append(Cell(show(part.mean), f"({std})"))
        middle, low, high = (
            show(part.quantiles[share], 0 if is_whole else digits)
            for share in ("0.5", "0.25", "0.75")
        )
        medians.append(Cell(middle, f"[{low} to {high}]"))
    lines = [("mean (SD)", means), ("median [IQR]", medians)]
    if any(pooled.histogram.get("counts", ())):
        edges = pooled.histogram["edges"]
        step = edges[1] - edges[0] if edges[1:] else edges[0] or 1
        needed = -math.floor(math.log10(abs(step)) + 1e-9)
        span = " to ".join(dict.fromkeys(show(edge, needed) for edge in (edges[0], edges[-1])))
        lines.append((f"histogram, {span}", [_histogram(part) for part in parts]))
    return lines


def _histogram(part: Statistics) -> Cell:
    if not any(counts := part.histogram.get("counts", [])):
        return _WITHHELD if part.count else _NOTHING
    empty = None if sum(counts) < part.count else 0
    return Cell(bars=[math.ceil(100 * count / max(counts)) or empty for count in counts])
