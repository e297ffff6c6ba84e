"""Holds every model of Transformers to its own `eager` attention: `python tests/model_sweep.py [FAMILY ...]`.

With `--experts` it holds the models that have experts to their `eager` experts instead.

The models run in float32 on the plain PyTorch form of our attention, so that a wrong mask or a lost option stands far
above rounding. Each class gets one line, with one of the verdicts below.
"""

import argparse
import inspect
import multiprocessing
import re
import resource
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import tiny_models
import torch
import transformers
from tiny_models import BATCH, TOKENS

from tilewright._ops import op as op_module
from tilewright._ops.attention.backward import checks as backward_checks
from tilewright._ops.attention.checks import check_call
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.moe import checks as moe_checks
from tilewright._runtime.recent import Recent
from tilewright.compat.transformers import _attention, _experts

AGREES = "agrees"
KEYLESS = "agrees but for keyless queries"  # `eager` gives those the mean of all values, and we give zero
REFUSED = "refused"  # with an error that names Tilewright or the implementation
UNAFFECTED = "unaffected"  # it agrees, and never called our attention
UNBUILT = "unbuilt"  # no instance was found that runs with `eager`
WRONG = "WRONG"

TOLERANCE = 1e-3
HELD_TO_SDPA = ("seamless_m4t_v2",)  # its `eager` adds a mask of booleans to the scores, and so sees the padding
SECONDS, BYTES = 90, 8 << 30  # for a family


def families():
    folders = Path(transformers.models.__file__).parent.iterdir()
    return sorted(folder.name for folder in folders if folder.name != "auto" and any(folder.glob("modeling_*.py")))


def _tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):  # only `eager` gives the attention's weights
        output = [part for name, part in output.items() if not name.endswith("attentions")]
    parts = output if isinstance(output, tuple | list) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _padded(model, inputs, hidden):
    """The outputs for the real tokens. Those of padding have no defined value."""
    takes = inspect.signature(model.forward).parameters
    real = torch.ones(BATCH, TOKENS, dtype=torch.long)
    real[1, hidden] = 0
    masks = {}
    for ids, mask in ("input_ids", "attention_mask"), ("decoder_input_ids", "decoder_attention_mask"):
        if ids in inputs and mask in takes:
            masks[mask] = real.view(inputs[ids].shape)
    for name in {"input_values", "input_features", "inputs_embeds"} & inputs.keys():
        if "attention_mask" not in masks:
            masks["attention_mask"] = torch.ones(inputs[name].shape[:2], dtype=torch.long)
            masks["attention_mask"][1, -inputs[name].shape[1] // 3 :] = 0
    if not masks:
        raise LookupError("the model takes no padding")
    outputs = _tensors(model(**inputs, **masks))
    by_token = [x[real.bool()] for x in outputs if x.shape[:2] == real.shape]
    if by_token or hidden.start:
        return by_token or outputs
    return [x[:1] for x in outputs if x.shape[:1] == (BATCH,)]  # the other sequence may be pooled from its padding


def _in_steps(model, inputs, static, padding=0, **options):
    """A prompt in two pieces, and then single tokens."""
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "past_key_values") if name in takes)
    ids, mask = ("decoder_input_ids", "decoder_attention_mask")
    if ids not in inputs:
        ids, mask = "input_ids", "attention_mask"
    real = torch.ones(BATCH, TOKENS, dtype=torch.long)
    real[1, :padding] = 0
    cache = transformers.StaticCache(config=model.config, max_cache_len=TOKENS + 5) if static else None
    results, ends = [], [TOKENS - 5, TOKENS - 2, TOKENS - 1, TOKENS]
    for first, end in zip([0, *ends], ends, strict=False):
        step = {ids: inputs[ids][:, first:end], name: cache} | ({mask: real[:, :end]} if padding else {})
        output = model(**inputs | step, use_cache=True, **options)
        cache = next(x for x in output.values() if isinstance(x, transformers.Cache))
        results.append(_tensors(output)[0][:, -2:])
    return results


@torch.enable_grad()
def _gradients(model, inputs):
    """Each parameter's has unit length unless it is tiny, so that a lost gradient of a bias or a sink shows."""
    outputs, weights = _tensors(model(**inputs)), [x for x in model.parameters() if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=generator))[x.abs() < 1e30].sum() for x in outputs)
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    floor = 1e-3 * max(x.norm() for x in found)
    return [x / x.norm().clamp(min=floor) for x in found]


SCENARIOS = {
    "plain": lambda model, inputs: _tensors(model(**inputs)),
    "right padding": lambda model, inputs: _padded(model, inputs, slice(TOKENS - 4, None)),
    "left padding": lambda model, inputs: _padded(model, inputs, slice(0, 4)),
    "dynamic cache": lambda model, inputs: _in_steps(model, inputs, static=False),
    "dynamic cache, padded": lambda model, inputs: _in_steps(model, inputs, static=False, padding=3),
    "static cache": lambda model, inputs: _in_steps(model, inputs, static=True),
    "static cache, padded": lambda model, inputs: _in_steps(model, inputs, static=True, padding=3),
    "last logits": lambda model, inputs: _in_steps(model, inputs, static=True, logits_to_keep=2),
    "gradients": _gradients,
}


@torch.no_grad()
def _run(scenario, model, inputs):
    torch.manual_seed(0)
    results = SCENARIOS[scenario](model, {name: x.clone() for name, x in inputs.items()})
    return torch.cat([x.float().flatten() for x in results])


