"""Which differently written cells mean the same."""

import re
import unicodedata

_MISSING = {
    *("", "?", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "\\n"),
    *("na", "n/a", "n.a.", "<na>", "nan", "nat", "null"),
    *("#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"),
}
_TRUTHS = {
    **dict.fromkeys(("0", "f", "false", "n", "no"), False),
    **dict.fromkeys(("1", "t", "true", "y", "yes"), True),
}
# AA, Aa, a/a or AaBb. II is far more often a stage.
_GENOTYPE = re.compile(r"(?!ii$)(([a-z])/?\2){1,4}")
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?(e[+-]?[0-9]{1,2})?")


def tidy(cell: object) -> str:
    """A cell's text, in one Unicode form and with single spaces."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return " ".join(unicodedata.normalize("NFKC", str(cell)).split())


def value_key(cell: object) -> str:
    """Equal for "Yes" and "yes ", and for 1, "1.0" and "1,0"."""
    text = tidy(cell).casefold()
    if _PLAIN_NUMBER.fullmatch(text) and len(text) < 32:
        return tidy(int(text) if text.isdecimal() else float(text.replace(",", ".")))
    return text


def name_key(cell: object) -> str:
    """Equal for "Blood pressure", "blood_pressure" and "BloodPressure"."""
    text = tidy(cell).casefold()
    return re.sub(r"[ _]|(?<=\D)[.-](?=\D)", "", text) or text


def is_missing(key: str) -> bool:
    return key in _MISSING


def is_no_quantity(key: str) -> bool:
    """These words may be categories, but among numbers or dates they mark a gap."""
    return key in _MISSING or key in ("none", "missing", "unknown")


def is_genotype(key: str) -> bool:
    """Whether it is a pair of alleles, whose case tells dominant from recessive."""
    return bool(_GENOTYPE.fullmatch(key))


def truth(key: str) -> bool | None:
    return _TRUTHS.get(key)
