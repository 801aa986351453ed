"""Keeps apart what each site changes in a shared task, and in a model outside its state dict.

Every mutable object that the two can reach is a `_Part`. After a site's turn, the parts that differ
from the start are saved for that site and put back. They are written in place, so references among
them hold, and objects that a site makes for itself are never copied.
"""

import ctypes
import gc
import io
import logging
import pickle
import queue
import threading
import time
import types
import weakref
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from operator import is_
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedstride.common.errors import FedstrideError
from fedstride.common.site import Site
from fedstride.worker.training.task_session import TaskSession
from fedstride.worker.training.trainer import Trainer

COMPARED_BYTES = 64 << 10  # of each attribute after every turn; the rest as time allows
COMPARING_SHARE = 0.01  # of the time, for that rest
COPIED_BYTES = 256 << 20  # in all; further values have only a checksum, and must not change

_HEAP_TYPE = 1 << 9  # a flag that every class written in Python has
_IGNORED = (
    *(type(None), int, float, complex, str, bytes, range, frozenset, Enum, PurePath, Site),
    *(np.generic, np.dtype, torch.dtype, torch.device),
    *(type, types.ModuleType, types.BuiltinFunctionType, weakref.ref, logging.Logger),
    *(threading.Thread, threading.Condition, queue.Queue),  # which other threads are using
)


def refusal(name: str, why: str) -> FedstrideError:
    return FedstrideError(
        f"A simulation cannot keep each site's own {name}, because {why}. Make it a buffer or a "
        'parameter of the model and list it in the job as local.personal = ["pattern"], or use '
        "`fedstride run`."
    )


class _Content(NamedTuple):
    """What an object holds: other objects, compared by identity, and data, compared by value."""

    objects: list[Any]
    data: Any = None

    def matches(self, other: _Content) -> bool:
        ours, theirs = self.objects, other.objects
        is_alike = len(ours) == len(theirs) and self.data == other.data
        return is_alike and all(map(is_, ours, theirs, strict=True))


class _Part:
    """One mutable object. This base class is for lists, deques and sets."""

    start = _Content([])
    """What it held before any site's turn."""
    size = 0
    """The bytes of its data."""

    def __init__(self, name: str, value: Any, copies: bool) -> None:
        self.name, self.value, self.copies = name, value, copies
        self.start = self.read()

    def read(self) -> _Content:
        return _Content(
            sorted(self.value, key=id) if isinstance(self.value, set) else [*self.value]
        )

    def write(self, content: _Content) -> None:
        self.value.clear()
        (self.value.update if isinstance(self.value, set) else self.value.extend)(content.objects)

    def _saved(self, memory: Any) -> bytes | int:
        """A copy of the bytes, or else their checksum."""
        self.size = memoryview(memory).nbytes
        self.copies &= self.size <= COPIED_BYTES
        if not self.copies:
            return zlib.crc32(memory)
        first = self.start.data
        if isinstance(first, bytes) and len(first) == self.size and first.startswith(memory):
            return first  # unchanged, and compared with no copy
        return bytes(memory)


class _Dict(_Part):
    def read(self) -> _Content:
        return _Content([*self.value, *self.value.values()])

    def write(self, content: _Content) -> None:
        half = len(content.objects) // 2
        self.value.clear()
        for key, value in zip(content.objects[:half], content.objects[half:], strict=True):
            self.value[key] = value


class _Buffers(_Dict):
    """A module's buffers. A forward pass may replace a persistent one, which is left alone."""

    def __init__(self, name: str, module: nn.Module) -> None:
        own = module._non_persistent_buffers_set
        self._shared = {key for key, each in module._buffers.items() if each is not None} - own
        super().__init__(name, module._buffers, copies=True)

    def read(self) -> _Content:
        own = [None if key in self._shared else each for key, each in self.value.items()]
        return _Content([*self.value, *own])

    def write(self, content: _Content) -> None:
        shared = {key: self.value[key] for key in self._shared}
        super().write(content)
        self.value.update(shared)


class _Slots(_Part):
    """An object with `__slots__`, or a closure's cell."""

    def read(self) -> _Content:
        keys = [key for key in _slots(self.value.__class__) if hasattr(self.value, key)]
        return _Content([getattr(self.value, key) for key in keys], keys)

    def write(self, content: _Content) -> None:
        for key in self.read().data:
            object.__delattr__(self.value, key)
        for key, value in zip(content.data, content.objects, strict=True):
            object.__setattr__(self.value, key, value)


