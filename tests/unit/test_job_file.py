import math

import pytest

from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import _fields, read_job
from fedstride.common.job.schema import Job, Recipe
from fedstride.common.job.wire import from_table, to_table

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
    assert (job.algorithm.name, job.workers.lease) == ("stride-plus", 30)
    assert job.algorithm.arguments() == {"momentum": 0.85, "precondition": True}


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
        ("rounds=true", "rounds accepts a whole number, 0 or more, not True"),
        ("local.lr=nan", "local.lr accepts a number"),
        ("task=task.py", 'task accepts "file.py:Class" or "package.module:Class"'),
        ("workers.per_round=5", "workers.per_round accepts at most workers.count, 4"),
        ("workers.quorum=5", "workers.quorum accepts at most the 4 chosen"),
        ('workers.data=["a"]', "workers.data lists 1 paths"),
        ("local={epochs=1,steps=1}", "one of local.epochs, local.steps and"),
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
        (["algorithm.name=scaffold", "local.schedule=cosine"], "one learning rate for every"),
        (["algorithm.name=scaffold", "local.warmup=0.5"], "one learning rate for every"),
        (["privacy.per_example.epsilon=1", "local.clip=1"], "bounds each example's already"),
        (["privacy.per_example.epsilon=1", "local.accumulate=2"], "raise local.batch_size"),
        (["privacy.per_example.epsilon=1", "local.precision=float16"], 'use "bfloat16"'),
        (["rounds=5", "local.warmup=5"], "counts rounds, not steps, and must be below rounds, 5"),
        (["algorithm.max_share=0.2"], "at least 1/4 with 4 workers"),
        (["algorithm={name='fedavgm', momentum=0.6, worker_momentum=0.5}"], "is 1.1, and must"),
        (["algorithm={name='fedavgm', momentum=0, lr=2, worker_momentum=0.5}"], "add up to diverg"),
    ],
)
def test_settings_that_cannot_work_together_are_refused_with_the_reason(read, settings, reason):
    with pytest.raises(FedstrideError, match=reason):
        read(LEAST, *settings)


def test_a_table_is_merged_key_by_key(read):
    text = LEAST + "[privacy.per_site]\nepsilon=1\ndelta=1e-9\nclip=0.01\n[options.net]\nwidth=8"
    for setting in ("privacy.per_site={epsilon=3}", "privacy={per_site={epsilon=3}}"):
        job = read(text, setting, "options={net={depth=2}}")
        assert job.privacy.per_site.model_dump() == {"epsilon": 3, "delta": 1e-9, "clip": 0.01}
        assert job.options == {"net": {"width": 8, "depth": 2}}


def test_default_removes_a_key_and_is_text_within_options(read):
    text = LEAST + "[privacy]\nsecure_aggregation=true\nrange=2\n[options]\nwidth=8"
    assert read(text, "privacy=default", "options=default") == read(LEAST)
    assert read(text, "options.width=default").options == {"width": "default"}


def test_a_key_replaces_the_one_that_it_stands_in_for(read):
    assert read(LEAST + "[local]\nepochs=2", "local={steps=7}").local.epochs is None
    text = LEAST + "[algorithm]\nname='stride'\nbeta=0.01"
    assert read(text, "algorithm.momentum=0.5").algorithm.arguments()["beta"] is None
    own = read(text, "algorithm.name=own.py:Own", "algorithm.momentum=0.5")
    assert own.algorithm.arguments() == {"momentum": 0.5, "beta": 0.01}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("two words", "two words"),
        ('"say  rounds=9 twice"', "say  rounds=9 twice"),
        ('["my file.csv", "b.csv"]', ["my file.csv", "b.csv"]),
        ("{x = 1, y = 2}", {"x": 1, "y": 2}),
        ("[unclosed", "[unclosed"),
    ],
)
def test_settings_add_to_those_of_the_environment(read, monkeypatch, text, value):
    monkeypatch.setenv("FEDSTRIDE_SET", f" seed=1 options.a={text}  {MASKS}\nlocal.lr=0.3 ")
    job = read(LEAST, "seed=2")
    assert (job.seed, job.options, job.rounds) == (2, {"a": value}, 3)
    assert (job.privacy.secure_aggregation, job.local.lr) == (True, 0.3)


