"""`fedstride.join`."""

import atexit
import os
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.transport.address import parse_endpoint
from fedstride.joining.evaluation import Evaluate
from fedstride.joining.followers import follow
from fedstride.joining.leader import WorkerThread, lead
from fedstride.joining.ranks import Ranks
from fedstride.joining.script import Round, Script
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.main import Membership, open_worker
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.privacy.signing import read_pins
from fedstride.worker.rpc.channel import DEFAULT_LEASE
from fedstride.worker.rpc.identity import read_invitation

_NO = "", "0", "false", "f", "no", "n", "off"  # as the command line reads them
_YES = "1", "true", "t", "yes", "y", "on"
_loops: WeakValueDictionary[Path, Generator[Round]] = WeakValueDictionary()


def join(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    examples: int,
    steps: int,
    state: str | os.PathLike[str] | None = None,
    invite: str | os.PathLike[str] | None = None,
    coordinator: str | None = None,
    require_secure_aggregation: bool = False,
    peers: str | os.PathLike[str] | None = None,
    min_peers: int | None = None,
    allow_cross_site: bool = False,
    evaluate: Evaluate | None = None,
    test_examples: int | None = None,
) -> Generator[Round]:
    """Train `model` in a federation, with one pass of your loop's body for each round.

    The body starts with the round's global in the model, and what it leaves there is the site's
    update. It calls `optimizer.step()` `steps` times, on the site's `examples`. Before that,
    `evaluate(model)` scores the global, as a dict of means over `test_examples`. For the job's
    pooled `scores`, it yields each batch's outputs and targets, and may then return that dict.

    The other arguments are the options of `fedstride worker`, and likewise default to
    FEDSTRIDE_STATE and so on.
    """
    script = Script(model, optimizer, examples, steps, evaluate, test_examples)
    policy = require_secure_aggregation, allow_cross_site, peers, min_peers
    return start(script, membership_of(state, invite, coordinator, *policy))


def membership_of(
    state: str | os.PathLike[str] | None = None,
    invite: str | os.PathLike[str] | None = None,
    coordinator: str | None = None,
    require_secure_aggregation: bool = False,
    allow_cross_site: bool = False,
    peers: str | os.PathLike[str] | None = None,
    min_peers: int | None = None,
) -> Membership:
    folder, invitation = _option("STATE", state), _option("INVITE", invite)
    if not folder:
        raise FedstrideError(
            'join needs a folder for this site\'s state. Pass state="DIR", or set FEDSTRIDE_STATE.'
        )
    address = _option("COORDINATOR", coordinator)
    return Membership(
        WorkerFolder(_path(folder)),
        partial(read_invitation, _path(invitation) if invitation else None),
        parse_endpoint(address) if address else None,
        _policy(require_secure_aggregation, allow_cross_site, _option("PEERS", peers), min_peers),
    )


def start(script: Script, membership: Membership) -> Generator[Round]:
    # As when a notebook's cell is run again. The folder's lock does not keep out its own process.
    if earlier := _loops.get(path := membership.state.path):
        earlier.close()
    loop = _loops[path] = _rounds(script, membership)
    return loop


def planned_rounds(membership: Membership) -> int:
    """Asks the coordinator for the job's rounds, and takes no part.

    It gives 1 if the job has none or is over, since a scheduler cannot be made for 0 steps.
    """
    timeout = DEFAULT_LEASE if membership.state.done.exists() else None
    with open_worker(membership, WorkerThread(nn.Module()).open_session) as worker:
        directive = worker.link.directives.take(timeout)
    return max(directive.run_info.rounds, 1) if directive else 1


def _rounds(script: Script, membership: Membership) -> Generator[Round]:
    with closing(Ranks()) as ranks, script.hooks.attached():
        yield from lead(script, ranks, membership) if ranks.is_first else follow(script, ranks)


def _policy(
    secure_aggregation: bool, cross_site: bool, peers: str, min_peers: int | None
) -> SitePolicy:
    if _option("REQUIRE_EPSILON", None):
        raise FedstrideError(
            "FEDSTRIDE_REQUIRE_EPSILON demands per-example privacy, which a loop of your own "
            "cannot give. Run a task with `fedstride worker`."
        )
    # Anything but a plain no requires masks, and only a plain yes lets a model travel.
    secure_aggregation |= _option("REQUIRE_SECURE_AGGREGATION", None).lower() not in _NO
    cross_site |= _option("ALLOW_CROSS_SITE", None).lower() in _YES
    pins = read_pins(_path(peers)) if peers else frozenset()
    return SitePolicy(secure_aggregation, None, cross_site, pins, _min_peers(min_peers))


def _min_peers(given: int | None) -> int:
    if not (text := _option("MIN_PEERS", None if given is None else str(given)).strip()):
        return 0
    if not (text.isdecimal() and 2 <= int(text) <= limits.MASKED_WORKERS):
        raise FedstrideError(
            "min_peers, or FEDSTRIDE_MIN_PEERS, takes a whole number from 2 to "
            f"{limits.MASKED_WORKERS}, not {text!r}."
        )
    return int(text)


def _option(name: str, given: str | os.PathLike[str] | None) -> str:
    return os.fspath(given) if given else os.environ.get(f"FEDSTRIDE_{name}", "")


def _path(name: str) -> Path:
    """Make a path absolute, since the script may change folder. - is the standard input."""
    return Path(name) if name == "-" else Path(name).expanduser().absolute()


@atexit.register
def _close_loops() -> None:
    """Close the loop while the worker's threads still run, so that the coordinator is told."""
    for loop in list(_loops.values()):
        if not loop.gi_running:  # type: ignore[attr-defined]
            loop.close()
