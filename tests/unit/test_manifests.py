"""The Kubernetes manifests and the systemd unit, against schemas and fedstride's command line."""

import copy
from pathlib import Path, PurePosixPath

import kubernetes_validate
import pytest
import yaml

from fedstride.cli import fedstride

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"
VERSIONS = ["1.33", "1.37"]
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = {
    document["kind"]: document
    for name in FILES
    for document in yaml.safe_load_all((FOLDER / name).read_text())
}


def pod(kind):
    return OBJECTS[kind]["spec"]["template"]


def container(kind):
    (only,) = pod(kind)["spec"]["containers"]
    return only


def options(kind, monkeypatch):
    """What fedstride makes of the container's arguments and environment."""
    name, *arguments = container(kind)["args"]
    command = fedstride.commands[name]
    known = {parameter.envvar for parameter in command.params}
    with monkeypatch.context() as patch:
        for variable in container(kind)["env"]:
            if variable["name"].startswith("FEDSTRIDE_"):
                assert variable["name"] in known
                patch.setenv(variable["name"], variable["value"])
        return command.make_context(name, arguments).params


def test_every_manifest_is_applied_and_checked():
    paths = set(FOLDER.glob("*.yaml")) - {FOLDER / "kustomization.yaml"}
    assert {path.name for path in paths} == set(FILES)
    assert sum(len(list(yaml.safe_load_all(path.read_text()))) for path in paths) == len(OBJECTS)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", OBJECTS)
def test_the_schema_accepts(kind, version):
    kubernetes_validate.validate(OBJECTS[kind], version, strict=True)


def test_the_schema_catches_a_misspelt_field():
    deployment = copy.deepcopy(OBJECTS["Deployment"])
    deployment["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(deployment, VERSIONS[-1], strict=True)


def test_the_service_and_the_probes_reach_the_coordinator(monkeypatch):
    given, service = options("Deployment", monkeypatch), OBJECTS["Service"]
    (port,) = service["spec"]["ports"]
    named = {each["name"]: each["containerPort"] for each in container("Deployment")["ports"]}
    assert service["spec"]["selector"] == pod("Deployment")["metadata"]["labels"]
    assert given["advertise"] == (service["metadata"]["name"], port["port"])
    assert given["listen"].port == named[port["targetPort"]]
    assert given["listen"].is_wildcard and given["health"].is_wildcard
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container("Deployment")[probe]["grpc"]["port"] == given["health"].port


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_state_is_in_a_subfolder_of_its_volume(kind, monkeypatch):
    mounts = {mount["name"]: mount["mountPath"] for mount in container(kind)["volumeMounts"]}
    state = options(kind, monkeypatch)["state"]
    assert (state.path if kind == "Deployment" else state).parent == PurePosixPath(mounts["state"])


def test_a_worker_stays_and_sees_only_its_own_invitation(monkeypatch):
    given = options("StatefulSet", monkeypatch)
    mounts = {mount["mountPath"]: mount for mount in container("StatefulSet")["volumeMounts"]}
    assert given["stay"]
    assert mounts[str(given["invite"])]["subPathExpr"] == "$(POD_NAME)"


def test_one_standing_coordinator_runs_at_a_time():
    spec = OBJECTS["Deployment"]["spec"]
    assert container("Deployment")["args"][0] == "serve"
    assert (spec["replicas"], spec["strategy"]["type"]) == (1, "Recreate")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_workload_selects_its_own_pods(kind):
    assert OBJECTS[kind]["spec"]["selector"]["matchLabels"] == pod(kind)["metadata"]["labels"]


def test_the_unit_outlives_a_job_that_runs_out_of_memory():
    lines = (FOLDER.parent / "systemd/fedstride-worker.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line and line[0] != "#")
    assert "--stay" in settings["ExecStart"].split()
    assert (settings["OOMPolicy"], settings["KillMode"]) == ("continue", "mixed")
