"""A model's dense layers on our GEMM. Each is made from torch's own in place, so whatever refers to it still does."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from moe_hal.backend.selection import Device
from moe_hal.layers import weight_loading
from moe_hal.layers.host import has_own_forward
from moe_hal.layers.weight_slots import WeightSlot
from moe_hal.ops.linear import linear, torch_is_faster
from moe_hal.weights.stored import StoredWeight
from moe_hal.weights.stored_matrix import StoredMatrix

# Any other subclass, such as a DTensor or torchao's, has its own rule for torch's `linear` and none for ours.
_PLAIN = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)
# Where an instance may hold its own `forward`. accelerate's hooks keep the one that they wrap in the first.
_FORWARDS = ("_old_forward", "forward")


class _TakesStoredForm(nn.Module):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        slots = {f"{prefix}weight": DenseMatrix(self)}
        weight_loading.take_forms(weight_loading.read_forms(slots, state_dict))
        weight_loading.drop_placeholders(slots, state_dict)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


class Linear(_TakesStoredForm, nn.Linear):
    """`weight` is a parameter or, once quantised, a frozen `StoredMatrix`. A load gives it the form that it finds.

    Attributes:
        backend, quantize_activations: As for `linear`. The class has those of every layer that has not set its own.
    """

    backend: Device = None
    quantize_activations: bool = False

    def forward(self, input: Tensor) -> Tensor:
        # Reading a parameter or a child as an attribute costs a microsecond.
        parameters: dict[str, Any] = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if "weight" in parameters:
            weight = parameters["weight"]
        elif isinstance(weight := self._modules.get("weight"), StoredMatrix):
            return linear(input, weight, bias, quantize_activations=self.quantize_activations, device=self.backend)
        else:  # A parametrization, pruning or FSDP supplies it.
            weight = self.weight
        plain = type(weight) in _PLAIN and type(input) in _PLAIN and not (input.is_nested or weight.is_sparse)
        if not plain or torch_is_faster(weight, self.backend):
            return nn.functional.linear(input, weight, bias)
        return linear(input, weight, bias, device=self.backend)


class Embedding(_TakesStoredForm, nn.Embedding):
    """Looks its rows up in the codes that it shares with a quantised head."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self._modules.get("weight")
        return weight.rows(input) if isinstance(weight, StoredMatrix) else super().forward(input)


_OURS: dict[type, type] = {nn.Linear: Linear, Linear: Linear, nn.Embedding: Embedding, Embedding: Embedding}
_FORWARD_FUNCTIONS = tuple(vars(kind)["forward"] for kind in _OURS)


def is_ordinary(module: nn.Module) -> bool:
    """Whether it is a linear layer or an embedding that does only what torch's does, so that ours can stand for it."""
    if type(module) not in _OURS or getattr(module, "max_norm", None) is not None:
        return False
    own = next((vars(module)[name] for name in _FORWARDS if name in vars(module)), None)
    return not has_own_forward(module) or getattr(own, "__func__", None) in _FORWARD_FUNCTIONS


def adopt(module: nn.Module) -> None:
    """Makes an ordinary layer ours. Its parameters and hooks stay."""
    module.__class__ = _OURS.get(type(module), type(module))
    for name in _FORWARDS:
        if getattr(vars(module).get(name), "__func__", None) in _FORWARD_FUNCTIONS:
            vars(module)[name] = MethodType(type(module).forward, module)


class DenseMatrix(WeightSlot):
    """The weight of an ordinary linear layer or embedding, as [1, out, in]. Giving it codes makes the layer ours."""

    stored_type = StoredMatrix

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "weight")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((1, *self.float_shape))

    @property
    def float_shape(self) -> torch.Size:
        if isinstance(self.module, nn.Embedding):
            return torch.Size((self.module.num_embeddings, self.module.embedding_dim))
        return torch.Size((self.module.out_features, self.module.in_features))

    @property
    def legend(self) -> str:
        return "of its layer"

    def floats(self) -> Tensor:
        weight: Tensor = self.held
        return weight[None]

    def as_held(self, values: Tensor) -> Tensor:
        return values[0]

    def hold(self, weight: nn.Parameter | StoredWeight) -> None:
        super().hold(weight)
        if isinstance(weight, StoredWeight):
            adopt(self.module)
        elif "bias" in self.module._parameters:  # An optimiser's saved state goes by the parameters' order.
            self.module._parameters["bias"] = self.module._parameters.pop("bias")
