"""No damage to a state folder goes unnoticed, or destroys anything."""

import json

import pytest
from pydantic import BaseModel

from fedstride.common import files
from fedstride.common.errors import FedstrideError
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.status import read_status


class Spent(BaseModel, extra="forbid"):
    rounds: int = 0


def test_every_flipped_bit_cut_and_edit_of_a_record_is_refused(tmp_path):
    path = tmp_path / "record.json"
    files.write_record(path, Spent(rounds=6))
    assert files.read_record(path, Spent).rounds == 6
    good = path.read_bytes()
    number = int.from_bytes(good, "big")
    flipped = [(number ^ 1 << bit).to_bytes(len(good), "big") for bit in range(8 * len(good))]
    edited = json.dumps(json.loads(good) | {"rounds": 2}, sort_keys=True).encode()
    for content in [*flipped, *(good[:size] for size in range(len(good))), edited]:
        path.write_bytes(content)
        with pytest.raises(FedstrideError, match=r"record\.json is damaged"):
            files.read_record(path, Spent)


def test_a_record_of_format_1_has_no_digest_and_opens(tmp_path):
    (tmp_path / "record.json").write_text('{"rounds":6}')
    assert files.read_record(tmp_path / "record.json", Spent).rounds == 6


def test_only_the_process_that_locks_a_folder_moves_it_to_format_2(tmp_path):
    marker, state = tmp_path / "fedstride.json", CoordinatorState(tmp_path)
    marker.write_text(released := '{"role":"coordinator","format":1}')
    assert read_status(state).state == "stopped"
    assert (list(tmp_path.iterdir()), marker.read_text()) == ([marker], released)
    with state.locked():
        assert json.loads(marker.read_text())["format"] == 2
