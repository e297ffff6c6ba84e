"""Runs one program in the simulator or on a GPU, and compares its outputs with the reference's."""

import ast
import re
import runpy
import tempfile
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import reference
import torch

import tilewright as tw
from random_programs.arguments import make_arguments

_GPU_COPIES = 1500  # of a repeated program's blocks: over ten for each of an H100's multiprocessors
_LONGEST_LINE = 20_000  # of the CUDA, in characters. Far beyond what any statement here needs.


class Outcome(NamedTuple):
    """`verdict` is "agreed", "refused", "failed", or "undefined" if the program itself promises nothing."""

    verdict: str
    reason: str = ""
    details: str = ""
    compared: int = 0  # elements of the outputs
    unknown: int = 0  # those that the language does not fix


def _arguments(source):
    tables = [
        x for x in ast.parse(source).body if isinstance(x, ast.Assign) and x.targets[0].id in ("SEED", "ARGUMENTS")
    ]
    names = {}
    exec(compile(ast.Module(tables, []), "<program>", "exec"), names)
    return make_arguments(names["ARGUMENTS"], names["SEED"])


def _tensors(arguments, copies, device):
    """Each written array is repeated `copies` times along its first axis. One array gives one tensor."""
    made = {}
    for array in arguments.values():
        if isinstance(array, np.ndarray) and id(array) not in made:
            repeats = copies if array.flags.writeable else 1
            raw = torch.tensor(array.reshape(-1).view(np.uint8), device=device).repeat(repeats)
            made[id(array)] = raw.view(getattr(torch, array.dtype.name)).reshape(-1, *array.shape[1:])
    return {name: made.get(id(x), x) for name, x in arguments.items()}


def _distinct_copies(tensor, like):
    """The first copy of an output, and all that differ from it."""
    raw = tensor.reshape(-1).view(torch.uint8).reshape(-1, like.nbytes)
    wanted = (raw != raw[:1]).any(1)
    wanted[0] = True
    return raw[wanted].cpu().numpy().view(like.dtype).reshape(-1, *like.shape)


def disagreements(got, result):
    """Where `got`, which may have a leading axis of copies, is not a result that the reference allows."""
    wanted, errors = result.values, result.errors
    bits = f"uint{8 * wanted.itemsize}"
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), wanted.astype(np.float64)
        is_right = (got.view(bits) == wanted.view(bits)) | (np.isnan(a) & np.isnan(b))
        return ~(is_right | np.isinf(errors) | ((errors > 0) & (np.abs(a - b) <= errors)))


def _describe(name, got, result, wrong, arguments):
    copy, *index = (int(axis[0]) for axis in np.nonzero(wrong))
    index = tuple(index)
    allowed = f" ± {result.errors[index]:.3g}" if result.errors[index] else ""
    lines = [f"{name}{list(index)} is {got[copy][index]}, and should be {result.values[index]}{allowed}"]
    lines.append(f"{int(wrong[copy].sum())} of its {wrong[copy].size} elements are wrong")
    with np.printoptions(threshold=40, linewidth=120):
        lines += [f"got {got[copy].ravel()}", f"not {result.values.ravel()}"]
        lines += [f"{key} = {np.ravel(value)}" for key, value in list(arguments.items())[:6]]
    return "\n".join(lines)


@cache
def _traffic(device):
    return torch.cuda.Stream(device), torch.empty(2, 2**26, dtype=torch.uint8, device=device)


def _launch_beside_traffic(kernel, tensors, device):
    """Copies on another stream make the times of loads uneven, which is when a missing barrier shows."""
    stream, (source, target) = _traffic(device)
    kernel(*[x.clone() if torch.is_tensor(x) else x for x in tensors])  # so that the real launch need not compile
    with torch.cuda.stream(stream):
        for _ in range(30):
            target.copy_(source)
    kernel(*tensors)
    torch.cuda.synchronize(device)


def _run(path, tensors, device, architecture):
    """Returns a complaint about the CUDA, if there is one."""
    module = runpy.run_path(str(path))
    kernel = module["kernel"]
    if isinstance(kernel, type(tw.jit(_run))):
        kernel = kernel.compile(*tensors)
    else:
        kernel = tw.compile(kernel, **module["OPTIONS"])
    if max(map(len, kernel.get_kernel_source().splitlines())) > _LONGEST_LINE:
        return "the CUDA grows faster than the program"
    if architecture:
        kernel.get_resources(architecture)
    if device.type == "cuda":
        _launch_beside_traffic(kernel, tensors, device)
    else:
        with tw.simulate(seed=module["SEED"]):
            kernel(*tensors)
    return None


def _judge(error, path):
    """A refusal is the compiler's own, at the author's line. The simulator's reports and NVRTC's are failures."""
    if not isinstance(error, tw.KernelError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__} in {Path(place.filename).name}, {place.name}"
        return Outcome("failed", reason, "".join(traceback.format_exception(error)[-6:]))
    reason = re.sub(r"`[^`]*`|\d+", "_", error.message)[:110]
    if isinstance(error, tw.SimulationError):
        return Outcome("failed", f"the simulator reports: {error.kind}", str(error))
    is_refusal = str(path) in str(error.site) and "cannot be compiled for" not in reason
    return Outcome("refused" if is_refusal else "failed", reason, str(error))


def _compare(arguments, results, tensors):
    for name, result in results.items():
        got = _distinct_copies(tensors[name], result.values)
        wrong = disagreements(got, result)
        if wrong.any():
            return Outcome("failed", "a wrong result", _describe(name, got, result, wrong, arguments))
    errors = np.concatenate([[], *(result.errors.ravel() for result in results.values())])
    return Outcome("agreed", compared=errors.size, unknown=int(np.isinf(errors).sum()))


def _depends_on_order(source, arguments, results):
    try:
        backwards = reference.evaluate(source, arguments, backwards=True)
    except reference.Undefined:
        return True
    return any((disagreements(x.values, results[name]) & (x.errors == 0)).any() for name, x in backwards.items())


def check(source, device="cpu", architecture=None):
    """With an `architecture`, NVRTC must also compile the program for it."""
    if architecture == "sm_80" and "float8" in source:
        architecture = "sm_89"  # the first that converts 8-bit floats
    device, arguments = torch.device(device), _arguments(source)
    try:
        results = reference.evaluate(source, arguments)
    except reference.Undefined as error:
        return Outcome("undefined", re.sub(r"\d+", "_", str(error)))
    copies = 1
    if "\nCOPIES = 1\n" in source:
        copies = _GPU_COPIES if device.type == "cuda" else 2
    tensors = _tensors(arguments, copies, device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "program.py"
        path.write_text(source.replace("\nCOPIES = 1\n", f"\nCOPIES = {copies}\n"), encoding="utf-8")
        try:
            complaint = _run(path, list(tensors.values()), device, architecture)
            outcome = Outcome("failed", complaint) if complaint else _compare(arguments, results, tensors)
        except Exception as error:
            outcome = _judge(error, path)
    if outcome.verdict == "failed" and _depends_on_order(source, arguments, results):
        return Outcome("undefined", "the result depends on the order of threads")
    return outcome
