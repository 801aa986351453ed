"""Finds the source files of a task or an algorithm without importing them, and digests the code.

The files are its own, and those beside it that it imports by an import statement. The digest is of
their syntax trees, so comments, docstrings, layout and line ends are no part of it.
"""

import ast
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import NamedTuple

from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import BUILT_IN, split_name
from fedstride.proto import federation_pb2 as pb

_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


class Source(NamedTuple):
    class_name: str
    root: Path
    files: dict[str, bytes]
    """By path from the root, the class's own first. None for a class of fedstride's."""

    @classmethod
    def of(cls, name: str, folder: Path) -> Source:
        """`name` is file.py:Class, with the file in `folder`, or package.module:Class."""
        place, class_name = split_name(name)
        root, first, package = _locate(place, folder)
        files: dict[str, bytes] = {}
        while first:
            path = first.pop(0)
            if (key := path.relative_to(root).as_posix()) not in files:
                files[key] = path.read_bytes()
                first += _imported(files[key], key, root, package)
        return cls(class_name, root, files)

    @property
    def digest(self) -> str:
        """SHA-256. The class's own file may have any name."""
        trees = [_tree(content) for content in self.files.values()]
        others = sorted(zip([*self.files][1:], trees[1:], strict=True))
        return hashlib.sha256(ascii((self.class_name, trees[:1], others)).encode()).hexdigest()

    def forget_bytecode(self) -> None:
        """Python would reuse that of a file which changed within a second, and kept its size."""
        for name in self.files:
            with suppress(OSError):
                Path(cache_from_source(self.root / name)).unlink()


def own_algorithm(name: str | None) -> str | None:
    """The algorithm's name, if it names a user's file or module."""
    return name if name and name not in BUILT_IN and not name.startswith(":") else None


def code_of(task: str, algorithm: str | None, folder: Path) -> pb.Code:
    """The digests of what is about to be imported."""
    sources = [Source.of(name, folder) for name in (task, own_algorithm(algorithm)) if name]
    for source in sources:
        source.forget_bytecode()
    algorithm_digest = sources[1].digest if sources[1:] else ""
    return pb.Code(name=sources[0].class_name, digest=sources[0].digest, algorithm=algorithm_digest)


def _locate(place: str, folder: Path) -> tuple[Path, list[Path], str]:
    """The folder that imports start from, the first files, and any one package to keep to."""
    if place.endswith(".py"):
        if not (path := folder / place).is_file():
            raise FedstrideError(f"The file {path} does not exist.")
        return path.resolve().parent, [path.resolve()], ""
    package, roots = place.partition(".")[0], []
    with suppress(ImportError, ValueError):  # importing it will say why
        if package != "fedstride" and (spec := find_spec(package)):
            places = spec.submodule_search_locations or [spec.origin or ""]
            roots = [Path(each).parent for each in places]
    for root in roots:
        if files := list(_module_files(place.split("."), root)):
            return root, files[::-1], package
    return folder, [], package


def _imported(content: bytes, key: str, root: Path, package: str) -> Iterator[Path]:
    for node in _statements(_parsed(content) or ast.Pass()):
        modules: list[list[str]] = []
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = key.split("/")[: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            modules = [[*base, alias.name] for alias in node.names]
        for parts in modules:
            if parts[0] != "fedstride" and package in ("", parts[0]):
                yield from _module_files(parts, root)


def _module_files(parts: list[str], root: Path) -> Iterator[Path]:
    """What importing this dotted name would run, outermost first."""
    for length in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:length])
        choices = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
        yield from [path for path in choices if path.is_file()][:1]


def _parsed(content: bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError):  # importing it will say why
        return ast.parse(content)
    return None


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, but it enters no expression, which makes it many times faster."""
    yield node
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for inner in getattr(node, block, ()):
            yield from _statements(inner)


def _tree(content: bytes) -> str:
    if not (module := _parsed(content)):
        return content.hex()
    for node in list(_statements(module)):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(module)  # ast.dump differs between versions of Python
