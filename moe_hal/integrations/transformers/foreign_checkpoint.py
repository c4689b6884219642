"""Another library's quantised checkpoint, checked against the model that its config describes."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moe_hal.integrations.transformers.checkpoint_files import CheckpointFiles
from moe_hal.integrations.transformers.checkpoint_linears import find_linears
from moe_hal.integrations.transformers.checkpoint_plan import Plan, plan_for
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.layers.weight_slots import AnyWeight
from moe_hal.weights.foreign import read_floats, read_settings, read_stack
from moe_hal.weights.foreign.reading import check_floats
from moe_hal.weights.foreign.schemes import FETCH_AGAIN


class ForeignCheckpoint:
    """It fetches the weights only once the config and the index show nothing to refuse."""

    def __init__(self, files: CheckpointFiles, config: Mapping[str, Any], skeleton: Any, dtype: torch.dtype) -> None:
        self.skeleton, self.dtype, self.has_warned = skeleton, dtype, False
        self.settings = read_settings(config)
        self.settings.check(next(iter(expert_matrices(skeleton)), "the model's matrices"))
        listed = files.keys()
        self.plan = self._checked_plan(listed)
        self.tensors = files.tensors()
        for key in (key for matrix in self.plan.matrices for key in matrix.keys.values() if key not in self.tensors):
            raise ValueError(f"the index lists {key}, but no shard has it. {FETCH_AGAIN}")
        if self.tensors.keys() != set(listed):
            self.plan = self._checked_plan(list(self.tensors))
        self.settings = self.settings.among([matrix.module for matrix in self.plan.matrices])
        for key in (key for key in self.plan.spare_biases if self.tensors[key].any()):
            raise ValueError(f"the checkpoint has {key}, but the config's model has no such bias. {FETCH_AGAIN}")
        self.linears = find_linears(skeleton, (stored for stored, _ in self.plan.others))

    @property
    def coded_keys(self) -> list[str]:
        """The weights that are left to `read`: the experts', and those of the linear layers that are quantised."""
        return [*self.plan.stacks, *self.linears]

    def the_rest(self) -> dict[str, Tensor]:
        """As a float checkpoint would have them."""
        locate, parameters, state_dict = locator(self.skeleton), self.skeleton.state_dict(), {}
        coded = {stored.name for linear in self.linears.values() for stored, _ in linear.members}
        for stored, shape in self.plan.others:
            if stored.name in coded:
                continue
            if stored.is_quantized:
                state_dict[stored.name] = read_floats(stored, self.tensors, self.settings, self.dtype, shape)
                continue
            tensor = state_dict[stored.name] = self.tensors[stored.name]
            if tensor.ndim > 1 and parameters[locate(stored.name)[0]].is_floating_point():
                check_floats(stored.name, tensor, f". {FETCH_AGAIN}")
        return state_dict

    def read(self, key: str) -> AnyWeight:
        def warn(reason: str) -> None:
            if not self.has_warned:
                self.has_warned = True
                warnings.warn(
                    f"{key} is kept in floats, since {reason}. So is any other weight that no one quantised form holds "
                    "exactly; expert_bytes(model) and dense_bytes(model) give the totals",
                    stacklevel=1,
                )

        if key in self.linears:
            return self.linears[key].read(self.skeleton, self.tensors, self.settings, self.dtype, warn)
        return read_stack(self.plan.stacks[key], self.tensors, self.settings, self.dtype, warn)

    def sizes(self) -> dict[str, int]:
        """The bytes that each will take. Of weights whose tensors have the same types and shapes, one is converted."""
        members = {key: stack.members for key, stack in self.plan.stacks.items()}
        members |= {key: [stored for stored, _ in linear.members] for key, linear in self.linears.items()}
        sizes, by_form = {}, {}
        for key, matrices in members.items():
            tensors = (self.tensors[name] for matrix in matrices for name in sorted(matrix.keys.values()))
            form = self.skeleton.get_parameter(key).shape, *((tensor.dtype, tensor.shape) for tensor in tensors)
            if form not in by_form:
                by_form[form] = self.read(key).nbytes
            sizes[key] = by_form[form]
        return sizes

    def _checked_plan(self, keys: list[str]) -> Plan:
        plan = plan_for(self.skeleton, keys)
        members = (member for stack in plan.stacks.values() for member in stack.members)
        self.settings.check_experts(member.module for member in members if member.is_quantized)
        return plan
