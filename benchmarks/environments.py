"""Installs each peer in its own virtual environment: `python -m benchmarks.environments`."""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.processes import require_loopback_only

DEFAULT_FOLDER = Path("build/bench")
TORCH, PSUTIL = "torch==2.16.0", "psutil==7.2.2"  # benchmarks.processes imports psutil
REQUIREMENTS = {
    "flower": ["flwr[simulation]==1.47.0", TORCH, PSUTIL],
    "nvflare": ["nvflare==2.9.0", TORCH],
}


def python(peer: str, folder: Path) -> Path:
    return folder.absolute() / peer / "bin" / "python"


def is_installed(peer: str, folder: Path) -> bool:
    stamp = _stamp(peer, folder)
    return stamp.exists() and stamp.read_text().split() == REQUIREMENTS[peer]


def require_peers(contenders: Iterable[str], folder: Path) -> None:
    """Exit unless these can run, and safely. A peer's contenders are named PEER or PEER-WAY."""
    for peer in REQUIREMENTS.keys() & {name.partition("-")[0] for name in contenders}:
        if not is_installed(peer, folder):
            raise SystemExit(f"{peer} is not installed: run `python -m benchmarks.environments`")
        require_loopback_only()


def install(peer: str, folder: Path) -> None:
    if is_installed(peer, folder):
        return
    print(f"Installing {' '.join(REQUIREMENTS[peer])} in {folder / peer}", flush=True)
    _uv("venv", "--clear", "--python", sys.executable, folder / peer)
    _uv("pip", "install", "--python", python(peer, folder), *REQUIREMENTS[peer])
    # Written last, so that an interrupted install is done again.
    _stamp(peer, folder).write_text("\n".join(REQUIREMENTS[peer]) + "\n")


def _uv(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "uv", "--quiet", "--system-certs", *arguments]
    subprocess.run(command, check=True)


def _stamp(peer: str, folder: Path) -> Path:
    return folder / peer / "installed.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    folder = parser.parse_args().folder
    for peer in REQUIREMENTS:
        install(peer, folder)


if __name__ == "__main__":
    main()
