"""A sweep's picture."""

import math
from collections.abc import Iterable
from pathlib import Path

from tilewright._tools.sweep.cases import Case
from tilewright._tools.sweep.results import Result


def plot(path: Path, rows: Iterable[tuple[Case, Result]]) -> None:
    """Error and speed against the length of the keys."""
    from matplotlib.figure import Figure

    points: dict[str, tuple[list[int], list[float]]] = {}
    for case, result in rows:
        cosine = result.cosine_sim_vs_fascore
        values = {
            "max error": result.max_error,
            "mean error": result.mean_error,
            "1 - cosine": None if cosine is None else 1 - cosine,
            "Tilewright": result.time_us and case.operations / result.time_us / 1e6,
            "PyTorch": result.reference_time_us and case.operations / result.reference_time_us / 1e6,
        }
        for label, value in values.items():
            lengths, heights = points.setdefault(label, ([], []))
            if value is not None and 0 < value < math.inf:
                lengths.append(case.kv_seqlen)
                heights.append(value)

    figure = Figure(figsize=(9, 7), layout="constrained")
    errors, speeds = figure.subplots(2, sharex=True)
    for label, (lengths, heights) in points.items():
        axes = speeds if label in ("Tilewright", "PyTorch") else errors
        axes.plot(lengths, heights, ".", markersize=8 if len(lengths) < 200 else 2, label=label)
    errors.set(ylabel="difference from PyTorch", yscale="log" if points["max error"][0] else "linear")
    speeds.set(xlabel="kv_seqlen", ylabel="TFLOP/s", ylim=(0, None))
    for axes in errors, speeds:
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)
