"""The chunk and manifest readers, fed damaged input."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.storage.blobs import CHUNK, Blob, rechunk
from fedstride.common.storage.partial_file import PartialFile, SpareFiles
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import Packing, TensorSpec
from fedstride.common.training.weights import Weights
from fedstride.common.transport.grpc_io import frame, reader
from fedstride.coordinator.aggregation.spool import Damaged, Defect, SpoolWriter
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.storage.store import GlobalStore
from tests.support.tasks import Menagerie

DATA = np.arange(CHUNK // 4 * 2 + 3, dtype="float32").tobytes()
BLOB = Blob.of([DATA])
PACKING = Packing([TensorSpec(("x",), "float32", (len(DATA) // 4,), "trainable")])
MANIFEST = Weights(Menagerie()).manifest


@st.composite
def damaged(draw, data):
    at, length = draw(st.integers(0, len(data) - 1)), draw(st.integers(0, 4))
    spliced = data[:at] + draw(st.binary(max_size=4)) + data[at + length :]
    return draw(st.sampled_from([spliced, data[:at]]))


@st.composite
def damaged_chunks(draw):
    chunks = list(rechunk([draw(damaged(DATA)) if draw(st.booleans()) else DATA]))
    picks = st.lists(st.sampled_from([*range(len(chunks)), None]), max_size=5)
    order = draw(picks) if draw(st.booleans()) else range(len(chunks))
    return [b"" if index is None else chunks[index] for index in order]


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def emptied():
        for path in filter(Path.is_file, folder.rglob("*")):
            path.unlink()
        return folder

    return emptied


def writer(folder):
    (folder / "global").write_bytes(DATA)
    return SpoolWriter(folder / "spool", PACKING, folder / "global", None, SpareFiles())


@given(st.lists(st.sampled_from([0, 1, 7, CHUNK - 1, CHUNK, CHUNK + 1]), max_size=6))
def test_rechunking_keeps_the_bytes(sizes):
    pieces = [bytes([index]) * size for index, size in enumerate(sizes)]
    chunks = list(rechunk(pieces))
    assert b"".join(chunks) == b"".join(pieces)
    assert all(len(chunk) == CHUNK for chunk in chunks[:-1]) and b"" not in chunks


@given(st.sampled_from([0, 1, 127, 128, 16383, 16384, CHUNK, 2**21]), st.binary(max_size=3))
def test_framing_by_hand_agrees_with_protobuf(size, tail):
    for kind in (pb.DownloadPart, pb.UploadPart):
        encoded = frame([DATA[:size], tail])
        assert encoded == kind(chunk=DATA[:size] + tail).SerializeToString()
        assert reader(kind)(encoded) == DATA[:size] + tail
        closing = kind(closing=BLOB.to_proto())
        assert reader(kind)(encoded + closing.SerializeToString()) == closing


def test_a_spare_is_written_over_and_leaves_nothing_behind(new_folder):
    folder, spares = new_folder(), SpareFiles()
    (folder / "old").write_bytes(bytes(4 * CHUNK))
    spares.restock(folder.iterdir())
    incoming = PartialFile(folder / "new", len(DATA), spares)
    incoming.add(DATA[:CHUNK])
    incoming.settle()
    assert [path.read_bytes() for path in folder.iterdir()] == [DATA[:CHUNK]]
    assert PartialFile(folder / "new", len(DATA), spares).resumed_at == CHUNK


@given(damaged_chunks())
def test_the_spool_takes_an_update_only_if_it_is_whole(new_folder, chunks):
    folder = new_folder()
    receiver = writer(folder)
    try:
        for chunk in chunks:
            receiver.add(chunk)
        receiver.close(BLOB.size, BLOB.digest)
    except Defect:
        assert chunks != list(rechunk([DATA]))
    else:
        assert (folder / "spool").read_bytes() == DATA


@given(damaged(DATA))
def test_damage_in_the_spool_is_not_blamed_on_the_worker(new_folder, left_by_a_crash):
    folder = new_folder()
    (folder / "spool").write_bytes(left_by_a_crash)
    for _ in range(2):
        receiver = writer(folder)
        for chunk in rechunk([DATA[receiver.incoming.resumed_at :]]):
            receiver.add(chunk)
        with suppress(Damaged):
            receiver.close(BLOB.size, BLOB.digest)
    assert (folder / "spool").read_bytes() == DATA


@settings(max_examples=40)
@given(damaged(DATA), st.sampled_from(["", ".part"]))
def test_a_worker_mends_a_damaged_global(new_folder, left_by_a_crash, suffix):
    (folder := WorkerFolder(new_folder())).globals.mkdir(exist_ok=True)
    (folder.globals / (BLOB.digest + suffix)).write_bytes(left_by_a_crash)
    store = GlobalStore(folder)
    assert store.obtain(BLOB, lambda offset: rechunk([DATA[offset:]])).read_bytes() == DATA


@settings(max_examples=40)
@given(damaged_chunks().filter(lambda chunks: b"".join(chunks) != DATA))
def test_a_worker_never_takes_a_damaged_download(new_folder, chunks):
    store = GlobalStore(WorkerFolder(new_folder()))
    with pytest.raises(FedstrideError, match="does not match its digest"):
        store.obtain(BLOB, lambda offset: chunks)
    assert store.find(BLOB) is None


@settings(max_examples=1000)
@given(damaged(MANIFEST.encoded))
def test_a_damaged_manifest_is_refused_or_seen_to_differ(encoded):
    with suppress(DecodeError, FedstrideError):
        manifest = Manifest.from_proto(pb.Manifest.FromString(encoded))
        assert (manifest.difference(MANIFEST, "a", "b") is None) == (manifest == MANIFEST)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([str(index) for index in range(limits.TENSORS + 1)], "the limit is 50000"),
        (["x" * 1025], "over 1024 characters"),
        ([f"{index:1000}" for index in range(4000)], "over 3 MiB"),
        (["x", "x"], "repeats a name"),
    ],
    ids=["count", "name", "size", "repeat"],
)
def test_manifest_limits(names, message):
    tensors = [pb.Tensor(names=[name], dtype="int8", role=pb.Tensor.BUFFER) for name in names]
    with pytest.raises(FedstrideError, match=message):
        Manifest.from_proto(pb.Manifest(tensors=tensors))


def test_a_digest_cannot_name_a_path():
    with pytest.raises(FedstrideError, match="not a digest"):
        Blob.from_proto(pb.Blob(size=1, digest="../identity.json"))
