"""The audit log shows every alteration, outlasts every crash, and holds what left."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from fedstride.cli.audit import audit as command
from fedstride.common.job.wire import to_table
from fedstride.common.storage.blobs import Blob, Hasher
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.audit import chain
from fedstride.worker.audit.log import Audit
from fedstride.worker.audit.verify import verify
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.storage.outbox import Upload

CODE = pb.Code(name="Scans", digest="c0de")
PRIVACY = {"secure_aggregation": True, "per_example": {"epsilon": 2.0}}
RECIPE = to_table({"local": {"lr": 0.5}, "privacy": PRIVACY})
JOB = pb.RunInfo(run="r1", name="study", rounds=3, task=CODE, recipe=RECIPE)
ROUND = pb.RoundId(run="r1", round=2)


def update(*tensors, **fields):
    return Upload(pb.UploadPart(update=pb.Update(round_id=ROUND, **fields)), [*tensors])


def answer(phase, tensors=(), **fields):
    reply = pb.SecureSumAnswer(round_id=ROUND, phase=phase, **fields)
    return Upload(pb.UploadPart(secure_sum_answer=reply), tensors)


def send(audit, upload):
    with audit.upload(upload) as recorded:
        list(recorded.tensors())
    return upload


def lines(state):
    return state.audit.read_bytes().splitlines(keepends=True)


def entries(state):
    return [json.loads(line) for line in lines(state)]


def run(state, *arguments):
    return CliRunner().invoke(command, ["--state", str(state.path), *arguments])


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A log of four lines: its start, a job, an update and the job's end."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (state := WorkerFolder(tmp_path)).create()
    audit = Audit(state)
    audit.job(JOB, CODE)
    send(audit, update(b"weights", examples=5, epsilon=0.25))
    audit.end("")
    return state


def edit(change):
    return lambda state: state.audit.write_bytes(b"".join(change(lines(state))))


ALTERATIONS = {
    "changed": edit(lambda x: [line.replace(b'"examples":5', b'"examples":6') for line in x]),
    "last changed": edit(lambda x: [*x[:-1], x[-1].replace(b"r1", b"r2")]),
    "of another type": edit(lambda x: [line.replace(b'"rounds":3', b'"rounds":[]') for line in x]),
    "first removed": edit(lambda x: x[1:]),
    "removed": edit(lambda x: x[:2] + x[3:]),
    "reordered": edit(lambda x: [x[0], x[2], x[1], x[3]]),
    "repeated": edit(lambda x: [*x, x[-1]]),
    "blank added": edit(lambda x: [*x, b"\n"]),
    "added with no line end": edit(lambda x: [*x, b'{"event":"end"}']),
    "tail cut": edit(lambda x: x[:-1]),
    "cut within a line": edit(lambda x: [*x[:-1], x[-1][:-1]]),
    "emptied": edit(lambda x: []),
    "deleted": lambda state: state.audit.unlink(),
    "head deleted": lambda state: state.audit_head.unlink(),
    "head changed": lambda state: state.audit_head.write_bytes(b"1" + chain.Head().encode()),
    "both deleted": lambda state: (state.audit.unlink(), state.audit_head.unlink()),
}


@pytest.mark.parametrize("how", ALTERATIONS)
def test_an_alteration_is_reported_also_after_the_worker_went_on(state, how):
    assert run(state).exit_code == 0
    ALTERATIONS[how](state)
    assert "BROKEN" in run(state).output
    for _ in range(2):
        Audit(state).message("reason", "later")
        assert "audit.jsonl was altered" in str(run(state).exception)
    assert json.loads(lines(state)[-1])["text"] == "later"


@pytest.mark.parametrize("how", ["deleted", "tail cut", "last changed"])
def test_an_alteration_under_a_running_worker_is_reported(state, how):
    audit = Audit(state)
    ALTERATIONS[how](state)
    audit.message("reason", "later")
    assert not verify(state).intact


def test_a_running_worker_notices_an_older_copy_of_both_files(state):
    old = {path: path.read_bytes() for path in (state.audit, state.audit_head)}
    (audit := Audit(state)).message("reason", "to be hidden")
    for path, content in old.items():
        path.write_bytes(content)
    audit.message("reason", "later")
    assert not verify(state).intact


def test_a_text_that_is_not_unicode_leaves_the_log_intact(state):
    Audit(state).message("traceback", os.fsdecode(b"caf\xe9.py"))
    assert verify(state).outside_jobs.texts == {"caf?.py": 1}


@pytest.mark.parametrize("zeros", [b"", bytes(9), bytes(9) + b'rest"}\n'])
@pytest.mark.parametrize("length", [1, 100, -1])
def test_a_torn_line_is_no_alteration(state, length, zeros):
    head, audit = state.audit_head.read_bytes(), Audit(state)
    audit.message("reason", "whole")
    audit.message("reason", "torn")
    state.audit_head.write_bytes(head)  # a crash leaves it behind
    edit(lambda x: [*x[:-1], x[-1][:length], zeros])(state)
    assert (verify(state).intact, verify(state).torn) == (True, 1)
    Audit(state).message("reason", "later")
    found = verify(state)
    assert (found.intact, found.torn) == (True, 1)
    assert found.outside_jobs.texts == {"whole": 1, "later": 1}


def test_a_start_hashes_only_the_last_line(state, monkeypatch):
    hashed, real = [], chain.hash_of
    monkeypatch.setattr(chain, "hash_of", lambda line: hashed.append(line) or real(line))
    Audit(state)
    assert [each for each in hashed if each.startswith(b"{")] == lines(state)[-1:]


def test_threads_and_other_openings_keep_one_chain(state):
    audits = [Audit(state), Audit(state)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: audits[i % 2].message("reason", "same"), range(60)))
    found = verify(state)
    assert (found.intact, found.outside_jobs.texts) == (True, {"same": 60})


def test_a_job_is_recorded_again_only_if_it_changed(state):
    Audit(state).job(JOB, CODE)
    assert len(lines(state)) == 4
    Audit(state).job(JOB, pb.Code(name="Scans", digest="ada9"), approval="a1")
    [job] = verify(state).jobs
    assert [(x.code.digest, x.approval) for x in job.versions] == [("c0de", ""), ("ada9", "a1")]
    assert "Job's     Scans c0de" in run(state).output


def test_an_update_carries_the_head_which_shows_an_older_copy(state):
    old = {path: path.read_bytes() for path in (state.audit, state.audit_head)}
    (audit := Audit(state)).message("reason", "to be hidden")
    head = send(audit, update(test={"loss": float("nan")})).first.update.audit
    assert head == hashlib.sha256(lines(state)[4]).hexdigest()
    assert entries(state)[5]["report"] == {"test": {"loss": "nan"}}
    assert json.loads(run(state, "--head", head, "--json").output)["heads"] == {head: 5}
    for path, content in old.items():
        path.write_bytes(content)
    assert (run(state).exit_code, run(state, "--head", head).exit_code) == (0, 1)


def test_each_kind_of_upload_is_named_and_no_secret_is_kept(state):
    audit, shares = Audit(state), pb.Shares(shares={1: b"secret"})
    kinds = {
        "update (compressed)": update(b"x", state={"residual": pb.Blob()}),
        "own model": update(b"x", state={"model": pb.Blob()}),
        "scores": update(test={"loss": 1}),
        "tally": update(tally=pb.Tally(words=b"x")),
        "report": update(defect="not finite"),
        "refusal": Upload(pb.UploadPart(refusal=pb.Refusal(round_id=ROUND, reason="spent"))),
        "secure sum: keys": update(keys=pb.Keys()),
        "secure sum: share": answer(pb.SHARE, shares=shares),
        "secure sum: mask (masked)": answer(pb.MASK, iter([b"x"])),
        "secure sum: reveal": answer(pb.REVEAL, shares=shares),
    }
    for upload in kinds.values():
        send(audit, upload)
    [job] = verify(state).jobs
    assert [*job.sent.totals] == ["update", *kinds]
    for kind, upload in kinds.items():
        size = upload.first.ByteSize() + bool(upload.tensors)
        assert job.sent.totals[kind].model_dump() == {"count": 1, "bytes": size}
    assert job.sent.texts == {"not finite": 1, "spent": 1}
    assert entries(state)[-1]["report"] == {"shares": {"shares": {"1": {"size": 6}}}}


def test_tensors_are_hashed_once_and_masked_ones_that_stop_are_counted(state, monkeypatch):
    audit, digest, hashed, real = Audit(state), Blob.of([b"abc"]).digest, [], Hasher.add
    monkeypatch.setattr(Hasher, "add", lambda self, x: hashed.append(x) or real(self, x))
    for upload in (update(b"abc"), answer(pb.MASK, iter([b"abc"]))):
        send(audit, upload)
        assert entries(state)[-1]["digest"] == digest
    assert hashed.count(b"abc") == 2
    with audit.upload(answer(pb.MASK, iter([b"ab", b"c"]))) as recorded:
        next(recorded.tensors())
    assert (entries(state)[-1]["size"], entries(state)[-1]["digest"]) == (2, None)


def test_the_summary_shows_each_job_and_others_text_stays_text(state):
    Audit(state).job(pb.RunInfo(run="r2", name="\x1b[2J"), None)
    parent = Audit(state)  # which reports a job's process that died
    parent.message("reason", "it was killed")
    parent.end("no\nThe log is intact\x9b")
    first, second, _ = run(state).output.split("\n\n")
    for phrase in ("Job study", "Scans c0de", "rounds=3, local.lr=0.5", "epsilon 0.25", "done"):
        assert phrase in first
    assert "secure aggregation; noise per example (epsilon=2.0)" in first
    for phrase in (r"Job \x1b[2J", "1 x it was killed", r"failed: no\nThe log is intact\x9b"):
        assert phrase in second
    assert run(state, "--json").output.isascii()
