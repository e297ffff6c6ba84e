"""The names of the `tilewright` namespace."""

from tilewright import compat as compat
from tilewright._runtime.simulation import simulate as simulate
