"""PyInstaller's recipe for the worker binary. Its arguments are further packages to bundle.

A task is loaded at run time, so no analysis can see its imports: whole packages are named here.
"""

import sys
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

EXTRAS = sys.argv[1:]
if missing := [name for name in EXTRAS if not find_spec(name)]:
    sys.exit(f"Cannot bundle {', '.join(missing)}: add what provides it to WORKER_REQUIREMENTS.")

LEFT_OUT = {
    # Screens, terminals and Python's own tooling.
    *("_tkinter", "idlelib", "tkinter", "turtle", "turtledemo"),
    *("_curses", "_curses_panel", "curses", "readline"),
    *("antigravity", "ensurepip", "pydoc_data", "test", "this", "venv"),
    *("_dbm", "_gdbm"),
}
TORCH_BALLAST = ("torch/bin/", "torch/include/", "torch/share/", "torch/test/")
TORCH_FIXTURES = (
    "libaoti_custom_ops.so",
    "libbackend_with_compiler.so",
    "libjitbackend_test.so",
    "libtorchbind_test.so",
)


def standard_library():
    for name in sorted(sys.stdlib_module_names - LEFT_OUT):
        if spec := find_spec(name):
            yield from whole(name) if spec.submodule_search_locations else [name]


def whole(package):
    unwanted = {"__main__", "_pyinstaller", "conftest", "f2py", "test", "tests"}
    return collect_submodules(package, lambda name: unwanted.isdisjoint(name.split(".")))


def is_needed(entry):
    name = entry[0]
    if name.endswith("/torch_shm_manager"):  # torch does not import without it
        return True
    return not (name.startswith(TORCH_BALLAST) or name.endswith(TORCH_FIXTURES))


OURS = ["common", "partition", "table", "tasks", "worker"]
# For CSV and xlsx tables. Parquet takes pyarrow, which is too large to give to every site.
TABLE_LIBRARIES = ["chardet", "clevercsv", "pandas", "python_calamine"]

packages = [*(f"fedstride.{name}" for name in OURS), "chardet", "numpy", "safetensors"]
# tomli is compiled, and keeps its code in a module with a generated name.
packages += ["tomli", *(f.name.partition(".")[0] for f in files("tomli") if "__mypyc" in f.name)]
analysis = Analysis(
    [str(Path(SPECPATH, "main.py"))],
    # PyInstaller's own hook takes all of torch.
    hiddenimports=[*standard_library(), *(m for name in packages + EXTRAS for m in whole(name))],
    datas=[
        *copy_metadata("fedstride", recursive=True),  # the version, and the libraries' licences
        *(file for name in TABLE_LIBRARIES for file in copy_metadata(name, recursive=True)),
        *collect_data_files("chardet"),
        *(file for name in ["fedstride.tasks", *EXTRAS] for file in collect_data_files(name)),
    ],
    excludes=[*LEFT_OUT, "fedstride.coordinator"],
)
executable = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="fedstride")
COLLECT(
    executable,
    list(filter(is_needed, analysis.binaries)),
    list(filter(is_needed, analysis.datas)),
    name="fedstride-worker",
)
