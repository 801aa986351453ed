"""Builds and submits the NVFlare job, then checks it. Arguments: the work and the kits' folder."""

import json
import shutil
import sys
import time
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.fuel.flare_api.flare_api import new_secure_session

from benchmarks.work import Work

ADMIN = "admin@nvidia.com"  # the name of the kit that `nvflare poc prepare` makes
POLL_SECONDS = 0.05  # the defaults, of up to 2 seconds, would be most of a round


def export_job(work: Work) -> Path:
    # NVFlare exports a script from inside a package to one place and looks for it in another.
    shutil.copy(Path(__file__).with_name("nvflare_worker.py"), "trainer.py")
    # The fastest settings found for each size.
    small, large = work.megabytes < 10, work.megabytes > 200
    recipe = FedAvgRecipe(
        name="job",
        model={
            "class_path": "benchmarks.model.Model",
            "args": {"values_per_tensor": work.values_per_tensor},
        },
        min_clients=work.workers,
        num_rounds=work.rounds,
        train_script="trainer.py",
        train_args=work.to_argument(),
        server_expected_format=ExchangeFormat.PYTORCH,
        launch_external_process=small,
        enable_tensor_disk_offload=large,
        server_memory_gc_rounds=int(large),
        client_memory_gc_rounds=int(large),
    )
    recipe.add_server_config({"server": {"task_request_interval": POLL_SECONDS}})
    recipe.add_client_config({"default_task_fetch_interval": POLL_SECONDS})
    recipe.export(".")

    # The recipe has no argument for this one.
    path = Path("job/app/config/config_fed_server.json")
    config = json.loads(path.read_text())
    config["workflows"][0]["args"]["task_check_period"] = POLL_SECONDS
    path.write_text(json.dumps(config))
    return Path("job").absolute()


def main(work: Work, kits: Path) -> None:
    job = export_job(work)
    session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=120)
    try:
        # A job submitted before its sites have joined waits for the scheduler to try again.
        while len(session.get_system_info().client_info) < work.workers:
            time.sleep(POLL_SECONDS)
        job_id = session.submit_job(str(job))
        _, meta = session.monitor_job_and_return_job_meta(job_id)
        if meta["status"] != "FINISHED:COMPLETED":
            raise RuntimeError(f"the job ended as {meta['status']}")
        result = Path(session.download_job_result(job_id))
    finally:
        session.close()
    (checkpoint,) = result.rglob("FL_global_model.pt")
    work.check(torch.load(checkpoint, weights_only=True, mmap=True)["model"].values())


if __name__ == "__main__":
    main(Work.from_argument(sys.argv[1]), Path(sys.argv[2]))
