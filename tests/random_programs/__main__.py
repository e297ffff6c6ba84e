"""Compares random tile programs with the reference evaluator."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from random_programs.campaign import annotated, cpu_seconds, run_campaign
from random_programs.checking import check
from random_programs.shrinking import shrink


def _parser():
    parser = argparse.ArgumentParser("python -m random_programs", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    campaign = commands.add_parser("campaign", help="check the programs of the seeds from FIRST up to STOP")
    campaign.add_argument("first", type=int)
    campaign.add_argument("stop", type=int)
    campaign.add_argument("--jobs", type=int, default=1)
    campaign.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    campaign.add_argument("--patience", type=float, default=60, help="the seconds after which a program has hung")
    campaign.add_argument("--compile-every", type=int, default=40, help="give NVRTC one in so many simulated programs")
    campaign.add_argument("--folder", type=Path, default=Path("build/random_programs"), help="for failing programs")
    replay = commands.add_parser("replay", help="check these programs again")
    shrinking = commands.add_parser("shrink", help="rewrite these failing programs in a small form")
    for command in replay, shrinking:
        command.add_argument("files", type=Path, nargs="+")
        command.add_argument("--architecture", help="compile for this one too, such as sm_80")
    for command in campaign, replay, shrinking:
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cpu is the simulator")
    return parser


def _campaign(options):
    settings = {name: getattr(options, name) for name in ("device", "jobs", "seconds", "patience", "compile_every")}
    tally = run_campaign(range(options.first, options.stop), options.folder, **settings)
    print(f"{tally}\n{cpu_seconds():.0f} CPU seconds")
    return tally.verdicts["failed"]


def _replay(options):
    failures = 0
    for path in options.files:
        source = path.read_text(encoding="utf-8")
        if options.command == "shrink":
            source = shrink(source, options.device, options.architecture)
        outcome = check(source, options.device, options.architecture)
        if options.command == "shrink":
            path.write_text(annotated(source, outcome), encoding="utf-8")
        print(f"{path}: {outcome.verdict}", outcome.reason, *outcome.details.splitlines()[:1], flush=True)
        failures += outcome.verdict == "failed"
    return failures


if __name__ == "__main__":
    options = _parser().parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:  # no kernel here is ever needed again
        sys.exit(1 if (_campaign if options.command == "campaign" else _replay)(options) else 0)
