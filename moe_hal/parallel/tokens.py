"""Checks that the ranks of an `AllReduce` plan have the same tokens. Otherwise they would add up unrelated results."""

import torch
from torch import Tensor

from moe_hal.parallel.collectives import Ranks, gather_from_ranks, signature
from moe_hal.parallel.saved_copies import check_no_lost_writes

_PROBES = 4
_NEVER, _ONCE, _ALWAYS = range(3)
_LIBRARY = torch.library.Library("moe_hal", "FRAGMENT")


class TokenCheck:
    """A check waits for the device. So only a model's first layer makes it in every call, and the others once."""

    def __init__(self, ranks: Ranks, layer: int) -> None:
        self.ranks = ranks
        when = _NEVER if ranks.size == 1 else _ONCE if layer else _ALWAYS
        # The op reads and writes this unseen by the compiler, so that one graph serves all calls and all layers.
        with torch.inference_mode(False):
            self.state = torch.tensor([when, layer], device="cpu")

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Gives `ids`, which the caller must go on with, so that a compiler keeps the check and keeps it first."""
        if not torch.compiler.is_compiling() and self.state.tolist()[0] == _NEVER:
            check_no_lost_writes(self.state)
            return ids
        checked: Tensor = torch.ops.moe_hal.check_tokens(
            x.detach(), weights.detach(), ids, self.state, signature(x, weights), self.ranks.group, self.ranks.size
        )
        return checked


def _check(x: Tensor, weights: Tensor, ids: Tensor, state: Tensor, mode: int, group: str, size: int) -> Tensor:
    check_no_lost_writes(state)
    when, layer = state.tolist()
    if when != _NEVER and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        # Sizes come first, since a collective of unequal sizes hangs or aborts.
        header = torch.tensor([layer, len(x), mode], device=x.device)
        layers, counts, modes = gather_from_ranks(header, group, size).T.tolist()
        if len(set(layers)) > 1:
            raise RuntimeError("the ranks are calling different layers; all must call the same ones, in one order")
        if len(set(counts)) > 1:
            raise _different(f"the ranks have {counts} tokens")
        if len(set(modes)) > 1:
            raise _different("the ranks' inputs differ in dtype, requires_grad or grad mode")
        if len(x):
            _compare(x, weights, ids, group, size)
        if when == _ONCE:
            state.data[0] = _NEVER
    return _copy_ids(x, weights, ids)


def _compare(x: Tensor, weights: Tensor, ids: Tensor, group: str, size: int) -> None:
    """A few projections stand for a token. They may differ by rounding, as they do between unlike processors."""
    routed = ids >= 0  # Padding may hold anything.
    rows = torch.where(routed.any(1, keepdim=True), x, 0).float()
    probes = torch.arange(1, 1 + x.shape[1] * _PROBES, device=x.device).view(-1, _PROBES).square().float().sin()
    with torch.autocast(x.device.type, enabled=False):
        mine = (rows.norm(dim=1, keepdim=True), rows @ probes, torch.where(routed, weights, 0).float(), ids.float())
    everyone = gather_from_ranks(torch.cat(mine, dim=1).nan_to_num(0, 0, 0), group, size)
    norms, projections, shares, choices = everyone.split([part.shape[1] for part in mine], dim=2)
    slack = torch.finfo(x.dtype).eps ** 0.5 / 2 if x.element_size() < 4 else 1e-4
    tokens_differ = ((projections - projections[0]).abs() > slack * norms).any()
    routes_differ = ((shares - shares[0]).abs() > slack * shares.abs().sum(2, keepdim=True)) | (choices != choices[0])
    if tokens_differ:
        raise _different("the ranks have different tokens")
    if routes_differ.any():
        raise _different("the ranks route their tokens differently, from unlike routers, masks or replayed routes")


def _different(fault: str) -> RuntimeError:
    return RuntimeError(
        f"{fault}, but AllReduce needs the same input on all; to give each rank its own tokens, use AllToAll"
    )


def _copy_ids(x: Tensor, weights: Tensor, ids: Tensor, *_: object) -> Tensor:
    return ids.clone(memory_format=torch.contiguous_format)


_LIBRARY.define(
    "check_tokens(Tensor x, Tensor weights, Tensor ids, Tensor state, int mode, str group, int size) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_LIBRARY.impl("check_tokens", _check, "CompositeExplicitAutograd")
torch.library.register_fake("moe_hal::check_tokens", _copy_ids, lib=_LIBRARY)
