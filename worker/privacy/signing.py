"""A site's long-term Ed25519 key, and the lines by which owners exchange the public halves."""

import base64
import codecs
import hashlib
import re
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files, folder
from fedstride.worker.folder import WorkerFolder

_PREFIX = "fedstride-key-"
_LINE = re.compile(rf"{_PREFIX}([\w-]{{48}})(\s.*)?", re.ASCII)
_FILE_BYTES = 256 * limits.SITES


class _Record(BaseModel):
    key: str


class SigningKey:
    def __init__(self, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    @classmethod
    def read(cls, state: WorkerFolder) -> SigningKey | None:
        """The site's key, if its owner has made one."""
        folder.refuse_loss(state.signing_key)
        if not state.signing_key.exists():
            return None
        return cls(bytes.fromhex(files.read_record(state.signing_key, _Record).key))

    @classmethod
    def read_or_make(cls, state: WorkerFolder) -> SigningKey:
        state.create()
        with state.editing():
            if not (key := cls.read(state)):
                key = cls(secret := Ed25519PrivateKey.generate().private_bytes_raw())
                files.write_record(state.signing_key, _Record(key=secret.hex()))
            folder.remember(state.signing_key)
        return key

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)


def is_signed(public: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except InvalidSignature, ValueError:
        return False
    return True


def line_of(public: bytes) -> str:
    """The key as one word, with four bytes that show a mistake in copying."""
    check = hashlib.sha256(public).digest()[:4]
    return _PREFIX + base64.urlsafe_b64encode(public + check).decode()


def read_pins(path: Path) -> frozenset[bytes]:
    """The keys in a file of lines. What follows a key on its line, or a #, is a comment."""
    try:
        with path.open("rb") as file:
            content = file.read(_FILE_BYTES + 1)
    except OSError as error:
        raise FedstrideError(
            f"The file of peers {path} cannot be read: {error.strerror}."
        ) from None
    if len(content) > _FILE_BYTES:
        raise FedstrideError(f"{path} is too large to be a file of peers.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    keys = set()
    text = content.decode("utf-16" if is_wide else "utf-8", "replace").replace("\ufeff", "")
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        word = _LINE.fullmatch(line)
        key = base64.urlsafe_b64decode(word[1])[:32] if word else b""
        if not word or line_of(key) != _PREFIX + word[1] or line.count(_PREFIX) > 1:
            raise FedstrideError(  # it is not quoted, since it could be a secret
                f"Line {number} of {path} is not one site's key. Copy it again from what "
                "`fedstride key` printed at that site."
            )
        keys.add(key)
    if not keys:
        raise FedstrideError(
            f"{path} holds no key. Add the line that `fedstride key` prints at each other site."
        )
    return frozenset(keys)
