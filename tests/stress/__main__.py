"""Makes random calls of every operation, and checks their results, their bits and the memory around them."""

import argparse
import math
import sys

from stress.campaign import Campaign, rounds_for
from stress.kinds import KINDS
from tilewright._runtime.processes import cores

parser = argparse.ArgumentParser("python -m stress", description=__doc__)
parser.add_argument("kinds", nargs="*", help=f"default: all of {', '.join(KINDS)}")
parser.add_argument("--calls", type=int, help="in all; default: 10,000, or with --small two of each kind")
parser.add_argument("--seed", type=int, default=0, help="chooses the kernels and the calls")
parser.add_argument("--jobs", type=int, default=min(cores(), 12), help="processes, which share the GPU")
parser.add_argument("--seconds", type=float, default=math.inf, help="stop then, and report what has run")
parser.add_argument("--patience", type=float, default=20, help="the seconds after which a call counts as hung")
parser.add_argument("--small", action="store_true", help="one round of each kind, at small sizes")
parser.add_argument("--no-bands", action="store_true", help="leave results and scratch their exact bounds")
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on the CPU, the simulator runs")
options = parser.parse_args()
if unknown := set(options.kinds) - set(KINDS):
    parser.error(f"there is no kind named {min(unknown)}")

kinds = options.kinds or KINDS
rounds = rounds_for(options.calls or (2 * len(kinds) if options.small else 10_000), options.seed, kinds, options.small)
campaign = Campaign(rounds, options.device, options.patience, has_bands=not options.no_bands)
sys.exit(bool(campaign.run(options.jobs, options.seconds)))
