"""All contact with PEFT's internals.

PEFT adapts a parameter from a `ParamWrapper` around its module, and nests one for each parameter. Their methods are
extended in place, so that it does not matter when a wrapper was made, and models keep PEFT's own classes. Each looks at
the module when it is called, and leaves to PEFT what moe_hal does not run.
"""

import functools
from collections.abc import Callable
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from moe_hal.integrations.peft import dense, merging, saved_modules
from moe_hal.integrations.peft.factors import as_lora, for_each_expert, joined, transposed
from moe_hal.integrations.peft.loading import check_fits
from moe_hal.integrations.peft.stand_ins import needs_stand_in, stand_in, standing_in
from moe_hal.integrations.peft.targets import ARGUMENTS, is_sharded, separate_matrices, takes_lora
from moe_hal.layers.expert_weights import ExpertWeights
from moe_hal.layers.host import keep_adapters_on_host
from moe_hal.layers.linear import DenseMatrix
from moe_hal.layers.shortcuts import member
from moe_hal.layers.weight_slots import WeightSlot
from moe_hal.weights.lora import Lora

Method = Callable[..., Any]

_OLDEST = (0, 22)
_MERGE = "_moe_hal_merge"


def install(peft: Any) -> None:
    tuner, model = peft.tuners.tuners_utils.BaseTuner, peft.LoraModel
    if hasattr(peft.tuners.lora, "ParamWrapper"):
        _extend(peft.tuners.lora.ParamWrapper, "update_layer", _update_layer)
    if Version(peft.__version__).release < _OLDEST:
        _extend(tuner, "inject_adapter", _inject_in_old_peft)
        return
    _extend(tuner, "inject_adapter", _inject_adapter)
    _extend(model, "_check_merge_allowed", _check_merge_allowed)
    remap = model._remap_adapter_state_dict_for_load.__func__
    model._remap_adapter_state_dict_for_load = classmethod(_extended(remap, _remap_for_load))
    for name, extension in (("forward", _forward), ("get_param", _get_param), ("merge", _merge), ("unmerge", _unmerge)):
        _extend(peft.tuners.lora.ParamWrapper, name, extension)
    _extend(peft.tuners.lora.Linear, "merge", _merge)
    _extend(peft.tuners.lora.Linear, "unmerge", _unmerge)
    _extend(peft.tuners.lora.LoraLayer, "resolve_lora_variant", _resolve_variant)
    _extend(peft.utils.ModulesToSaveWrapper, "update", _copy_to_save)
    _extend(peft.utils.ModulesToSaveWrapper, "unload_and_optionally_merge_module", _unload_copy)
    for module in (peft, peft.utils, peft.utils.save_and_load, peft.peft_model):  # Each has imported it by name.
        _extend(module, "set_peft_model_state_dict", _set_state_dict)
    for module in (peft, peft.utils, peft.utils.other):
        _extend(module, "prepare_model_for_kbit_training", _prepare_for_kbit_training)


def _extend(kind: Any, name: str, extension: Method) -> None:
    setattr(kind, name, _extended(getattr(kind, name), extension))


def _extended(original: Method, extension: Method) -> Method:
    """An extension takes the method that it replaces, and then that method's arguments."""

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return extension(original, *arguments, **options)

    return method


def _inject_adapter(
    original: Method, tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any
) -> None:
    saved_modules.check_saved_modules_train(model, tuner.peft_config[adapter_name])
    sharded = [module for module in model.modules() if is_sharded(module)]
    earlier = set(model.parameters())
    with standing_in(model), dense.codes_untargeted(tuner, model):
        original(tuner, model, adapter_name, *arguments, **options)
    keep_adapters_on_host(model)
    if sharded:
        from moe_hal.parallel.adapters import start_alike  # It takes a second to import.

        start_alike(model, [parameter for parameter in model.parameters() if parameter not in earlier])


def _inject_in_old_peft(
    original: Method, tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any
) -> None:
    config = tuner.peft_config[adapter_name]
    saved_modules.check_saved_modules_train(model, config)
    targets = {target.rpartition(".")[2] for target in getattr(config, "target_parameters", None) or ()}
    if any(needs_stand_in(module, target) for module in model.modules() for target in targets):
        raise ValueError("adapters on quantised or sharded experts need PEFT 0.22 or newer; run: pip install -U peft")
    original(tuner, model, adapter_name, *arguments, **options)


def _update_layer(original: Method, wrapper: Any, *arguments: Any, **options: Any) -> None:
    """Without moe_hal, PEFT takes Llama 4's experts for [E, out, in]. Adapters' files must fit either way."""
    own = vars(_innermost(wrapper))
    hidden = {"is_transposed": own.pop("is_transposed")} if own.get("hides_transposition") else {}
    try:
        original(wrapper, *arguments, **options)
    finally:
        own.update(hidden)


def _copy_to_save(original: Method, wrapper: Any, *arguments: Any, **options: Any) -> None:
    original(wrapper, *arguments, **options)
    dense.dequantize_copy(wrapper.modules_to_save)
    saved_modules.mark(wrapper.modules_to_save, True)


def _resolve_variant(original: Method, layer: Any, *arguments: Any, **options: Any) -> Any:
    if getattr(options.get("config"), "use_dora", False) and DenseMatrix(_innermost(layer)).is_quantized:
        raise ValueError("DoRA needs its layer's floats, but this one is quantised; use LoRA, or dequantize() first")
    return original(layer, *arguments, **options)


