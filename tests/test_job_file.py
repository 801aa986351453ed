import pytest

from fedstride.common.errors import FedstrideError
from fedstride.common.job_file import read_job
from fedstride.common.values import from_table, to_table

LEAST = 'task = "task.py:T"\nrounds = 3\n[workers]\ncount = 4\n'


@pytest.fixture
def read(tmp_path):
    def read(text, *settings):
        (tmp_path / "job.toml").write_bytes(text.encode())
        return read_job(tmp_path / "job.toml", settings)

    return read


def test_defaults(read):
    job = read(LEAST)
    assert (job.seed, job.local.batch_size, job.local.lr) == (0, 32, 0.05)
    assert (job.algorithm.name, job.workers.lease) == ("stride", 30)
    assert job.algorithm.arguments() == {"momentum": 0.8, "beta": None}


def test_as_windows_saves_it_and_people_type_it(read):
    clean = LEAST + '[algorithm]\nname = "fedavg"\n'
    assert read("\ufeff" + clean.replace("\n", "\r\n").replace("fedavg", "FedAvg")) == read(clean)


def test_settings_override_the_file(read):
    job = read(LEAST + "[local]\nepochs = 2", "local.steps=7", "local.lr=.5", "options.a.b=x y")
    assert (job.local.epochs, job.local.steps, job.local.lr) == (None, 7, 0.5)
    assert job.options == {"a": {"b": "x y"}}
    assert read(LEAST, "privacy.secure_aggregation=True").privacy.secure_aggregation


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "local.batchsize=3",
            "unknown key local.batchsize; the nearest known one is local.batch_size",
        ),
        ("lr=0.1", "the nearest known one is local.lr"),
        ("local.learning_rate=0.1", "the nearest known one is local.lr"),
        ("worker.count=1", "unknown key worker; the nearest known one is workers"),
        ("algorithm.momentum=1", "algorithm.momentum accepts a number from 0 to below 1, not 1"),
        ("algorithm.name=sgd", 'algorithm.name accepts "stride", "stride-plus", "fedavg"'),
        ("algorithm.trim=0.3", 'does nothing without aggregate = "trimmed-mean"'),
        ("rounds=true", "rounds accepts a whole number, 1 or more, not True"),
        ("local.lr=nan", "local.lr accepts a number"),
        ("task=task.py", 'task accepts "file.py:Class" or "package.module:Class"'),
        ("workers.per_round=5", "workers.per_round accepts at most workers.count, 4"),
        ("workers.quorum=5", "workers.quorum accepts at most the 4 chosen"),
        ('workers.data=["a"]', "workers.data lists 1 paths"),
        ("local={epochs=1,steps=1}", "local.epochs or local.steps, not both"),
        ("options.big=99999999999999999999", "options accepts whole numbers of up to 64 bits"),
        ("options.day=2020-01-01", "options accepts text, numbers"),
        ("options.deep=" + "[" * 20 + "]" * 20, "nested 16 deep at most"),
        ("algorithm.mu=0.1", "algorithm.mu is for fedprox, fedacg, not stride"),
        ("algorithm.norm_bound=mean", 'algorithm.norm_bound accepts a number above 0, or "median"'),
        ("privacy.epsilon=3", "the nearest known one is privacy.per_site.epsilon"),
        ("privacy.per_site.clip=3", "privacy.per_site.epsilon is required"),
        ("rounds", "--set takes KEY=VALUE"),
        ("rounds.x=1", "rounds is not a table"),
    ],
)
def test_a_bad_key_is_named_with_what_it_accepts(read, setting, message):
    with pytest.raises(FedstrideError) as caught:
        read(LEAST, setting)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "task is required.*rounds is required.*workers.count is required"),
        ("rounds = = 3", "not valid TOML.*line 1"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=["empty", "syntax", "deep", "huge"],
)
def test_a_bad_file(read, text, message):
    with pytest.raises(FedstrideError, match=message):
        read(text)


def test_options_reach_workers_with_their_types_and_order():
    options = {"z": 1, "a": 1.0, "t": True, "list": [[], {}, "", 0, None], "b": {"y": -2, "x": ""}}
    assert repr(from_table(to_table(options))) == repr(options)


MASKS, NOISE = "privacy.secure_aggregation=true", "privacy.per_site.epsilon=1"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ([MASKS, "algorithm.aggregate=median"], "which masks hide"),
        ([MASKS, "algorithm.norm_bound=1"], "which masks hide"),
        ([MASKS, "transport.compression=int8"], "do not compress"),
        ([MASKS, "algorithm.max_share=1"], "a dropout would change the shares"),
        (["algorithm={name='scaffold', max_share=1}"], "a large site would reach"),
        ([MASKS, "workers.quorum=1"], "a sum of one"),
        ([MASKS, "workers.count=1001"], "set workers.per_round"),
        ([MASKS, NOISE, "workers.per_round=2"], "too few to open"),
        ([NOISE, "algorithm.aggregate=trimmed-mean"], "sized for a mean"),
        ([NOISE, "workers.per_round=2", "workers.quorum=2"], "any number of sites"),
        ([NOISE, "algorithm.name=scaffold"], "no noise covers"),
        (["algorithm.max_share=0.2"], "at least 1/4 with 4 workers"),
        (["algorithm={name='fedavgm', momentum=0.6, worker_momentum=0.5}"], "is 1.1, and must"),
        (["algorithm={name='fedavgm', momentum=0, lr=2, worker_momentum=0.5}"], "add up to diverg"),
    ],
)
def test_settings_that_cannot_work_together_are_refused_with_the_reason(read, settings, reason):
    with pytest.raises(FedstrideError, match=reason):
        read(LEAST, *settings)
