"""What of a job's folder may be copied elsewhere: all but its secrets, whatever git ignores."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_private_key

from fedstride.common.storage.folder import MARKER
from fedstride.common.transport.credentials import INVITATION_PREFIX

_SEARCHED = 1 << 20  # bytes from the start of each file
# An invitation is zlib's output in base 64, which begins with eJ.
_SECRET = re.compile(rb"-----BEGIN[A-Z]*PRIVATEKEY|%beJ" % INVITATION_PREFIX.encode())


def shareable_files(folder: Path, skipped: Container[Path], withheld: list[Path]) -> Iterator[Path]:
    """Each file below the folder, but the `skipped` paths. Adds those kept back to `withheld`."""
    for path in sorted(folder.iterdir()):
        if path.resolve() in skipped or path.name == "__pycache__":
            continue
        if path.name != ".rayignore" and _is_withheld(path):
            withheld.append(path)
        elif path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):  # a loop
            yield from shareable_files(path, skipped, withheld)


def _is_withheld(path: Path) -> bool:
    """Whether it is a dot file, state folder, virtual environment, invitation or private key."""
    if path.name.startswith(".") or path.suffix == ".invite":
        return True
    if not path.is_file():
        return (path / MARKER).exists() or (path / "pyvenv.cfg").exists()
    with path.open("rb") as file:
        start = file.read(_SEARCHED)
    # Without white space and zeros, a wrapped line and UTF-16 match too.
    return bool(_SECRET.search(start.translate(None, b" \t\r\n\0"))) or _is_der_key(start)


def _is_der_key(content: bytes) -> bool:
    try:
        load_der_private_key(content, None)
    except ValueError:
        return False
    except TypeError, UnsupportedAlgorithm:  # it has a password, or is of an unknown kind
        pass
    return True
