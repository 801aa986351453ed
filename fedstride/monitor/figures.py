"""The figures that TensorBoard and MLflow chart for each round."""

from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import Line

SECONDS = "round/seconds"


def round_figures(line: Line) -> dict[str, float]:
    """A round's finite figures, by names such as test/accuracy."""
    figures = {f"{source}/{name}": value for (source, name), value in line.scores().items()}
    figures |= {
        SECONDS: line.seconds,
        "round/bytes_up": line.bytes_up,
        "round/bytes_down": line.bytes_down,
    }
    return figures | {f"updates/{each}": len(names) for each, names in line.outcomes().items()}


def start_time(state: CoordinatorFolder) -> float:
    """When the run began, which is when it wrote its manifest. Rounds record only their length."""
    return state.manifest.stat().st_mtime
