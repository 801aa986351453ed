"""Drives a real worker's decisions with scripted directives: no process, thread or gRPC."""

import numpy as np
import torch

import fedstride
from fedstride.common.job.schema import Job
from fedstride.common.job.wire import to_table
from fedstride.common.site import Site
from fedstride.common.storage.blobs import Blob
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.audit.log import Audit
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.loop import Plan, Worker
from fedstride.worker.privacy.policy import NO_POLICY
from fedstride.worker.rpc.directives import Directive
from fedstride.worker.storage.store import GlobalStore
from fedstride.worker.training.task_session import TaskSession

DONE = pb.Directive(end=pb.End())
FAILED = pb.Directive(end=pb.End(failure="it diverged"))


class Pull(fedstride.Task):
    """One step at rate 1/2 takes w half of the way to 4."""

    def model(self):
        return torch.nn.ParameterDict({"w": torch.zeros(1)})

    def train_data(self, site):
        return torch.utils.data.TensorDataset(torch.full([2], 4.0))

    def loss(self, model, batch):
        return ((model["w"] - batch[0]) ** 2).mean() / 2


class Bench:
    """Is the worker's link and its transfers. `serve` is one life of its process."""

    def __init__(self, folder, **keys):
        self.state = WorkerFolder(folder / "site")
        self.state.create()
        self.keys = {"local": {"lr": 0.5}, "algorithm": {"name": "fedavg"}} | keys
        self.directives, self.store = self, GlobalStore(self.state)
        self.globals, self.sent, self.verdicts = {}, [], []
        self.trainings = self.sessions = self.acknowledged = 0

    def assignment(self, number=1, w=0.0, attempt=1, **fields):
        data = np.float32([w]).tobytes()
        self.globals[blob := Blob.of([data])] = data
        round_id = pb.RoundId(run="r", round=number, attempt=attempt)
        fields = {"round_id": round_id, "start": blob.to_proto(), "train": True} | fields
        return pb.Directive(assignment=pb.Assignment(**fields))

    def directive(self, message, **keys):
        job = Job(task="t.py:T", rounds=2, workers={"count": 3}, **self.keys | keys)
        manifest = Weights(Pull.model(None)).manifest.to_proto()
        run_info = pb.RunInfo(run="r", recipe=to_table(job.recipe()), manifest=manifest, rounds=2)
        run_info.frozen.CopyFrom(Blob.of([]).to_proto())
        return Directive(run_info, message, b"")

    def serve(self, *script, policy=NO_POLICY):
        """Until the worker returns, or has taken all of the script."""
        self.audit = Audit(self.state)
        self.worker = Worker(self.state, self, self, self._plan, policy)
        return self.go_on(*script)

    def go_on(self, *script):
        """In the same life."""
        self.script = [x if isinstance(x, Directive) else self.directive(x) for x in script]
        self.worker.serve()
        return self

    def weights(self):
        return [np.frombuffer(data, "f4").item() for _, data in self.sent if data]

    def _plan(self, worker, directive):
        return Plan(lambda: self._open_session(directive.run_info))

    def _open_session(self, run_info):
        session = TaskSession(run_info, Pull, DeviceChoice("cpu"))
        session.take_site(Site("a", None, 0, 3))
        self.sessions, train = self.sessions + 1, session.train

        def counted(*arguments):
            self.trainings += 1
            return train(*arguments)

        session.train = counted
        return session

    # The link

    def take(self, patience):
        self.patience = patience
        return self.script.pop(0) if self.script else None

    def announce(self, run_info, news):
        pass

    def acknowledge_end(self):
        self.acknowledged += 1

    # The transfers

    def download(self, blob, directive):
        return self.store.obtain(blob, lambda offset: [self.globals[blob][offset:]])

    def upload(self, upload, directive):
        self.sent.append((upload.first, b"".join(upload.tensors)))
        return pb.Verdict(outcome=self.verdicts.pop(0) if self.verdicts else pb.Verdict.ACCEPTED)

    def close(self):
        pass
