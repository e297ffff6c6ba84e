"""Fits the GEMM cost model to the times from `measure.py`, and judges the fit on problems that it has not seen."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measurements import Gpu, Problem, Times, read
from scipy.optimize import least_squares

from tilewright._ops.gemm.cost import Candidates
from tilewright._ops.gemm.cost_constants import HOPPER, HOPPER_FP8, Constants
from tilewright._ops.gemm.heuristics import modelled_size

FOLDS = 4
NOISE = 0.02  # of a time; an error well above it counts less than its square
PULL = 0.05  # towards the first guess, which settles the constants that the times leave open


class Case(NamedTuple):
    problem: Problem
    times: Times
    gpu: Gpu


Measured = list[Case]


class Batch:
    """Problems of one kind, on one GPU. Their tilings lie end to end, for one call of the model."""

    def __init__(self, measured: Measured) -> None:
        counts = [len(case.times) for case in measured]
        configs = [case.problem.kind._replace(tiling=tiling) for case in measured for tiling in case.times]
        sizes = [modelled_size(case.problem.kind.grouping, case.problem.shape) for case in measured]
        self.gpu = measured[0].gpu
        self.candidates, self.sizes = Candidates(configs, self.gpu.sms), np.repeat(sizes, counts, axis=0).T
        self.times = np.array([time for case in measured for time in case.times.values()])
        self.starts, self.owners = np.cumsum([0, *counts[:-1]]), np.repeat(range(len(counts)), counts)
        self.slowdowns = self.times / np.minimum.reduceat(self.times, self.starts)[self.owners]

    def predicted(self, constants: Constants) -> np.ndarray:
        as_measured = constants._replace(sustained_drag=0)
        if "H100" not in self.gpu.name:
            as_measured = as_measured._replace(stream_bandwidth=1, h100_l2_factor=1)
        return self.candidates.estimate(*self.sizes.astype(float), fitted=as_measured).times

    def errors(self, constants: Constants) -> np.ndarray:
        """Only the order within a problem counts, and most among the tilings that are or seem the fastest."""
        predicted = self.predicted(constants)
        seeming = predicted / np.minimum.reduceat(predicted, self.starts)[self.owners]
        weights, error = np.minimum(self.slowdowns, seeming) ** -4, np.log(predicted / self.times)
        common = np.add.reduceat(error * weights**2, self.starts) / np.add.reduceat(weights**2, self.starts)
        return weights * (error - common[self.owners])

    def losses(self, constants: Constants) -> np.ndarray:
        """How much longer than each problem's fastest measured tiling the model's choice among them takes."""
        return self.slowdowns[np.lexsort((self.predicted(constants), self.owners))[self.starts]] - 1


def batches(measured: Measured) -> list[Batch]:
    by_kind = defaultdict(list)
    for case in measured:
        by_kind[case.problem.kind, case.gpu].append(case)
    return [Batch(alike) for alike in by_kind.values()]


def read_all(paths: Iterable[Path]) -> Measured:
    return [Case(*pair, gpu) for gpu, measured in map(read, paths) for pair in measured.items()]


def fit(measured: Measured, guess: Constants = HOPPER, free: Sequence[str] = Constants._fields) -> Constants:
    every = batches(measured)

    def scaled(logs: np.ndarray) -> Constants:
        return guess._replace(**{name: getattr(guess, name) * x for name, x in zip(free, np.exp(logs), strict=True)})

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([*(batch.errors(scaled(logs)) for batch in every), PULL * logs])

    solution = least_squares(residuals, np.zeros(len(free)), loss="soft_l1", f_scale=NOISE, ftol=1e-4, max_nfev=25)
    return Constants(*(float(f"{value:.3g}") for value in scaled(solution.x)))


def losses(measured: Measured, constants: Constants) -> np.ndarray:
    return np.concatenate([batch.losses(constants) for batch in batches(measured)])


def held_out_losses(measured: Measured, guess: Constants, free: Sequence[str]) -> np.ndarray:
    found = []
    for fold in range(FOLDS):
        others = [case for index, case in enumerate(measured) if index % FOLDS != fold]
        found.append(losses(measured[fold::FOLDS], fit(others, guess, free)))
    return np.concatenate(found)


def summary(found: np.ndarray) -> str:
    return f"mean {np.mean(found):.2%}, 95th percentile {np.quantile(found, 0.95):.1%}, worst {max(found):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, nargs="+", help="all for BF16, or all for FP8")
    names = Constants._fields
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help="the constants to fit")
    options = parser.parse_args()
    measured = read_all(options.measurements)
    present = HOPPER_FP8 if measured[0].problem.b_scales else HOPPER
    print(f"Time lost against the fastest tiling, on {len(measured)} problems")
    print(f"  present constants: {summary(losses(measured, present))}")
    print(f"  refitted, on held-out problems: {summary(held_out_losses(measured, present, options.only))}")
    print(f"Fitted to all of them:\n{fit(measured, present, options.only)}")


if __name__ == "__main__":
    main()
