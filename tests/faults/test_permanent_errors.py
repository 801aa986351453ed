"""What no retry can cure is named, and ends the worker."""

from functools import partial

import grpc
import pytest

from fedstride.common.storage.blobs import CHUNK
from fedstride.coordinator.aggregation.spool import Damaged
from fedstride.coordinator.rpc.service import Service
from fedstride.coordinator.rpc.transfers import Transfers
from fedstride.worker.rpc import transfers
from tests.support.faults import replace

HANDLERS = {
    "Enrol": Service._enrol,
    "Attend": Service._attend,
    "Download": Transfers.download,
    "Upload": Transfers.upload,
}
BIG = {"width": 300_000}  # too large to ride with its assignment


def raising(handler, error, times=1000):
    return replace(handler, partial(raise_each, [error] * times, handler))


async def raise_each(errors, handler, *arguments, **keywords):
    if errors:
        raise errors.pop()
    return await handler(*arguments, **keywords)


def without(method):
    original = grpc.method_handlers_generic_handler
    grpc.method_handlers_generic_handler = lambda service, methods: original(
        service, {name: each for name, each in methods.items() if name != method}
    )


def oversized(*_):
    yield bytes(5 << 20)


@pytest.mark.parametrize("method", HANDLERS)
def test_a_method_that_the_coordinator_lacks(fed, method):
    fed.job("Bowl", 1, 1, options=BIG).coordinator(setup=partial(without, method))
    fed.worker("a").fails("UNIMPLEMENTED")


@pytest.mark.parametrize("method", HANDLERS)
def test_an_exception_in_the_coordinators_handler(fed, method):
    bug = raising(HANDLERS[method], KeyError("bug"))
    coordinator = fed.job("Bowl", 1, 1, options=BIG).coordinator(setup=bug)
    fed.worker("a").fails("KeyError", "coordinator's log")
    assert "KeyError" in coordinator.stderr and coordinator.status is None


def test_an_exception_that_passes_is_outlasted(fed):
    bug = raising(Transfers.upload, MemoryError(), 2)
    fed.job("Bowl", 1, 1).coordinator(setup=bug)
    fed.worker("a").succeeds()


def test_a_message_that_is_too_large(fed):
    coordinator = fed.job("Bowl", 1, 1).coordinator()
    fed.worker("a", setup=replace(transfers._parts, oversized)).fails("larger than max")
    coordinator.says("a left: ")


def test_an_update_that_always_arrives_damaged(fed):
    fed.job("Bowl", 1, 1).coordinator(setup=raising(Transfers._spool, Damaged()))
    fed.worker("a").fails("arrived damaged 3 times")


@pytest.mark.parametrize("cut_after", [{}, {"down": CHUNK * 7 // 4}], ids=["sound", "breaking"])
def test_a_checkpoint_that_is_damaged_while_it_is_served(fed, proxy, cut_after):
    proxy.cut_after, proxy.bytes_per_second = cut_after, 16e6
    coordinator = fed.job("Bowl", 1, 1, options=BIG).coordinator()
    coordinator.says("listening")
    with max((fed.state / "checkpoints").iterdir(), key=lambda p: p.stat().st_size).open(
        "r+b"
    ) as f:
        f.write(b"damage")
    fed.worker("a").fails("does not match its digest")
    coordinator.says("does not match its digest")


def test_a_site_list_that_is_damaged_stops_the_coordinator_and_not_its_workers(fed):
    coordinator, worker = fed.job("Bowl", 1, 2).coordinator(), fed.worker("a")
    coordinator.says("a joined")
    good = (path := fed.state / "sites.db").read_bytes()
    path.write_bytes(good[:-9])
    coordinator.fails("sites.db is damaged")
    path.write_bytes(good)
    for process in (fed.coordinator(), fed.worker("b"), worker):
        process.succeeds()
