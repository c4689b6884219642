"""Finds the dense layers of a model that moe_hal may run, and those of their weights that can be held as codes."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import CodeType
from typing import NamedTuple

from torch import nn

from moe_hal.integrations.peft.dense import is_plain_lora
from moe_hal.layers.linear import DenseMatrix, is_ordinary
from moe_hal.layers.weight_loading import saved_path
from moe_hal.weights.stored_matrix import StoredMatrix

_ROUTER_CLASS = re.compile(r"Router|Gating$|(?i:moe|topk)\w*Gate$")
_ROUTER_NAME = re.compile(r"gate|gating\w*|\w*router\w*|\w*(expert|moe)s?_gate")
# What a `StoredMatrix` answers as the parameter would.
_DESCRIPTIONS = ("dtype", "device", "shape", "requires_grad")
_NOT_IN_A_FORWARD = re.compile(r"__init__|\w*(init_weights|reset_parameters|resize|tie_weights)\w*")


class DenseLayer(NamedTuple):
    """A linear layer or an embedding, under one of its names.

    Attributes:
        key: Its weight's, in a `state_dict`.
        is_read: Whether a module around it computes with that weight itself.
    """

    key: str
    module: nn.Module
    is_read: bool


def dense_layers(model: nn.Module) -> list[DenseLayer]:
    """All but routers, gates that weight experts, and adapters' factors. Subclasses are among them."""
    return list(_search(model, "", frozenset()))


def dense_matrices(model: nn.Module) -> dict[str, DenseMatrix]:
    """The weights that are codes or could be, by the key that each has in a `state_dict`. Embeddings are among them."""
    return {layer.key: DenseMatrix(layer.module) for layer in dense_layers(model) if takes_codes(layer)}


def takes_codes(layer: DenseLayer) -> bool:
    return DenseMatrix(layer.module).is_quantized or (not layer.is_read and is_ordinary(layer.module))


def has_quantized_dense(model: nn.Module) -> bool:
    return any(isinstance(module, StoredMatrix) for module in model.modules())


def tied_keys(model: nn.Module) -> list[tuple[str, ...]]:
    """The keys of each weight that several modules hold. A model that is being loaded has so far only declared them."""
    holders: dict[int, dict[str, nn.Module]] = {}
    weights: dict[str, nn.Parameter | StoredMatrix] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, held in (module._parameters | module._modules).items():
            if isinstance(held, (nn.Parameter, StoredMatrix)):
                weights[_key(path, name)] = held
                holders.setdefault(id(held), {})[_key(path, name)] = module
    for target, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if target in weights and source in weights and weights[target].device.type == "meta":
            joining = holders.pop(id(weights[target]), {})
            holders.setdefault(id(weights[source]), {}).update(joining)
    return [tuple(group) for group in holders.values() if len(set(group.values())) > 1]


def with_tied(model: nn.Module, matrices: Mapping[str, DenseMatrix], keys: Iterable[str]) -> list[tuple[str, ...]]:
    """Each of these keys once, with all others under which the model has the same weight."""
    names: dict[DenseMatrix, tuple[str, ...]] = {}
    for key, matrix in matrices.items():
        names[matrix] = (*names.get(matrix, ()), key)
    ties = {key: group for group in tied_keys(model) for key in group}
    return list(dict.fromkeys(ties.get(key) or names[matrices[key]] for key in keys))


def _key(path: str, name: str) -> str:
    return f"{saved_path(path)}.{name}".removeprefix(".")


def _own_name(path: str) -> str:
    """What a layer's parent calls it, whatever has wrapped it since."""
    return saved_path(path).replace(".base_layer", "").rpartition(".")[2]


def _search(module: nn.Module, path: str, read: frozenset[str]) -> Iterator[DenseLayer]:
    """`read` has the names of the layers whose weights the modules around this one use."""
    if _ROUTER_CLASS.search(type(module).__name__):
        return
    if isinstance(module, (nn.Linear, nn.Embedding)):
        yield DenseLayer(_key(path, "weight"), module, _own_name(path) in read)
        return
    if "base_layer" in module._modules and not is_plain_lora(module):
        read |= {_own_name(path)}
    read |= _weights_read(type(module))  # type: ignore[arg-type]
    for name, child in module._modules.items():
        is_adapter = "base_layer" in module._modules and name != "base_layer"
        if child is not None and not is_adapter and not _routes(module, name, child):
            yield from _search(child, f"{path}.{name}".removeprefix("."), read)


def _routes(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """By its name, or because it gives a number for each of the experts beside it."""
    experts = parent._modules.get("experts")
    count = len(experts) if isinstance(experts, (nn.ModuleList, nn.ModuleDict)) else getattr(experts, "num_experts", 0)
    scores_experts = experts is not None and isinstance(child, nn.Linear) and child.out_features in (1, count)
    return scores_experts or bool(_ROUTER_NAME.fullmatch(name))


@cache
def _weights_read(kind: type) -> frozenset[str]:
    """Each `name` for which this class's methods use the values of `name.weight`, as Mamba's do for a fused kernel."""
    if kind.__module__.startswith(("peft.", "transformers.modeling_utils", "transformers.generation")):
        return frozenset()
    methods = (inspect.unwrap(each) for name, each in vars(kind).items() if _may_run_in_forward(name, each))
    own = (name for method in methods if inspect.isfunction(method) for name in _reads_in(method.__code__))
    return frozenset(own).union(*map(_weights_read, kind.__bases__))


def _may_run_in_forward(name: str, member: object) -> bool:
    return inspect.isfunction(member) and not _NOT_IN_A_FORWARD.fullmatch(name)


def _reads_in(code: CodeType) -> Iterator[str]:
    if "weight" in code.co_names:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            described = after.opname == "LOAD_ATTR" and after.argval in _DESCRIPTIONS
            if (step.opname, step.argval) == ("LOAD_ATTR", "weight") and not described:
                yield str(owner.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads_in(constant)
