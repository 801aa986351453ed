"""The usual task, in a worker that notes the CPU seconds of each upload's auditing."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.programs.task import AddOne
from fedstride.common.storage.blobs import Blob
from fedstride.worker.audit import chain, log

_seconds: Counter[str] = Counter()


class Audited(AddOne):
    pass


def _timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        began = time.thread_time()
        result = function(*arguments, **keywords)
        _seconds[name] += time.thread_time() - began
        return result

    return call


_timed_close = _timed("close", log.RecordedUpload.close)


def _close(upload: log.RecordedUpload) -> None:
    _timed_close(upload)
    if upload.blob:
        with Path("audit-seconds.jsonl").open("a") as file:
            print(json.dumps(_seconds), file=file)
    _seconds.clear()


log.Blob = type("TimedBlob", (), {"of": _timed("hash", Blob.of)})
log.RecordedUpload.__init__ = _timed("record", log.RecordedUpload.__init__)
log.RecordedUpload.close = _close
chain.Chain.sync = _timed("sync", chain.Chain.sync)