class _Tensor(_Part):
    """A tensor's form and gradient. Its numbers are in its storage, which views share."""

    def read(self) -> _Content:
        tensor = self.value
        if tensor.layout != torch.strided or tensor.is_meta:
            return _Content([], tensor._version)
        form = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Content([tensor.untyped_storage(), tensor.grad if tensor.is_leaf else None], form)

    def write(self, content: _Content) -> None:
        (storage, grad), (dtype, *form) = content
        self.value.data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *form)
        self.value.grad = grad


class _Storage(_Part):
    def read(self) -> _Content:
        local = self.value.cpu()  # not through NumPy, after which it could never be resized
        memory = (ctypes.c_char * local.nbytes()).from_address(local.data_ptr())
        return _Content([], self._saved(memory))

    def write(self, content: _Content) -> None:
        source = torch.from_numpy(np.frombuffer(content.data, np.uint8).copy())
        if self.value.nbytes() != len(source):
            self.value.resize_(len(source))
        self.value.copy_(source.untyped_storage())


class _Array(_Part):
    def read(self) -> _Content:
        array = np.asarray(self.value)
        if array.dtype.hasobject:
            return _Content(array.ravel().tolist())
        return _Content([], self._saved(array.ravel().view(np.uint8)))

    def write(self, content: _Content) -> None:
        array, (objects, data) = np.asarray(self.value), content
        flat = np.fromiter(objects, object) if objects else np.frombuffer(data, array.dtype)
        array[...] = flat.reshape(array.shape)


class _TorchGenerator(_Part):
    def read(self) -> _Content:
        return _Content([], self.value.get_state().numpy().tobytes())

    def write(self, content: _Content) -> None:
        self.value.set_state(torch.frombuffer(bytearray(content.data), dtype=torch.uint8))


class _Native(_Part):
    """An object of a C type. It can be written only if its pickled state says how."""

    def read(self) -> _Content:
        value = self.value
        with suppress(Exception):
            return _Content([], self._saved(pickle.dumps(value.__reduce_ex__(4)[1:3])))
        if isinstance(value, io.IOBase):  # sites may share a log, but not a place in their input
            with suppress(OSError, ValueError):
                return _Content([], value.writable() or value.tell())
            return _Content([])
        line = getattr(getattr(value, "gi_frame", None), "f_lasti", None)
        return _Content(gc.get_referents(value), (repr(value), line))

    def write(self, content: _Content) -> None:
        self.value.__setstate__(pickle.loads(content.data)[1])


@cache
def _slots(kind: Any) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base))
    return [key for key in members if isinstance(getattr(kind, key, 0), types.MemberDescriptorType)]


@cache
def _part_types(kind: Any) -> list[type[_Part]]:
    """What holds the state of this type's instances, apart from their `__dict__`."""
    slots: list[type[_Part]] = [_Slots] if _slots(kind) else []
    known: list[tuple[Any, list[type[_Part]]]] = [
        (dict, [_Dict]),
        (list | set | deque, [_Part]),
        (Tensor, [_Tensor]),
        (torch.UntypedStorage, [_Storage]),
        (np.ndarray | bytearray, [_Array]),
        (torch.Generator, [_TorchGenerator]),
        (tuple | partial | np.random.Generator | types.SimpleNamespace, []),
        (types.FunctionType | types.MethodType | types.CellType, []),
    ]
    for bases, parts in known:
        if issubclass(kind, bases):
            return slots + parts
    makers = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    is_native = any(isinstance(each, types.BuiltinFunctionType) for each in makers)
    return [*slots, _Native] if is_native or not kind.__flags__ & _HEAP_TYPE else slots


def _held(value: Any) -> Collection[Any]:
    """The objects that `value` refers to for all its life."""
    match value:
        case tuple():
            return value
        case partial():
            return value.func, value.args, value.keywords
        case types.MethodType():
            return value.__self__, value.__func__
        case types.FunctionType():
            return value.__closure__, value.__defaults__, value.__kwdefaults__
        case np.random.Generator():
            return [value.bit_generator]
    return ()


