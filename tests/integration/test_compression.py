import signal
from functools import partial

import numpy as np
import pytest

from fedstride.common.storage.blobs import CHUNK, save
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.packing import Packing, TensorSpec
from tests.support import points
from tests.support.faults import die
from tests.support.federation import Federation
from tests.support.reference import sketch_bytes
from tests.support.tasks import UNTOUCHED, Menagerie, bits

# Net's layers have 5 and 9 inputs with their biases, and sketches of rank 2 and 4.
SKETCH_UP, SKETCH_DOWN = sketch_bytes((3 + (5 + 2) * 2) + (3 + (9 + 4) * 4))


class Channel:
    """A sender and a receiver of one float32 tensor, which starts at zero."""

    def __init__(self, folder, count, bits):
        self.folder, self.residual = folder, None
        self.codec = Codec(Packing([TensorSpec(("w",), "float32", (count,), "trainable")]), bits)
        self.held = self.put([bytes(4 * count)])

    def put(self, pieces):
        return self.folder / save(self.folder, pieces).digest

    def send(self, move):
        target = (np.fromfile(self.held, "f4") + np.float32(move)).tobytes()
        difference, owed = self.codec.encode(
            self.held, [target], self.residual, partial(save, self.folder)
        )
        assert sum(map(len, difference)) == self.codec.size
        self.residual = self.folder / owed.digest
        self.held = self.put(self.codec.apply(self.held, self.put(difference)))
        return np.fromfile(self.held, "f4")


def test_four_bits_by_hand(tmp_path):
    # The scale is 7 / 7. A quarter is too small to send, until three of them are owed.
    channel = Channel(tmp_path, 4, bits=4)
    received = [channel.send([7, -7, 0.25, 0]).tolist() for _ in range(3)]
    assert received == [[7, -7, 0, 0], [14, -14, 0, 0], [21, -21, 1, 0]]
    assert np.fromfile(channel.residual, "f4").tolist() == [0, 0, 0.25, 0]  # to take back


@pytest.mark.parametrize(("bits", "ratio"), [(8, 3.8), (4, 7)])
def test_errors_do_not_add_up(tmp_path, bits, ratio):
    count = CHUNK // 4 + 1001
    channel, moves = (
        Channel(tmp_path, count, bits),
        np.random.default_rng(0).uniform(-1, 1, (12, count)),
    )
    for move in moves:
        received = channel.send(move)
    half_a_step = 0.5 / (2 ** (bits - 1) - 1.5)  # for a move of 1 plus what is owed
    assert np.abs(received - moves.sum(0)).max() < half_a_step + 1e-5
    assert 4 * count / channel.codec.size > ratio


def compressed(fed, rounds=4, count=2, **workers):
    sections = {"options": {"ballast": 600_000}, "transport": {"compression": "int4"}}
    return fed.job("Net", rounds, count, workers=workers, **sections)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("calm")) as fed:
        compressed(fed).run().succeeds()
    return fed


def test_both_directions_shrink_after_the_first_round(calm, undisturbed):
    for number, (small, whole) in enumerate(zip(calm.lines(), undisturbed.lines(), strict=True)):
        assert whole["bytes_up"] / small["bytes_up"] > 7
        assert whole["bytes_down"] - small["bytes_down"] == (
            whole["bytes_up"] - small["bytes_up"] if number else 0
        )
        if number:
            assert small["bytes_down"] == small["bytes_up"] + 2 * (SKETCH_DOWN - SKETCH_UP)


@pytest.mark.parametrize(
    ("victim", "fault"),
    [
        ("site-0", die(points.after_saving_site_state, 2)),
        ("site-0", die(points.after_upload, 2)),
        ("site-0", die(points.before_rebuilding_global, 3)),
        ("coordinator", die(points.after_saving_next_global, 2)),
        ("coordinator", die(points.after_commit, 2)),
    ],
)
def test_residuals_survive_a_kill(fed, calm, victim, fault):
    compressed(fed).invite("site-0")
    start = {"coordinator": fed.coordinator, "site-0": partial(fed.worker, "site-0")}
    doomed = start[victim](setup=fault)
    others = [fed.worker("site-1"), *(each() for name, each in start.items() if name != victim)]
    assert doomed.wait() == -signal.SIGKILL
    for process in (start[victim](), *others):
        process.succeeds()
    assert fed.outcome() == calm.outcome()


def test_a_worker_that_is_behind_takes_the_smaller_way(fed):
    compressed(fed, rounds=30, count=5, per_round=1).run().succeeds()
    lines, last = fed.lines(), {}
    whole, step = lines[0]["bytes_down"], lines[0]["bytes_up"] - SKETCH_UP
    gaps = []
    for line in lines:
        [name] = line["workers"]
        gaps.append(line["round"] - last.get(name, -100))
        last[name] = line["round"]
        sketch = SKETCH_DOWN if line["round"] > 1 else 0
        assert line["bytes_down"] == min(gaps[-1] * step, whole) + sketch
    assert any(1 < gap < 8 for gap in gaps) and any(8 <= gap < 100 for gap in gaps)


@pytest.mark.parametrize("compression", ["int8", "int4"])
def test_buffers_stay_exact_and_untouched_tensors_untouched(tmp_path, compression):
    models = []
    for name in ("none", compression):
        with Federation(tmp_path / name) as fed:
            fed.job("Zoo", 1, 2, transport={"compression": name}).run().succeeds()
            models.append(fed.model())
    exact, near = models
    for name in {name for name, _ in Menagerie().named_buffers()} | UNTOUCHED - {"frozen"}:
        assert bits(near[name]) == bits(exact[name])
    assert near["in_bfloat16"].tolist() == pytest.approx(exact["in_bfloat16"].tolist(), abs=0.02)
    assert near["in_complex64"].tolist() == pytest.approx(exact["in_complex64"].tolist(), abs=0.02)


def test_a_nan_is_found_through_compression(fed):
    fed.job("Bowl", 1, 1, local={"lr": 1e300, "steps": 3}, transport={"compression": "int8"})
    fed.run().fails("tensor w holds NaN")
