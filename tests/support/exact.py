"""Made-up patients at skewed sites, and exact fits of them in memory."""

import json
from functools import partial

import numpy as np
import pandas as pd

from fedstride.common.analysis.columns import SiteColumns
from fedstride.common.analysis.description import describe
from fedstride.common.job.schema import Job
from fedstride.common.site import Site
from fedstride.common.training.loading import seed_everything
from fedstride.table import Table
from tests.support.analysis import ask

PREDICTORS = ["age", "income", "stage"]
MODELS = {
    "linear": {"label": "pressure"},
    "logistic": {"label": "ill"},
    "poisson": {"label": "visits"},
    "cox": {"label": "died", "time": "days"},
}


def patients(count=420):
    """Sites go by age, and `income` has gaps. Times have ties."""
    random = np.random.default_rng(0)
    age, income = np.sort(random.normal(60, 12, count)), random.lognormal(10, 0.6, count).round()
    stage = random.choice(["I", "II", "III"], count)
    risk = (age - 60) / 20 - income / 1e5 + 0.6 * (stage == "III")
    days, followed = random.exponential(40 * np.exp(-risk)), random.uniform(0, 150, count)
    return pd.DataFrame(
        {
            "site": np.searchsorted([count / 7, count / 2], np.arange(count)),
            "age": age.round(1),
            "income": np.where(random.random(count) < 0.05, np.nan, income),
            "stage": stage,
            "pressure": (130 + 9 * risk + random.normal(0, 8, count)).round(1),
            "ill": np.where(random.logistic(size=count) < risk, "yes", "no"),
            "visits": random.poisson(np.exp(1 + risk)),
            "days": np.ceil(np.minimum(days, followed)),
            "died": (days < followed).astype(int),
        }
    )


def write_sites(folder, table):
    paths = {folder / f"site-{site}.csv": rows for site, rows in table.groupby("site")}
    for path, rows in paths.items():
        rows.to_csv(path, index=False)
    return list(paths)


def make_job(model, **keys):
    options = {"model": model, "use": PREDICTORS} | MODELS[model] | keys.pop("options", {})
    usual = {"task": "fedstride.table:Table", "rounds": 30, "workers": {"count": 3}}
    return Job.model_validate(usual | {"options": options} | keys)


def fit(folder, table, model, *, floor=10, heard=None, rounds=30, **options):
    """Writes the results into `folder`. Returns fit.json's content, and the coordinator's task."""
    job, paths, sites = (
        make_job(model, rounds=rounds, options=options),
        write_sites(folder, table),
        {},
    )
    for index, path in enumerate(paths):
        own, site = Table(**job.options), Site(path.stem, path, index, len(paths))
        seed_everything(0, "data", index)
        columns = SiteColumns(own.describe(site), own.persons(site), floor, own.keys)
        sites[site.name] = columns.answer, partial(own.answer, site, floor=floor)
    task = Table(**job.options)
    task.job_defaults(job, folder)
    description = ask(describe(task.keys, task.label), {x: own[0] for x, own in sites.items()})
    (folder / "description.json").write_text(description.model_dump_json(exclude_defaults=True))
    task.description = description.model_dump(exclude_defaults=True)["pooled"]
    found = ask(task.fit(description), {name: own[1] for name, own in sites.items()}, heard)
    task.fitted = found.fitted
    for name, content in found.files.items():
        (folder / name).write_bytes(content)
    return json.loads(found.files["fit.json"]), task