def _is_ignored(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    if isinstance(value, Tensor | nn.Module | torch.Generator):
        return False
    is_function = isinstance(value, types.FunctionType)
    module = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(module).startswith("torch._")  # the compiler's caches belong to the process


type _Changes = dict[_Part, _Content]


class _Watch:
    """Finds which parts of some objects have changed. `seen` holds the objects already watched."""

    def __init__(self, seen: dict[int, Any], room: int) -> None:
        self._seen, self._room = seen, room
        self.ids: list[int] = []
        self.parts: list[_Part] = []
        self._empty: dict[_Part, Any] = {}  # most are: a module has a dozen dicts of hooks
        self._small: list[_Part] = []
        self._large: dict[str, list[_Part]] = {}
        self._sizes: Counter[str] = Counter()
        self._versions: list[tuple[Tensor, int, str]] = []
        self._is_behind = self._has_trained = False
        self._due = 0.0

    def add(self, name: str, root: Any) -> None:
        """Watch everything that the attribute `name` reaches."""
        waiting = deque([root])
        while waiting:
            value = waiting.popleft()
            if isinstance(value, _IGNORED) or id(value) in self._seen or _is_ignored(value):
                continue
            if type(value) is not tuple:
                self._seen[id(value)] = value
                self.ids.append(id(value))
            waiting += *_held(value), getattr(value, "__dict__", None)
            own_type: Any = type(value)
            for kind in _part_types(own_type):
                waiting += self.include(kind(name, value, self._room > 0)).start.objects

    def include(self, part: _Part, always: bool = False) -> _Part:
        """Watch one part. With `always`, it is compared after every turn whatever its size."""
        self.parts.append(part)
        self._room -= part.size * part.copies
        is_empty = type(part) in (_Part, _Dict) and not part.value
        # Comparing an object is counted as the bytes that could be compared in that time.
        cost = 0 if always else 16 if is_empty else 256 + 32 * len(part.start.objects) + part.size
        if self._sizes[part.name] + cost > COMPARED_BYTES:
            self._large.setdefault(part.name, []).append(part)
        else:
            self._sizes[part.name] += cost
            if is_empty:
                self._empty[part] = part.value
            else:
                self._small.append(part)
        if type(part) is _Tensor and len(self._versions) < 1000 and not part.value.is_inference():
            self._versions.append((part.value, part.value._version, part.name))
        return part

    def begin(self, trains: bool) -> None:
        """Have everything compared after the first training, where most state shows itself."""
        if trains and not self._has_trained:
            self.verify()
            self._has_trained, self._due = True, 0.0

    def changes(self) -> _Changes:
        """What now differs from the start. Large values are compared only when they are due."""
        if self._large:
            for tensor, version, name in self._versions:
                if tensor._version != version:
                    self._small += self._large.pop(name, [])
        found = _changed(self._small)
        if any(map(len, self._empty.values())):
            found |= _changed([part for part, value in self._empty.items() if value])
        if not self._large:
            return found
        if time.monotonic() >= self._due:
            found |= self._compare_large()
        else:
            self._is_behind = True
        if has_changed := {part.name for part in found} & self._large.keys():
            self.verify()
            for name in has_changed:  # from now on, all of it is compared after every turn
                self._small += self._large.pop(name)
        return found

    def verify(self) -> None:
        """Refuse if a large value has changed during the turns in which it was not compared."""
        if self._is_behind:
            self._compare_large()

    def _compare_large(self) -> _Changes:
        began = time.monotonic()
        found = _changed([part for parts in self._large.values() for part in parts])
        if found and self._is_behind:
            why = "it is too large to compare after every site, and began to change part way"
            raise refusal(next(iter(found)).name, why)
        self._is_behind, self._due = False, began + (time.monotonic() - began) / COMPARING_SHARE
        return found


def _changed(parts: list[_Part]) -> _Changes:
    return {part: now for part in parts if not (now := part.read()).matches(part.start)}


def _write(contents: _Changes) -> None:
    for part, content in contents.items():
        with suppress(Exception):  # a failure shows below
            part.write(content)
    for part, content in contents.items():
        if not part.read().matches(content):
            raise refusal(part.name, "it changes, and is too large or of a type that has no copy")


@dataclass
class _Loaded:
    """A site whose data is in memory."""

    trainer: Trainer
    changes: _Changes
    """What loading its data changed, which loading it again would repeat."""
    made: _Watch
    """The objects that this added to the task or the model."""


@dataclass
class SiteStates:
    """Gives each site the task and the model as its own process would have them."""

    session: TaskSession
    most_loaded: int
    kept: dict[int, str] = field(default_factory=dict)
    """For each site whose scoring or training has left state, the name of one such attribute."""

    def __post_init__(self) -> None:
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()
        self._changes: dict[int, _Changes] = {}
        self._flags: dict[int, bytes] = {}
        task, model = self.session.task, self.session.weights.model
        state = [*model.state_dict(keep_vars=True).values()]
        owners = {"task": task} | {f"model.{n}".rstrip("."): m for n, m in model.named_modules()}
        known = *state, *(each.untyped_storage() for each in state), *owners.values()
        self._seen: dict[int, Any] = {id(each): each for each in known}
        self._shared = _Watch(self._seen, COPIED_BYTES)
        attributes = [
            self._shared.include(part, always=True)
            for name, owner in reversed(owners.items())  # the model has first claim on copies
            for part in self._attributes(name, owner)
        ]
        for part in attributes:
            for name, value in _named(part, part.start):
                self._shared.add(name, value)
        found = [each for each in self._seen.values() if isinstance(each, nn.Parameter)]
        self._parameters, self._modules = found, [vars(each) for each in model.modules()]
        self._first_flags = self._read_flags()
        self._distinct = {self._first_flags: self._first_flags}

    def _attributes(self, name: str, owner: Any) -> list[_Part]:
        parts: list[_Part] = [_Dict(name, vars(owner), copies=True)]
        if _slots(owner.__class__):
            parts.append(_Slots(name, owner, copies=True))
        if isinstance(owner, nn.Module) and isinstance(owner._buffers, dict) and owner._buffers:
            parts.append(_Buffers(name, owner))
        self._seen.update((id(part.value), part.value) for part in parts)
        return parts

    @contextmanager
    def switched_to(self, site: Site, trains: bool, expected: str) -> Iterator[None]:
        """Take one turn as `site`. `expected` names state that its earlier turns have left."""
        index = site.index
        if expected and index not in self.kept:
            raise refusal(expected, f"the process that held it for {site.name} was lost")
        loaded = self._loaded.pop(index, None) or self._load(site)
        self._shared.begin(trains)
        self._loaded[index], self.session.trainer = loaded, loaded.trainer
        loaded.made.begin(trains and index not in self.kept)
        self._switch(index, self._changes.get(index, loaded.changes))
        self._write_flags(self._flags[index])
        yield
        changes = self._take_changes(index)
        if index not in self.kept and (name := _first_kept(loaded, changes)):
            self.kept[index] = name
        if index in self.kept:
            self._changes[index] = changes
        self._switch(index, {part: part.start for part in changes})

    def _switch(self, index: int, contents: _Changes) -> None:
        _write(contents)
        if index in self.kept:  # it may have replaced a parameter or a layer
            self.session.weights.refresh()

    def verify(self) -> None:
        """Compare every large value that has not been compared since the last turn."""
        self._shared.verify()
        for index, loaded in self._loaded.items():
            if index not in self.kept:
                loaded.made.verify()

    def _load(self, site: Site) -> _Loaded:
        if len(self._loaded) >= self.most_loaded:
            self._unload()
        self.session.take_site(site)
        flags = self._flags.get(site.index)
        changes, made = self._take_changes(site.index), _Watch(self._seen, room=0)
        self._flags[site.index] = flags or self._flags[site.index]
        for part, content in changes.items():
            for name, value in _named(part, content):
                made.add(name, value)
        _write({part: part.start for part in changes})
        return _Loaded(self.session.trainer, changes, made)

    def _unload(self) -> None:
        """Drop the data of the site that has waited longest, unless its state may refer to it."""
        for index, loaded in self._loaded.items():
            if index not in self.kept or not loaded.made.parts:
                loaded.made.verify()
                for each in self._loaded.pop(index).made.ids:
                    del self._seen[each]
                return
        why = f"a process holds only {self.most_loaded} sites whose train_data stores objects"
        raise refusal(self.kept[next(iter(self._loaded))], why)

    def _take_changes(self, index: int) -> _Changes:
        """Note the site's flags, which are few enough to keep for all, and find other changes."""
        flags = self._read_flags()
        self._flags[index] = self._distinct.setdefault(flags, flags)
        self._write_flags(self._first_flags)
        return self._shared.changes()

    def _read_flags(self) -> bytes:
        modes = [each.get("training", True) for each in self._modules]
        return bytes(modes + [each.requires_grad for each in self._parameters])

    def _write_flags(self, flags: bytes) -> None:
        if flags != self._read_flags():
            for attributes, flag in zip(self._modules, flags, strict=False):
                attributes["training"] = bool(flag)
            for parameter, flag in zip(self._parameters, flags[len(self._modules) :], strict=True):
                parameter.requires_grad = bool(flag)


def _named(part: _Part, content: _Content) -> list[tuple[str, Any]]:
    """The objects in `content`, each with the name of the attribute that holds it."""
    objects = content.objects
    if not isinstance(part, _Dict):
        return [(part.name, each) for each in objects]
    pairs = zip(objects, objects[len(objects) // 2 :], strict=False)
    return [(f"{part.name}.{key}", value) for key, value in pairs]


def _first_kept(loaded: _Loaded, changes: _Changes) -> str:
    """The name of something that differs from how loading the site's data left it, if any."""
    for part in (*changes, *loaded.changes):
        before, now = loaded.changes.get(part, part.start), changes.get(part, part.start)
        if not now.matches(before):
            old = dict(_named(part, before))
            new = (name for name, value in _named(part, now) if old.get(name, old) is not value)
            return next(new, part.name)
    return next((part.name for part in loaded.made.changes()), "")
