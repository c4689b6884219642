"""How an op is defined, and how its body reaches a backend.

Every op takes `device=` as a string and looks the backend up in its body. So traced code never touches the plugin
table, and an exported program that left `device` out follows its tensors wherever it is loaded.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moe_hal.backend.dispatch import Dispatcher
from moe_hal.backend.selection import backend_for
from moe_hal.reference.plugin import KERNELS as REFERENCE_KERNELS
from moe_hal.torch_ops.terms import Terms
from moe_hal.weights.operand import Weight

Op = Callable[..., Any]
FlatWeight = tuple[Tensor, Tensor | None, Tensor | None, str, list[int]]

LIBRARY = torch.library.Library("moe_hal", "DEF")
_FOR_EMPTY_INPUTS = Dispatcher("reference", REFERENCE_KERNELS)


def define(schema: str, outputs: Op, run: Op) -> Op:
    """Defines an op whose last argument is `str device`.

    Args:
        outputs: Allocates the results from the other arguments. It is also the fake, so the two cannot disagree.
        run: Fills them. It is called with the backend's kernels, the results, and the other arguments.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.moe_hal, name).default
    terms = Terms(op._schema)

    def body(*arguments: Any) -> Any:
        *inputs, requested = arguments
        kernels = _kernels(requested, inputs[0])
        if terms.apply(inputs):
            # Then there are only indices to check and fills to write, which no backend should have to repeat.
            kernels = _FOR_EMPTY_INPUTS
        results = outputs(*inputs)
        device_type = inputs[0].device.type
        if autocasting(device_type):
            # The operator has cast what should be cast. Torch calls inside a kernel must keep their precision.
            with torch.autocast(device_type, enabled=False):
                run(kernels, results, *inputs)
        else:
            run(kernels, results, *inputs)
        return results

    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_hal::{name}", lambda *arguments: outputs(*arguments[:-1]), lib=LIBRARY)
    return cast(Op, op)


def differentiate(op: Any, save: Op, backward: Op) -> None:
    """Gives `op` a gradient. `backward` returns a dict, by argument name, of the gradients that it has computed."""
    names = [argument.name for argument in op._schema.arguments]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = {name for name, x in zip(names, inputs, strict=True) if getattr(x, "requires_grad", False)}
        ctx.device = inputs[-1]
        save(ctx, output, *inputs[:-1])

    def in_argument_order(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{op.name()} has no second derivative, so backward cannot take create_graph=True")
        found = backward(ctx, *grads)
        return tuple(found.get(name) for name in names)

    torch.library.register_autograd(op, in_argument_order, setup_context=setup_context, lib=LIBRARY)


def autocasting(device_type: str) -> bool:
    return device_type not in ("meta", "lazy") and torch.is_autocast_enabled(device_type)


def weight_schema(name: str) -> str:
    """A schema takes no named tuple, so a weight travels as these five arguments."""
    return f"Tensor {name}, Tensor? {name}_scale, Tensor? {name}_zeros, str {name}_format, SymInt[] {name}_blocks"


def flatten(weight: Weight) -> FlatWeight:
    blocks = [weight.block_rows, weight.block_columns, weight.parts]
    return weight.data, weight.scale, weight.zeros, weight.format, blocks


def unflatten(data: Tensor, scale: Tensor | None, zeros: Tensor | None, format: str, blocks: list[int]) -> Weight:
    return Weight(format, data, scale, zeros, *blocks)


def _kernels(requested: str, first: Tensor) -> Dispatcher:
    backend = backend_for(requested, first.device)
    if not first.is_floating_point():
        return backend.dispatcher
    if first.dtype not in backend.kernels.dtypes:
        raise TypeError(
            f"backend {backend.name!r} does not serve {first.dtype}; cast the input to one of "
            f"{backend.kernels.dtypes}, or pass device='reference'"
        )
    # Torch would take an op with no forward rule to have a derivative of zero.
    if forward_ad._current_level >= 0:
        raise NotImplementedError("moe_hal's operators have no forward-mode derivative; use backward")
    return backend.dispatcher
