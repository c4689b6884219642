"""Random and hand-made arguments for the operators, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_hal.options import Activation, as_activation

Arguments = dict[str, Any]

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
UNIT_WIDTH = 128
# silu(1) · 1, which unit expert 0 gives for x = 1.
UNIT = 0.7310585786300049


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def normal(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def matrices(experts: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Weights that keep their input's scale."""
    return normal(experts, rows, columns, dtype=dtype, scale=max(columns, 1) ** -0.5)


def routed_ids(tokens: int, experts: int, top_k: int, dropped: float = 0.0) -> Tensor:
    """Each token's distinct experts, with loads as uneven as a real router's. A share of the routes are -1."""
    ids = (torch.randn(tokens, experts) + torch.randn(experts)).topk(top_k).indices.int()
    return ids.masked_fill(torch.rand(ids.shape) < dropped, -1)


def scattered_map(experts: int, local: int) -> Tensor:
    """An `expert_map` that keeps `local` experts, in no particular order."""
    places = torch.randperm(experts).int()
    return places.masked_fill(places >= local, -1)


def offsets_of(sizes: Sequence[int]) -> Tensor:
    return ints(sizes).cumsum(0).int()


def run_rows(sizes: Sequence[int], width: int, dtype: torch.dtype, tail: int) -> Tensor:
    """Rows for runs of these sizes, and then `tail` rows of NaN that nothing may read."""
    rows = normal(sum(sizes) + tail, width, dtype=dtype)
    rows[sum(sizes) :] = torch.nan
    return rows


def gemm_arguments(sizes: Sequence[int], out: int, width: int, dtype: torch.dtype, tail: int = 0) -> Arguments:
    weight = matrices(len(sizes), out, width, dtype)
    return {"rows": run_rows(sizes, width, dtype, tail), "weight": weight, "offsets": offsets_of(sizes)}


def combine_arguments(tokens: int, top_k: int, hidden: int, dtype: torch.dtype) -> Arguments:
    """Slots that skip some rows and read others twice. The weight beside a slot of -1 is NaN."""
    slots = torch.randint(-1, tokens * top_k, (tokens, top_k), dtype=torch.int32)
    slots[1:2] = -1
    weights = normal(tokens, top_k).masked_fill(slots < 0, torch.nan)
    return {"rows": normal(tokens * top_k, hidden, dtype=dtype), "slots": slots, "weights": weights}


def experts_arguments(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    dtype: torch.dtype,
    *,
    activation: str | Activation = "silu",
    biases: bool = False,
    dropped: float = 0.0,
    local: int | None = None,
) -> Arguments:
    """For `fused_experts`. With `local`, only that many of the experts are here, and a map says which."""
    held = experts if local is None else local
    projected = as_activation(activation).projections * width
    return {
        "x": normal(tokens, hidden, dtype=dtype),
        "w13": matrices(held, projected, hidden, dtype),
        "w2": matrices(held, hidden, width, dtype),
        "weights": torch.rand(tokens, top_k) + 0.1,
        "ids": routed_ids(tokens, experts, top_k, dropped),
        "activation": activation,
        "b13": normal(held, projected, dtype=dtype, scale=0.5) if biases else None,
        "b2": normal(held, hidden, dtype=dtype, scale=0.5) if biases else None,
        "expert_map": None if local is None else scattered_map(experts, local),
    }


def unit_experts(experts: int, tokens: int, dtype: torch.dtype, x: float = 1.0) -> Arguments:
    """Gate and up are the identity and expert e's down matrix is e + 1 times it, so e gives (e + 1) · silu(x) · x."""
    identity = torch.eye(UNIT_WIDTH, dtype=dtype)
    return {
        "x": torch.full((tokens, UNIT_WIDTH), x, dtype=dtype),
        "w13": identity.repeat(experts, 2, 1),
        "w2": identity * torch.arange(1, experts + 1, dtype=dtype)[:, None, None],
    }


def _in_larger(tensor: Tensor, columns: int, window: slice) -> Tensor:
    # All bits set is NaN in every float type, so a kernel that reads a gap shows it.
    larger = torch.empty(*tensor.shape[:-1], columns, dtype=tensor.dtype)
    larger.view(torch.uint8).fill_(0xFF)
    return larger[..., window].copy_(tensor)


def _reversed_axes(tensor: Tensor) -> Tensor:
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


# Each gives the same values at other strides.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda tensor: tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor,
    "reversed_axes": _reversed_axes,
    "unaligned": lambda tensor: _in_larger(tensor, tensor.shape[-1] + 3, slice(1, -2)),
    "every_other": lambda tensor: _in_larger(tensor, 2 * tensor.shape[-1], slice(None, None, 2)),
}