def _unload_copy(original: Method, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    kept = original(wrapper, *arguments, **options)
    saved_modules.mark(kept, False)
    return kept


def _prepare_for_kbit_training(original: Method, *arguments: Any, **options: Any) -> Any:
    prepared = original(*arguments, **options)
    dense.follow_parameters(prepared)
    return prepared


def _set_state_dict(
    original: Method, model: Any, peft_model_state_dict: Any, adapter_name: str = "default", *rest: Any, **options: Any
) -> Any:
    saved_modules.check_same_forms(model, peft_model_state_dict, adapter_name)
    return original(model, peft_model_state_dict, adapter_name, *rest, **options)


def _remap_for_load(
    original: Method, kind: type, model: nn.Module, config: Any, adapter_name: str, state_dict: Any
) -> Any:
    tensors = original(kind, model, config, adapter_name, state_dict)
    check_fits(model, tensors, adapter_name)
    return tensors


def _get_param(original: Method, wrapper: Any) -> Any:
    """PEFT reads only its shape, type and device, where these hooks leave it to PEFT at all."""
    experts, name = _innermost(wrapper), wrapper.parameter_name
    if is_sharded(experts):
        if not isinstance(experts, ExpertWeights):
            raise ValueError("PEFT cannot adapt a transformers model's sharded experts; merge the adapter first")
        if name not in ARGUMENTS:
            raise ValueError(f"PEFT cannot adapt {name} of sharded experts; target only w13 and w2")
    return stand_in(experts, name) if needs_stand_in(experts, name) else original(wrapper)


def _forward(original: Method, wrapper: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    """Each wrapper adds its weight's `Lora` to the call that it passes inward."""
    if wrapper.disable_adapters or wrapper.merged or options.get("adapter_names") is not None:
        return original(wrapper, x, *arguments, **options)  # It adds no adapter, or refuses.
    options.pop("adapter_names", None)
    experts, name = _innermost(wrapper), wrapper.parameter_name
    if not takes_lora(experts, name):
        _check_peft_can_adapt(wrapper)
        return original(wrapper, x, *arguments, **options)
    if loras := _loras(wrapper, wrapper.active_adapters):
        if separate_matrices(experts):
            options["loras"] = options.get("loras", {}) | {name: joined(loras)}
        else:
            options[ARGUMENTS[name]] = joined(loras)
    return wrapper._modules["base_layer"](x, *arguments, **options)


def _check_peft_can_adapt(wrapper: Any) -> None:
    if any(needs_stand_in(module, wrapper.parameter_name) for module in _innermost(wrapper).modules()):
        raise ValueError(
            f"{wrapper.parameter_name} is quantised or sharded, so only moe_hal can adapt it, but its module has been "
            "wrapped or given another forward since; wrap the layer around the experts instead"
        )


def _check_merge_allowed(original: Method, tuner: Any) -> None:
    """It comes before the first layer is merged."""
    for module in tuner.model.modules():
        if "parameter_name" in vars(module):
            _check_whole(module)
    dense.check_mergeable(tuner.model)
    original(tuner)


def _check_whole(wrapper: Any) -> None:
    if is_sharded(_innermost(wrapper)):
        raise ValueError("an adapter cannot be merged into sharded experts or out of them; do that in one process")


def _merge(original: Method, wrapper: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    _check_whole(wrapper)
    slot = _slot_of(wrapper)
    earlier = _merge_of(wrapper) if wrapper.merged else merging.Merge(slot.times_quantized)
    if not slot.is_quantized:
        original(wrapper, safe_merge, adapter_names)
        vars(wrapper)[_MERGE] = earlier
    elif names := [name for name in check_adapters_to_merge(wrapper, adapter_names) if name in wrapper.lora_A]:
        if isinstance(slot, DenseMatrix):
            dense.check_layer_mergeable(wrapper, "this layer")
        vars(wrapper)[_MERGE] = merging.merge(slot, joined(_loras(wrapper, names)), earlier if wrapper.merged else None)
        wrapper.merged_adapters.extend(names)


def _unmerge(original: Method, wrapper: Any) -> None:
    slot = _slot_of(wrapper)
    if wrapper.merged:
        _check_whole(wrapper)
        merging.check_reversible(slot, _merge_of(wrapper))
    if wrapper.merged and slot.is_quantized:
        merging.restore(slot, vars(wrapper).pop(_MERGE))
        wrapper.merged_adapters.clear()
    else:
        original(wrapper)


def _slot_of(wrapper: Any) -> WeightSlot:
    module, name = _innermost(wrapper), vars(wrapper).get("parameter_name")
    return DenseMatrix(module) if name is None else WeightSlot(module, name)


def _merge_of(wrapper: Any) -> merging.Merge:
    """It has no record if PEFT merged it before moe_hal was imported."""
    found: merging.Merge = vars(wrapper).get(_MERGE, merging.Merge(0))
    return found


def _innermost(module: Any) -> Any:
    """`get_base_layer`, in a tenth of the time."""
    while "base_layer" in module._modules:
        module = module._modules["base_layer"]
    return module


def _loras(wrapper: Any, names: list[str]) -> list[Lora]:
    a, b = wrapper._modules["lora_A"]._modules, wrapper._modules["lora_B"]._modules
    experts = getattr(wrapper, "num_experts", 1)
    loras = [
        as_lora(member(a[n], "weight"), member(b[n], "weight"), wrapper.scaling[n], experts) for n in names if n in a
    ]
    own = _innermost(wrapper).__dict__
    if "separate_matrices" in own and "moe_num_experts" in own:  # DBRX's, which lie end to end.
        loras = [for_each_expert(lora, own["moe_num_experts"]) for lora in loras]
    # These adapt the weight as it lies, by input and then by output.
    if own.get("hides_transposition") or wrapper.__dict__.get("parameter_name") in own.get("transposed_matrices", ()):
        return [transposed(lora) for lora in loras]
    return loras
