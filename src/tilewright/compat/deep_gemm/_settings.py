"""DeepGEMM's settings. They hold for the whole process."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch

from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._ops.indexer.torch_ops import scores_op
from tilewright._ops.route import H100_SMS
from tilewright._runtime.simulation import active_simulation
from tilewright.compat._hooks.drop_in import shared_setting

_DEFAULT_ALIGNMENT = 128


@dataclass
class _Stored:
    alignment: int = _DEFAULT_ALIGNMENT
    tc_util: int = 0


_stored = _Stored()


def _in_range(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ArgumentError(name, f"must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def _all_sms() -> int:
    if simulation := active_simulation():
        return simulation.sms
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else H100_SMS


def get_num_sms() -> int:
    return gemm_op.options.sm_limit or _all_sms()


@shared_setting
def set_num_sms(new_num_sms: int) -> None:
    """Cap the multiprocessors that a product uses. 0 means all."""
    gemm_op.options = gemm_op.options._replace(sm_limit=_in_range("num_sms", new_num_sms, 0, _all_sms()))
    scores_op.options = gemm_op.options


def get_pdl() -> bool:
    return gemm_op.options.pdl


@shared_setting
def set_pdl(new_enable_pdl: bool) -> None:
    """Use programmatic dependent launch: a product's set-up then overlaps the kernel before it."""
    gemm_op.options = gemm_op.options._replace(pdl=bool(new_enable_pdl))
    scores_op.options = gemm_op.options


def get_tc_util() -> int:
    return _stored.tc_util or 100


@shared_setting
def set_tc_util(new_tc_util: int) -> None:
    """Only stored, as DeepGEMM does on Hopper."""
    _stored.tc_util = _in_range("tc_util", new_tc_util, 0, 100)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _stored.alignment


@shared_setting
def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Groups of the m-contiguous layouts start at multiples of this many rows."""
    _stored.alignment = _in_range("alignment", new_value, 1)


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return _DEFAULT_ALIGNMENT


@shared_setting
def set_ignore_compile_dims(new_value: bool) -> None:
    """A hint with no effect here: we compile no size into a kernel."""


@shared_setting
def set_block_size_multiple_of(new_value: int | Sequence[int]) -> None:
    """A hint for DeepGEMM's choice of tiles, with no effect on ours."""
    for size in new_value if isinstance(new_value, Sequence) and len(new_value) == 2 else [new_value]:
        _in_range("block size", size, 1)
