"""Fits the GEMM cost model to the times from `measure.py`, and judges the fit on problems that it has not seen."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measurements import Problem, Times, read
from scipy.optimize import least_squares

from tilewright._ops.gemm.cost import HOPPER, HOPPER_FP8, Candidates, Constants
from tilewright._ops.gemm.heuristics import modelled_size

FOLDS = 4
NOISE = 0.02  # of a time; an error well above it counts less than its square
PULL = 0.05  # towards the first guess, which settles the constants that the times leave open


class Case(NamedTuple):
    candidates: Candidates
    size: tuple[int, int, int, int]
    times: np.ndarray

    def predicted(self, constants: Constants) -> np.ndarray:
        return self.candidates.times(*self.size, constants=constants)


def make_cases(measured: dict[Problem, Times], sms: int) -> list[Case]:
    return [
        Case(
            Candidates([problem.kind._replace(tiling=tiling) for tiling in times], sms),
            modelled_size(problem.kind.grouping, problem.shape),
            np.array(list(times.values())),
        )
        for problem, times in measured.items()
    ]


def read_cases(path: Path) -> list[Case]:
    sms, measured = read(path)
    return make_cases(measured, sms)


def errors(case: Case, constants: Constants) -> np.ndarray:
    """Only the order within a problem counts, and most among its fastest tilings. So their common error is free."""
    weights = (case.times.min() / case.times) ** 4
    error = np.log(case.predicted(constants) / case.times)
    return weights * (error - np.average(error, weights=weights**2))


def fit(cases: list[Case], guess: Constants = HOPPER) -> Constants:
    def constants_at(logs: np.ndarray) -> Constants:
        return Constants(*(float(f"{value:.3g}") for value in guess * np.exp(logs)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = Constants(*guess * np.exp(logs))
        return np.concatenate([*(errors(case, constants) for case in cases), PULL * logs])

    solution = least_squares(residuals, np.zeros(len(guess)), loss="soft_l1", f_scale=NOISE, ftol=1e-3, max_nfev=15)
    return constants_at(solution.x)


def losses(cases: list[Case], constants: Constants) -> list[float]:
    """How much longer than each problem's fastest measured tiling the model's choice among them takes."""
    return [case.times[case.predicted(constants).argmin()] / case.times.min() - 1 for case in cases]


def held_out_losses(cases: list[Case], guess: Constants) -> list[float]:
    found = []
    for fold in range(FOLDS):
        others = [case for index, case in enumerate(cases) if index % FOLDS != fold]
        found += losses(cases[fold::FOLDS], fit(others, guess))
    return found


def summary(found: list[float]) -> str:
    return f"mean {np.mean(found):.2%}, 95th percentile {np.quantile(found, 0.95):.1%}, worst {max(found):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, nargs="+", help="all for BF16, or all for FP8")
    cases = [case for path in parser.parse_args().measurements for case in read_cases(path)]
    present = HOPPER_FP8 if cases[0].candidates.kind.is_scaled else HOPPER
    print(f"Time lost against the fastest tiling, on {len(cases)} problems")
    print(f"  present constants: {summary(losses(cases, present))}")
    print(f"  refitted, on held-out problems: {summary(held_out_losses(cases, present))}")
    print(f"Fitted to all of them:\n{fit(cases, present)}")


if __name__ == "__main__":
    main()
