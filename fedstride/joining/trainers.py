"""What the validation of both trainers needs: names for their means, and temporary attributes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from fedstride.common.scoring.names import cannot_be_averaged

_SPLIT = "(?:val|valid|validation|eval)"
_AFFIX = re.compile(f"^{_SPLIT}[-_/. ]|[-_/. ]{_SPLIT}$", re.IGNORECASE)


def named_means(logged: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among a validation's results, under the coordinator's names."""
    means: dict[str, float] = {}
    for given, value in logged.items():
        name = _AFFIX.sub("", given)
        name = {"acc": "accuracy", "accuracy": "accuracy", "loss": "loss"}.get(name.lower(), name)
        if name != given and (name in logged or name in means):
            name = given
        with suppress(TypeError, ValueError, RuntimeError):  # it is not one number
            means[f"{name}_site_mean" if cannot_be_averaged(name) else name] = float(value)
    return means


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Gives the object these attributes for a while, in place of its own or its class's."""
    own = vars(owner)
    usual = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(usual)
