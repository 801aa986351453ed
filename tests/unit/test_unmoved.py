import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.storage.blobs import CHUNK
from fedstride.common.tensors.deltas import find_unmoved, restore
from fedstride.common.tensors.packing import Packing, TensorSpec

SIZES = st.sampled_from([0, 1, 5, CHUNK - 1, CHUNK, 2 * CHUNK + 1])


@given(st.lists(st.tuples(SIZES, st.sampled_from([None, 0, -1])), min_size=1, max_size=5))
def test_only_a_tensor_with_no_change_in_any_block_is_restored(tmp_path_factory, tensors):
    packing = Packing(TensorSpec(("t",), "uint8", (size,), "trainable") for size, _ in tensors)
    start = tmp_path_factory.getbasetemp() / "start"
    start.write_bytes(bytes(packing.size))
    mean, expected = np.zeros((2, packing.size), np.uint8)
    for (size, changed), offset in zip(tensors, packing.offsets, strict=True):
        if size and changed is not None:
            mean[offset + changed % size] = 1
            expected[offset : offset + size] = 7
    pieces = (mean[span.start : span.stop].data for span in packing.blocks)
    found = list(find_unmoved(packing, start, pieces))
    assert b"".join(piece for _, piece, _ in found) == mean.tobytes()
    restored = [restore(b"\7" * span.size, piece, unmoved) for span, piece, unmoved in found]
    assert b"".join(restored) == expected.tobytes()