def _working_instance(model_class):
    """A configuration, its model with `eager`, and inputs that it takes. Raises the first failure if there is none."""
    failures = []
    for recipe in tiny_models.RECIPES:
        try:
            config = tiny_models.configuration(model_class, recipe)
            tiny_models.check_size(model_class, config)
            torch.manual_seed(0)
            model = tiny_models.build(model_class, config, "eager")
            candidates = list(tiny_models.inputs_for(model))
        except Exception as error:
            failures.append(error)
            continue
        if not candidates:
            raise LookupError(f"no inputs for {list(inspect.signature(model.forward).parameters)[:3]}")
        for inputs in candidates:
            try:
                if not _run("plain", model, inputs).isnan().any():
                    return config, model, inputs
            except Exception as error:
                failures.append(error)
    raise failures[0] if failures else ArithmeticError("its outputs are NaN")


def _is_refusal(error):
    return isinstance(error, NotImplementedError | KeyError | ValueError) and "tilewright" in str(error).lower()


def _difference(got, wanted):
    counts = wanted.abs() < 1e30  # some heads mask their outputs
    return float((got - wanted)[counts].norm() / wanted[counts].norm().clamp(min=1e-30))


def _softmax_of_visible_keys(scores, dim=None, _stacklevel=3, dtype=None):
    sees_a_key = scores.amax(dim, keepdim=True) > -1e30
    return torch.where(sees_a_key, scores.softmax(dim, dtype=dtype), 0)


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def families_with_experts():
    folder = Path(transformers.models.__file__).parent
    sources = {family: "".join(x.read_text() for x in (folder / family).glob("modeling_*.py")) for family in families()}
    return [
        family for family, source in sources.items() if re.search(r"^class \w*(Expert|Mo[eE])\w*\(nn\.", source, re.M)
    ]


def judge_experts(model_class):
    """In float32 too. The inputs are scaled up, so that the limits of clamped activations count."""
    try:
        config, eager, inputs = _working_instance(model_class)
        eager.set_experts_implementation("eager")
    except Exception as error:
        return UNBUILT, _brief(error)
    with (
        mock.patch.object(moe_checks, "HALVES", (torch.float32,)),
        mock.patch.object(_experts, "moe", wraps=_experts.moe) as moe,
    ):
        try:
            ours = tiny_models.build(model_class, config, "eager", experts_implementation="tilewright")
            for model in eager, ours:
                for name, weight in model.named_parameters():
                    weight.data *= 8 if "gate_up_proj" in name else 1
            difference = _difference(_run("plain", ours, inputs), _run("plain", eager, inputs))
        except Exception as error:
            return REFUSED if _is_refusal(error) else WRONG, _brief(error)
    return WRONG if not difference < TOLERANCE else AGREES if moe.called else UNAFFECTED, f"off by {difference:.2g}"


@contextmanager
def _taking_float32():
    """Only the checks keep it from the plain forms. Plans that were made without them are not kept."""
    with (
        mock.patch.multiple(
            attention_op, _check=partial(check_call, dtypes=(torch.float32,)), _early_check=lambda call: None
        ),
        mock.patch.object(backward_checks, "HALVES", (torch.float32,)),
        mock.patch.object(op_module, "_plans", Recent(64)),
    ):
        yield


def judge(model_class):
    """A verdict, and what it rests on."""
    try:
        config, eager, inputs = _working_instance(model_class)
    except Exception as error:
        return UNBUILT, _brief(error)
    if config.model_type in HELD_TO_SDPA:
        eager.set_attn_implementation("sdpa")
    agreed, refusals, verdict = [], [], AGREES
    with _taking_float32(), mock.patch.object(_attention, "attention_op", wraps=attention_op) as op:
        try:
            torch.manual_seed(0)
            ours = tiny_models.build(model_class, config, "tilewright")
        except Exception as error:
            return REFUSED if _is_refusal(error) else WRONG, _brief(error)
        for scenario in SCENARIOS:
            try:
                wanted = _run(scenario, eager, inputs)
            except Exception:  # it does not apply to this model
                continue
            try:
                got = _run(scenario, ours, inputs)
                difference = _difference(got, wanted)
            except Exception as error:
                if not _is_refusal(error):
                    return WRONG, f"{scenario}: {_brief(error)}"
                refusals.append(f"{scenario}: {_brief(error)}")
                continue
            if not difference < TOLERANCE:
                with mock.patch("torch.nn.functional.softmax", _softmax_of_visible_keys):
                    difference, verdict = _difference(got, _run(scenario, eager, inputs)), KEYLESS
            if not difference < TOLERANCE:
                return WRONG, f"{scenario}: off by {difference:.2g}"
            agreed.append(scenario)
    if refusals:
        return REFUSED, refusals[0]
    return verdict if op.call.called else UNAFFECTED, "; ".join(agreed)


def _judge_family(family, judge, sender):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes = tiny_models.model_classes(family)
    sender.send([model_class.__name__ for model_class in classes])
    for model_class in classes:
        sender.send(judge(model_class))


def judge_family(family, judge=judge):
    """The name, verdict and details of each of its classes, from a process with limits on time and memory."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_judge_family, args=(family, judge, sender))
    process.start()
    sender.close()

    def receive(default):
        try:
            return receiver.recv()
        except EOFError:
            return default

    verdicts = [(name, *receive((UNBUILT, "its process ended"))) for name in receive([family])]
    process.join()
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--shard", nargs=2, type=int, default=(0, 1), metavar=("I", "N"), help="every Nth family")
    given = parser.parse_args()
    torch.set_num_threads(1)
    judge(transformers.LlamaModel)  # so that no family's process pays for the imports that all need
    counts, (shard, shards) = Counter(), given.shard
    for family in (given.families or (families_with_experts() if given.experts else families()))[shard::shards]:
        for name, verdict, details in judge_family(family, judge_experts if given.experts else judge):
            counts[verdict] += 1
            print(verdict, family, name, details, sep="\t", flush=True)
    print(dict(counts))
