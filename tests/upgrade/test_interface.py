"""Every command, option, job key and public name of the release is still there."""

from tests.upgrade import interface


def test_nothing_is_gone(fed):
    released = set(fed.script(interface.__file__).succeeds().stdout.splitlines())
    assert released > {
        "fedstride export --out is $FEDSTRIDE_OUT",
        "job.privacy.per_site.clip",
        "job.algorithm.aggregate accepts median",
        "fedstride.join(examples), by name, required",
        "fedstride.partition.dirichlet",
        "LocalRound.anchor",
    }
    assert sorted(released - set(interface.interface("fedstride.common.job.schema"))) == []
