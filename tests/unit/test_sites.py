"""The sites' database, its migration, and invitations for a list of names."""

import json
import os
import shutil
import stat

import pytest
from click.testing import CliRunner

from fedstride.cli import administer
from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.transport.credentials import Credential
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import site_table
from fedstride.coordinator.membership.invitations import adopt_sites, open_authority
from fedstride.coordinator.membership.site_table import Entry
from fedstride.coordinator.membership.sites import Enrolment, Sites, add_invitations, revoke

OLD = [Entry("a", 0, "key", "used", 5.5, True), Entry("é", 1), Entry("c", 2, None, "new", 9.0)]


@pytest.fixture
def state(tmp_path):
    (state := CoordinatorFolder(tmp_path / "state ?#%")).create()
    return state


@pytest.fixture
def old(state):
    (state.path / "fedstride.json").write_text('{"role": "coordinator", "format": 1}')
    sites = [{key: getattr(entry, key) for key in Entry.__slots__} for entry in OLD]
    state.format_1_sites.write_text(json.dumps({"sites": sites}))
    return state


def test_a_copy_follows_each_edit_though_the_files_time_stands_still(state):
    add_invitations(state, {"a": "1", "b": "2"}, 1)
    sites, written = Sites(state), state.sites.stat().st_mtime_ns
    revoke(state, "a")
    add_invitations(state, {"c": "3"}, 1)
    os.utime(state.sites, ns=(written, written))
    sites.refresh()
    assert [(x.name, x.invitation) for x in sites.entries] == [("a", None), ("b", "2"), ("c", "3")]


def test_a_copy_follows_a_backup_that_is_put_back(state):
    add_invitations(state, {"a": "1"}, 1)
    backup = shutil.copy(state.sites, state.path / "backup")
    revoke(state, "a")
    sites = Sites(state)
    backup.replace(state.sites)
    sites.refresh()
    assert not sites.entries[0].revoked


def test_a_refused_enrolment_leaves_the_others_of_its_transaction(state):
    add_invitations(state, {"a": "1", "b": "2"}, 1)
    asked = [Enrolment(0, "1", "first"), Enrolment(0, "1", "second"), Enrolment(1, "2", "own")]
    Sites(state).enrol(asked)
    assert [each.refusal is None for each in asked] == [True, False, True]
    assert [entry.key for entry in Sites(state).entries] == ["first", "own"]


def test_the_database_and_its_journal_are_private(state):
    add_invitations(state, {"a": "1"}, 1)
    with site_table.transaction(state.sites, writes=True) as table:
        table.put(Entry("b", 1))
        modes = [stat.S_IMODE(path.stat().st_mode) for path in state.path.glob("sites.db*")]
    assert modes == [0o600, 0o600]


def test_damage_to_the_database_is_named_or_else_changes_no_site(state):
    site_table.create(state.sites, OLD)
    good = state.sites.read_bytes()
    used = [place for place, byte in enumerate(good) if byte][::3]
    flipped = [good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :] for place in used]
    for content in [*flipped, b"", good[:4096], good[:-4096], good[:-9]]:
        with state.sites.open("r+b") as file:
            file.truncate(file.write(content))
        try:
            assert Sites(state).entries == OLD and len(content) == len(good)
        except FedstrideError as error:
            assert "sites.db is damaged" in str(error)


def test_reading_or_adopting_the_sites_of_format_1_leaves_them_as_they_are(old, tmp_path):
    open_authority(old)
    adopt_sites(new := CoordinatorFolder(tmp_path / "new"), old)
    assert Sites(old).entries == Sites(new).entries == OLD
    assert (old.format(), old.sites.exists(), new.sites.exists()) == (1, False, True)


def test_a_crash_at_any_step_of_the_migration_loses_nothing(old, tmp_path, monkeypatch):
    crashed = []  # the folder as it is around each write

    def keep(*_):
        crashed.append(shutil.copytree(old.path, tmp_path / str(len(crashed))))

    monkeypatch.setattr(files, "sync", keep)
    old.migrate()
    monkeypatch.setattr(files, "sync", lambda *_: None)
    assert len(crashed) == 8
    for state in map(CoordinatorFolder, [*crashed, old.path]):
        assert Sites(state).entries == OLD
        state.create()
        add_invitations(state, {"d": "4"}, 1)
        assert Sites(state).entries[:-1] == OLD
        assert (state.format(), state.format_1_sites.exists()) == (2, False)
        state.check()
        state.sites.unlink()
        with pytest.raises(FedstrideError, match=r"sites\.db is missing"):
            Sites(state)


def invite(state, *arguments):
    where = ["--state", state.path, "--advertise", "127.0.0.1:1"]
    return CliRunner().invoke(administer.invite, list(map(str, [*arguments, *where])))


def test_each_name_of_a_list_gets_a_private_file(state, tmp_path):
    (names := tmp_path / "names").write_bytes("\ufeffSt. Anne\r\n\r\n é \r\n".encode())
    assert invite(state, "a", "--names", names, "--out-dir", tmp_path / "out").exit_code == 0
    assert [entry.name for entry in Sites(state).entries] == ["a", "St. Anne", "é"]
    paths = [tmp_path / f"out/{name}.invite" for name in ("a", "St. Anne", "é")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
    assert len({Credential.from_invitation(path.read_text()).key for path in paths}) == 3


@pytest.mark.parametrize("name", ["../b", "b/c", ".b", "A", "a", "x" * 65, "🏥" * 64])
def test_one_name_that_gives_no_file_of_its_own_stops_the_whole_list(state, tmp_path, name):
    result = invite(state, "a", name, "--out-dir", tmp_path / "out")
    assert isinstance(result.exception, FedstrideError)
    assert not Sites(state).entries and not list(tmp_path.rglob("*.invite"))


@pytest.mark.parametrize("given", [[], ["a", "b"], ["a", "b", "--out", "one"]])
def test_several_invitations_are_never_printed_or_put_in_one_file(state, given):
    assert invite(state, *given).exit_code == 2
