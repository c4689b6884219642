"""Serves `MoeHalConfig`: takes the weights to be rounded out of a load, and reads them once the rest has its place."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from transformers.core_model_loading import build_glob_alternation
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import is_progress_bar_enabled

from moe_hal.integrations.device_maps import AWAITS_CODES
from moe_hal.integrations.transformers.checkpoint_floats import StoredFloats, find_floats
from moe_hal.integrations.transformers.key_mapping import locator
from moe_hal.integrations.transformers.linears import replace_linears
from moe_hal.integrations.transformers.matrices import expert_matrices
from moe_hal.integrations.transformers.model_config import update_config
from moe_hal.integrations.transformers.placement import Placement
from moe_hal.integrations.transformers.quantize_model import check_roundable
from moe_hal.integrations.transformers.rounding_config import ROUNDING_METHOD, MoeHalConfig
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot, replace_weights
from moe_hal.weights.foreign.schemes import FETCH_AGAIN
from moe_hal.weights.quantize import check_finite, quantize


class _Job:
    """One weight to round.

    Attributes:
        slots: All that hold it, by key.
        stored: Its floats in the checkpoint. If it has none, it is rounded from what transformers puts in the model.
    """

    def __init__(self, slots: Mapping[str, WeightSlot], recipe: Mapping[str, Any]) -> None:
        self.slots, self.recipe = slots, recipe
        self.key, self.slot = next(iter(slots.items()))
        self.dtype = self.slot.float_type
        self.stored: StoredFloats | None = None

    def bytes_for_an_element(self) -> float:
        blank = torch.empty(self.slot.shape, device="meta")
        return quantize(blank, **self.recipe).nbytes / blank.numel()

    def hold_blanks(self, placement: Placement) -> None:
        """Each has its shape, and one number of memory. accelerate would take all empty tensors for one tied weight."""
        for key, slot in self.slots.items():
            zero = torch.zeros((), dtype=self.dtype, device=placement.device_of(key))
            blank: Any = nn.Parameter(zero.expand(slot.float_shape))
            blank._is_hf_initialized = True
            slot.hold(blank)

    def round(self, device: torch.device) -> AnyWeight:
        if self.stored is not None:
            return self.stored.read(self.dtype, self.recipe, device=device)
        check_roundable(self.slots)
        check_finite(self.slot.floats(), self.key)
        return quantize(self.slot.floats(), **self.recipe)

    def install(self, weight: AnyWeight, placement: Placement) -> None:
        """Tied weights share one copy on each device."""
        by_device: dict[torch.device, list[str]] = {}
        for key in self.slots:
            by_device.setdefault(placement.device_of(key), []).append(key)
        for keys in by_device.values():
            replace_weights({tuple({self.slots[key] for key in keys}): placement.place(keys[0], weight)})


@register_quantizer(ROUNDING_METHOD)
class RoundingQuantizer(HfQuantizer):
    """transformers' own hook for this would stack a layer's floats first, and put off every error until the end."""

    quantization_config: MoeHalConfig

    def __init__(self, quantization_config: MoeHalConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self.jobs: list[_Job] = []
        self.element_sizes: dict[str, float] = {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, *_: Any, **options: Any) -> None:
        self.quantization_config.check_model(model)
        self.jobs = self._jobs_for(model)
        if options.get("device_map") is not None:
            self.element_sizes = {key: job.bytes_for_an_element() for job in self.jobs for key in job.slots}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """A `device_map` of "auto" and the like goes by it."""
        return self.element_sizes.get(param_name, param.element_size())

    def load_the_rest(self, load: Callable[[], Any], model: Any, tensors: dict[str, Tensor], settings: Any) -> Any:
        """Takes our weights out of `tensors`, which `load` then gives to transformers. `settings` are that load's."""
        self.placement = Placement(settings.device_map, None, settings.disk_offload_folder)
        self._find_stored(model, tensors, settings.weight_mapping or [])
        streamed = [(job, job.stored) for job in self.jobs if job.stored is not None]
        # transformers keeps some modules in fp32, whatever the model's type.
        precise = build_glob_alternation(list(settings.dtype_plan))[0] if settings.dtype_plan else None
        for job, stored in streamed:
            job.dtype = torch.float32 if precise and precise.search(stored.key) else job.dtype
            job.hold_blanks(self.placement)
            for key in stored.found.tensors:
                tensors.pop(key, None)
        for slot in (slot for job in self.jobs for slot in job.slots.values()):
            vars(slot.module)[AWAITS_CODES] = True
        report, on_disk = load()
        report.missing_keys -= {stored.key for _, stored in streamed}
        for key in (key for job, _ in streamed for key in job.slots) if on_disk else ():
            on_disk.pop(key, None)  # It would point at the floats.
        return report, on_disk

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        config, jobs = self.quantization_config, [job for job in self.jobs if job.stored is not None]
        for slot in (slot for job in self.jobs for slot in job.slots.values()):
            vars(slot.module).pop(AWAITS_CODES, None)
        # Only now is it known which of the others are tied, since a checkpoint may have two values for one weight.
        streamed = {key for job in jobs for key in job.slots}
        jobs += [job for job in self._jobs_for(model, loaded=True) if streamed.isdisjoint(job.slots)]
        config.plan_dense(model).warn()
        self.jobs, self.element_sizes = [], {}
        shown = config.progress and is_progress_bar_enabled()
        for job in track(jobs, description="Quantising", console=Console(stderr=True), disable=not shown):
            job.install(job.round(self.placement.device_of(job.key)), self.placement)
        # Its flags would forbid casts and training.
        del model.hf_quantizer, model.config.quantization_config
        update_config(model)
        return replace_linears(model) if config.dense else model

    def _jobs_for(self, model: Any, loaded: bool = False) -> list[_Job]:
        config, tied = self.quantization_config, dict[object, dict[str, WeightSlot]]()
        matrices = expert_matrices(model) if config.format else {}
        for key, matrix in matrices.items():
            owner = matrix if loaded else matrices.get(model.all_tied_weights_keys.get(key), matrix)
            tied.setdefault(id(owner.held), {})[key] = matrix
        return [
            *(_Job(slots, config.experts_recipe or {}) for slots in tied.values()),
            *(_Job(slots, config.dense_recipe or {}) for slots in config.plan_dense(model).rounded),
        ]

    def _find_stored(self, model: Any, tensors: Mapping[str, Tensor], transforms: list[Any]) -> None:
        wanted = {key: slot for job in self.jobs for key, slot in job.slots.items()}
        # Converters go by the parameters' shapes, and some are run after others have been replaced.
        found = find_floats(copy.deepcopy(model), tensors, wanted, locator(model, transforms))
        experts, passed_on = expert_matrices(model), set[str]()
        for job in self.jobs:
            stored = [found[key] for key in job.slots if key in found]
            if job.key in experts:  # transformers would fill them with random numbers.
                if not stored:
                    raise ValueError(f"the checkpoint lacks {job.key}. {FETCH_AGAIN}")
                stored[0].check_fits()
            if len(stored) == 1 and stored[0].fits:
                job.stored = stored[0]
            else:
                passed_on.update(key for each in stored for key in each.found.tensors)
        for job in self.jobs:
            if job.stored is not None and not passed_on.isdisjoint(job.stored.found.tensors):
                job.stored = None
