"""distilgpt2 learns Shakespeare. Each site is one role, and holds that role's lines alone."""

from collections import defaultdict
from pathlib import Path

from fedstride import Site
from fedstride.lora import Lora

PLAYS = Path(__file__).with_name("data") / "input.txt"


class Shakespeare(Lora):
    base = "distilbert/distilgpt2"

    def text(self, site: Site) -> str:
        """Site 0 is the role with the most to say, site 1 the next, and so on."""
        roles: dict[str, str] = defaultdict(str)
        for speech in (site.data or PLAYS).read_text("utf-8").split("\n\n"):
            role, _, lines = speech.strip().partition(":\n")
            if lines:
                roles[role] += lines + "\n"
        return sorted(roles.values(), key=len, reverse=True)[site.index]
