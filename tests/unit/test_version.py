from pathlib import Path

import tomli

import fedstride


def test_the_version_is_the_projects():
    project = tomli.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert fedstride.__version__ == project["version"]
