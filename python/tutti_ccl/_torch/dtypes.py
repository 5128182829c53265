"""Torch's dtypes and operators in the engine's terms. Importing this gives them to the extension."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native import OPS, TYPES, bind_torch

BYTE = TYPES["uint8"]

_TORCH_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_TYPES = {getattr(torch, _TORCH_NAMES.get(name, name)): number for name, number in TYPES.items()}
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)

_SUMS = {"SUM": "sum", "AVG": "avg"}
_ARITHMETIC = _SUMS | {"PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": "band", "BOR": "bor", "BXOR": "bxor"}
_LOGICAL = {"SUM": "lor", "PRODUCT": "land", "MIN": "land", "MAX": "lor"}


def _element(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype.to_real() if dtype.is_complex else dtype


def _reductions(dtype: torch.dtype) -> dict[int, tuple[int, int]]:
    if dtype.is_complex:
        names = _SUMS
    elif dtype.is_floating_point:
        names = _ARITHMETIC
    else:
        names = (_LOGICAL if dtype == torch.bool else _ARITHMETIC) | _BITWISE
    element = _TYPES[_element(dtype)]
    return {hash(dist.ReduceOp(getattr(dist.ReduceOp, name))): (element, OPS[own]) for name, own in names.items()}


def _premul_sum(dtype: torch.dtype, op: Any) -> tuple[int, bytes]:
    element = _element(dtype)
    if op.op.name != "PREMUL_SUM" or element not in _TYPES or not element.is_floating_point:
        raise ValueError(f"tutti cannot reduce {dtype} with {op.op.name}")
    scalar = torch.tensor([float(op.__getstate__()[1])], dtype=element, device="cpu")
    return _TYPES[element], bytes(scalar.view(torch.uint8).tolist())


bind_torch(
    torch.Tensor,
    torch.nn.Parameter,
    torch.strided,
    frozenset({*_TYPES, torch.bool}),  # a complex tensor may be lazily conjugated
    {dtype: _reductions(dtype) for dtype in (*_TYPES, torch.bool, *_COMPLEX)},
    _premul_sum,
    timedelta(),
)
