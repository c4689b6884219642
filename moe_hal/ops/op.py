"""How an op is defined, and how a call reaches its plan: directly, or through torch's dispatcher.

Every op takes `device=` as a string and finds its backend when it is planned. So traced code never touches the plugin
table, and an exported program that left `device` out follows its tensors wherever it is loaded.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from moe_hal.backend import selection
from moe_hal.backend.discovery import emulation_setting
from moe_hal.ops.plans import Arguments, Call, Plan, PlanCache, picker
from moe_hal.storage import check_storage, is_plain

_is_nested = attrgetter("is_nested")
_are_all_none = frozenset([None]).issuperset  # Comparing a tensor with None would cost more than a small call.

LIBRARY = torch.library.Library("moe_hal", "DEF")

# An op's arguments by name, or what its backward keeps. `wanted` names the arguments that need a gradient.
Values = SimpleNamespace


def watched() -> bool:
    """Whether a mode, a profiler or forward-mode differentiation must see each op."""
    return (
        _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _profiler_enabled()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


class Op:
    """A torch op. Exported programs hold its schema, so that may gain optional arguments at its end and nothing else.

    A plan is found by equal options, and 2.0 equals 2. So a public function must check the types of its counts.

    Args:
        validate: The one check of the op's arguments, for eager, traced and exported calls. It gives their `Call`.
        flops: Takes the arguments with shapes for tensors, and `out_shape`.
    """

    def __init__(self, schema: str, validate: Callable[..., Call], flops: Callable[..., int] | None = None) -> None:
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.moe_hal, name)
        self.torch_op, self.plans, self._validate = packet.default, PlanCache(), validate
        # Compiled programs call the overload, and the dispatcher's round trip would be a tenth of a decoding step.
        self._dispatch, self.torch_op._op = self.torch_op._op, self._call_from_program
        declared = self.torch_op._schema.arguments
        self._names = [argument.name for argument in declared]
        self._defaults = tuple(argument.default_value for argument in declared)
        # A model passes one input to weights of many sizes, whose plans would otherwise be tried in turn.
        self._weight = self._names.index("weight") if "weight_format" in self._names else 0
        self._lists = [place for place, argument in enumerate(declared) if "List" in str(argument.type)]
        self._tensors = [place for place, argument in enumerate(declared) if "Tensor" in str(argument.type)]
        self._options = picker([place for place in range(len(declared)) if place not in self._tensors])
        LIBRARY.impl(name, self._body, "CompositeExplicitAutograd")
        torch.library.register_fake(self.torch_op, self._fake, lib=LIBRARY)
        if flops is not None:
            # Importing the counter imports Triton, so this waits until someone else does.
            counter = "torch.utils.flop_counter"
            wrapt.register_post_import_hook(lambda module: module.register_flop_formula(packet)(flops), counter)

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            return self.torch_op(*arguments)
        plan, inputs = (None, ()) if watched() else self._plan(arguments, True)
        if plan is None:
            self._check_before_dispatch(arguments)
            self._validate(*arguments)  # Torch's own words for an argument of the wrong type would not name it.
        elif plan.plain and not (plan.requires_grad and is_grad_enabled()):
            return plan.run(inputs)
        return self._dispatch(*arguments)

    def differentiate(self, save: Callable[..., dict[str, Any]], backward: Callable[..., dict[str, Tensor]]) -> None:
        """Gives the first result a gradient.

        Args:
            save: Takes the arguments as `Values` and the results, and gives by name what backward needs.
            backward: Takes that as `Values`, with `wanted` and `device`, and the gradient. It gives gradients by name.
        """

        def setup_context(ctx: Any, inputs: Arguments, output: Any) -> None:
            given = dict(zip(self._names, inputs, strict=True))
            results = output if isinstance(output, tuple) else (output,)
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)
            wanted = {name for name, value in given.items() if getattr(value, "requires_grad", False)}
            kept = save(Values(**given, wanted=wanted), *results) | {"wanted": wanted, "device": given["device"]}
            ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
            ctx.save_for_backward(*map(kept.pop, ctx.tensor_names))
            ctx.others = kept

        def in_argument_order(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
            if is_grad_enabled():
                name = self.torch_op.name()
                raise RuntimeError(f"{name} has no second derivative, so backward cannot take create_graph=True")
            kept = Values(**dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)), **ctx.others)
            for name in ctx.tensor_names:
                check_storage(name, getattr(kept, name))
            found = {} if grad is None else backward(kept, grad)
            return tuple(found.get(name) for name in self._names[: len(ctx.needs_input_grad)])

        torch.library.register_autograd(self.torch_op, in_argument_order, setup_context=setup_context, lib=LIBRARY)

    def _plan(self, arguments: Arguments, directly: bool) -> tuple[Plan | None, Arguments]:
        """The plan for these arguments and its inputs. To run `directly`, none serves what only torch can unwrap."""
        key: Hashable = None
        try:
            key = (
                self._options(arguments),
                arguments[0].numel(),
                self._weight and arguments[self._weight].numel(),
                get_num_threads(),
                emulation_setting(),
                selection.generation,
            )
            for plan in self.plans.get(key, ()):
                if _are_all_none(plan.absent(arguments)):
                    inputs = plan.inputs(arguments)
                    try:
                        if not any(map(_is_nested, inputs)) and plan.matches(*inputs):
                            return plan, inputs
                    except AttributeError:  # This call leaves out a tensor that the plan has.
                        continue
        except (AttributeError, TypeError, ValueError, RuntimeError):  # A bad argument, which the validator will name.
            key = None
        if directly and (_is_tracing() or torch._C._are_functorch_transforms_active()):
            return None, ()
        if directly and not all(is_plain(each) for each in arguments if isinstance(each, Tensor)):
            return None, ()
        plan = Plan(self._validate(*arguments), arguments, self._names, self._tensors)
        if key is not None and plan.reusable:
            self.plans.add(key, plan)
        return plan, plan.inputs(arguments)

    def _call_from_program(self, *given: Any, **named: Any) -> Any:
        """Runs a plan directly where `__call__` would. Only the dispatcher makes sense of arguments out of order."""
        in_order = not named or [*named] == self._names[len(given) : len(given) + len(named)]
        if in_order and not watched():
            plan, inputs = self._plan(self._completed((*given, *named.values())), True)
            if plan is not None and plan.plain and not (plan.requires_grad and is_grad_enabled()):
                return plan.run_for_schema(inputs)
        return self._dispatch(*given, **named)

    def _body(self, *given: Any) -> Any:
        # Torch would take an op with no forward rule to have a derivative of zero.
        if forward_ad._current_level >= 0 and given[0].is_floating_point():
            raise NotImplementedError("moe_hal's operators have no forward-mode derivative; use backward")
        plan, inputs = self._plan(self._completed(given), directly=False)
        assert plan is not None
        return plan.run_for_schema(inputs)

    def _fake(self, *given: Any) -> Any:
        call = self._validate(*self._completed(given))
        results = [given[0].new_empty(each.shape, dtype=each.dtype) for each in call.results + call.unused]
        return results[0] if len(results) == 1 else tuple(results)

    def _completed(self, given: Arguments) -> Arguments:
        """Torch leaves out trailing defaults, and AOTInductor passes None for an empty list."""
        arguments = [*given, *self._defaults[len(given) :]]
        for place in self._lists:
            arguments[place] = tuple(arguments[place] or ())
        return tuple(arguments)

    def _check_before_dispatch(self, arguments: Arguments) -> None:
        tensors = {name: each for name, each in zip(self._names, arguments, strict=True) if isinstance(each, Tensor)}
        if _is_tracing():
            raise NotImplementedError("moe_hal's operators cannot be traced by torch.jit; use torch.export")
        transforms = torch._C._functorch.get_interpreter_stack() or ()
        training = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
        if training and any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms):
            raise NotImplementedError("moe_hal's operators have no gradient under torch.func; use torch.autograd.grad")
        for name, tensor in tensors.items():  # Torch may read one on the way to the op, as it does to negate it.
            check_storage(name, tensor)