SCRIPTS = ["task=default", "weights=w.safetensors"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["privacy.range=16"], "privacy.range does nothing without privacy.secure_aggregation"),
        ([MASKS, NOISE, "privacy.range=2"], "privacy.range does nothing with privacy.per_site"),
        (
            ["algorithm={name='stride', momentum=0.5, beta=0.01}"],
            "momentum does nothing beside algorithm.beta",
        ),
        (["algorithm.beta=0.01"], "beta is for stride, not stride-plus; remove it, or change"),
        (["algorithm={aggregate='median', max_share=0.5}"], "max_share does nothing with a median"),
        ([NOISE, "algorithm.max_share=0.5"], "max_share does nothing under differential privacy"),
        (["algorithm={name='a.py:A', mu=1, options={mu=2}}"], "mu does nothing beside the option"),
        (["stop={target=1, min_change=0.1}"], "stop.min_change does nothing without stop.patience"),
        ([*SCRIPTS, "local.steps=3"], "local.steps does nothing in a job that names weights"),
        ([*SCRIPTS, "local.epochs=3"], "local.epochs does nothing"),
        ([*SCRIPTS, "local.batch_size=3"], "local.batch_size does nothing"),
        ([*SCRIPTS, "local.clip=1"], "local.clip does nothing"),
        ([*SCRIPTS, "local.accumulate=2"], "local.accumulate does nothing"),
        ([*SCRIPTS, "local.precision=bfloat16"], "local.precision does nothing"),
        ([*SCRIPTS, "local.keep_optimizer=true"], "local.keep_optimizer does nothing"),
        ([*SCRIPTS, "workers={count=1, data=['a']}"], "workers.data does nothing"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(read, settings, message):
    with pytest.raises(FedstrideError, match=message):
        read(LEAST, *settings)


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm={name='fedavg', momentum=0.5, beta=0.01}"],
        ["stop={metric='loss', better='lower'}"],
        ["algorithm={norm_bound='median', max_share=0.5}"],
        [*SCRIPTS, "local.lr=0.1", "options.a=1"],
        [MASKS, "privacy.range=2"],
    ],
)
def test_a_sound_job_is_still_sound_once_stored_or_sent(read, settings):
    job = read(LEAST, *settings)
    assert Job.model_validate(job.model_dump()).model_dump() == job.model_dump()
    assert Recipe.model_validate(from_table(to_table(job.recipe()))).local.lr == job.local.lr


def beyond_each_bound():
    for key, field in _fields(Job):
        is_whole = "int" in str(field.annotation)
        for bound in field.metadata:
            for kind, step in (("ge", -1), ("gt", 0), ("le", 1), ("lt", 0)):
                if (edge := getattr(bound, kind, None)) is not None:
                    close = math.nextafter(edge, step * math.inf) if step else edge
                    yield key, edge + step if is_whole else close


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *beyond_each_bound(),
        ("workers.count", 10_001),
        ("algorithm.norm_bound", 0),
        *(
            (key, value)
            for key in ("workers.per_round", "workers.quorum", "local.epochs", "local.steps")
            for value in (0, 10**9 + 1)
        ),
        ("stop.patience", 0),
    ],
)
def test_every_bound_is_enforced(read, key, value):
    with pytest.raises(FedstrideError, match=f"{key} accepts .*, not {value}"):
        read(LEAST, f"{key}={value}")


def test_the_largest_job_is_accepted_and_no_larger(read):
    assert read(LEAST, "workers.count=10000").workers.count == 10_000
    assert read(LEAST, MASKS, "workers.count=1000").workers.chosen == 1000
    assert read(LEAST, "options.a=" + "x" * 262_000).options
    with pytest.raises(FedstrideError, match="256 KiB at most"):
        read(LEAST, "options.a=" + "x" * 2**18)
    with pytest.raises(FedstrideError, match="0 or more, up to 1000000000, not"):
        read(LEAST, "rounds=1000000001")
