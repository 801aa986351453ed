"""What of a job's folder goes to a cluster: all but its secrets, whatever git ignores."""

import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_private_key

from fedstride.common.logs import listing, log
from fedstride.common.storage.folder import MARKER
from fedstride.common.transport.credentials import INVITATION_PREFIX

_SEARCHED = 1 << 20  # bytes from the start of each file
# An invitation is zlib's output in base 64, which begins with eJ.
_SECRET = re.compile(rb"-----BEGIN[A-Z]*PRIVATEKEY|%beJ" % INVITATION_PREFIX.encode())


def stage(folder: Path, target: Path, state: Path) -> None:
    """Fill `target` with links to the files that may go, and log what stays."""
    withheld: list[str] = []

    def link(source: Path, copy: Path) -> None:
        for path in sorted(source.iterdir()):
            if path.resolve() == state.resolve() or path.name == "__pycache__":
                continue
            if path.name != ".rayignore" and _is_withheld(path):
                withheld.append(str(path.relative_to(folder)))
            elif path.is_file():
                (copy / path.name).symlink_to(path)
            elif path.is_dir() and not source.resolve().is_relative_to(path.resolve()):  # a loop
                (copy / path.name).mkdir()
                link(path, copy / path.name)

    link(folder, target)
    if withheld:
        log.info("not sent to Ray: %s", listing(withheld, most=20))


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
