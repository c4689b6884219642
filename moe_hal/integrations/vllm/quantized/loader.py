"""Loads a quantised checkpoint: the experts by itself, and all else through the model's own loader."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from moe_hal.integrations.vllm.internals import LinearBase, ParallelLMHead
from moe_hal.integrations.vllm.quantized import internals
from moe_hal.integrations.vllm.quantized.checkpoint import QUANT_METHOD, Checkpoint
from moe_hal.integrations.vllm.quantized.dense_loading import DenseLoading, Destination
from moe_hal.integrations.vllm.quantized.expert_tensors import find_experts, match_layers
from moe_hal.integrations.vllm.quantized.experts import QuantizedExperts
from moe_hal.integrations.vllm.quantized.linears import QuantizedLinear
from moe_hal.integrations.vllm.quantized.saved_names import published_names
from moe_hal.integrations.vllm.quantized.stand_ins import StandIn
from moe_hal.integrations.vllm.refusals import UnservedError
from moe_hal.weights.foreign import StoredMatrix
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

NamedTensors = Iterator[tuple[str, Tensor]]


class DenseParameter(NamedTuple):
    """It has several layers if it is tied."""

    name: str
    layers: list[nn.Module]
    destination: Destination


class Loader(internals.DefaultModelLoader):
    """A float checkpoint passes through untouched."""

    # What is left for the model's own loader, while a quantised checkpoint is being loaded.
    _rest: NamedTensors | None = None

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        settings = internals.settings_of(model_config)
        if model_config.quantization is None or settings is None:
            super().load_weights(model, model_config)
            return
        checkpoint = Checkpoint(dict(super().get_all_weights(model_config, model)), settings, model_config.dtype)
        taken = _load_experts(model, checkpoint)
        if model_config.quantization != QUANT_METHOD:
            keys = {key for stored in taken for key in stored.keys.values()}
            modules = {stored.module for stored in taken}
            rest = ((key, each) for key, each in checkpoint.tensors.items() if not _belongs(key, keys, modules))
            self._load_rest(model, model_config, rest)
            return
        parameters = _dense_parameters(model, model_config)
        with DenseLoading([each.destination for each in parameters], checkpoint.warn_of_floats):
            self._load_rest(model, model_config, _as_floats(checkpoint, taken, model, model_config.hf_config))
        for parameter in parameters:
            _finish(parameter)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> NamedTensors:
        if self._rest is not None:
            return self._rest
        if model_config.quantization is not None:
            raise UnservedError("reloading a quantised model's weights", "it reads them only when the engine starts")
        return super().get_all_weights(model_config, model)  # type: ignore[no-any-return]

    def track_weights_loading(self, model: nn.Module, loaded: set[str] | None, quantized: bool = False) -> None:
        if quantized and loaded is not None:  # A parameter with two names is reported under only one.
            parameters = dict(model.named_parameters(remove_duplicate=False))
            filled = {id(parameters[name]) for name in loaded if name in parameters}
            loaded = {name for name, parameter in parameters.items() if id(parameter) in filled}
        super().track_weights_loading(model, loaded, quantized)

    def _load_rest(self, model: nn.Module, model_config: Any, tensors: NamedTensors) -> None:
        # By itself, vLLM looks for missing weights only in float checkpoints.
        self._rest, self.enable_weights_track = tensors, True
        try:
            super().load_weights(model, model_config)
        finally:
            self._rest = None


def _load_experts(model: nn.Module, checkpoint: Checkpoint) -> list[StoredMatrix]:
    """Gives what the model's loader must not see, with those experts of other stages and drafts that it cannot read."""
    layers: dict[str, Any] = {
        module.layer_name: module  # type: ignore[misc]
        for module in model.modules()
        if isinstance(getattr(module, "quant_method", None), QuantizedExperts)
    }
    found = find_experts(checkpoint)
    matched = match_layers(layers, found)
    for name, tensors in matched.items():
        layers[name].quant_method.load(layers[name], checkpoint, tensors)
    owners = {tensors.owner for tensors in matched.values()}
    taken = [
        each
        for each in found
        if checkpoint.is_own or each.owner in owners or any(stored.is_quantized for stored in each.matrices)
    ]
    return [stored for tensors in taken for stored in tensors.matrices]


def _belongs(key: str, keys: set[str], modules: set[str]) -> bool:
    """Whether it is one of `keys`, or lies beside them, as an activation's scale does."""
    return key in keys or key.rpartition(".")[0] in modules or key.removesuffix("_input_scale") in modules


def _as_floats(checkpoint: Checkpoint, taken: Iterable[StoredMatrix], model: nn.Module, config: Any) -> NamedTensors:
    """All other tensors as a float checkpoint would have them, each converted only when it is asked for."""
    rename = published_names(config) if checkpoint.is_own else str
    names = {stored.name for stored in taken}
    for name, stored in checkpoint.matrices.items():
        if name in names:
            continue
        if not stored.is_quantized:
            yield rename(name), checkpoint.read_floats(stored)
            continue
        matrix = checkpoint.read_matrix(stored)
        if isinstance(matrix, Tensor):
            yield rename(name), matrix.squeeze(0)
        elif matrix.shape[0] == 1:
            yield rename(name), StandIn.of(matrix, name, checkpoint.dtype)
        else:
            yield rename(name), matrix.dequantize(checkpoint.dtype)
    # Most of these are activations' scales. A quantised cache has a use for its own.
    wanted = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    wanted |= {"kv_scale"} if "k_scale" in wanted else set()
    yield from ((key, checkpoint.tensors[key]) for key in checkpoint.unused if key.rpartition(".")[2] in wanted)


def _dense_parameters(model: nn.Module, model_config: Any) -> list[DenseParameter]:
    """The weights and biases of the linear layers and heads."""
    users: dict[nn.Parameter, dict[str, nn.Module]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("weight", "bias") and parameter.numel():
                users.setdefault(parameter, {})[f"{path}.{name}"] = module
    found = []
    for parameter, named in users.items():
        layers = list(named.values())
        if any(isinstance(layer, (LinearBase, ParallelLMHead)) for layer in layers):
            takes_codes = parameter.ndim == 2 and all(internals.may_hold_codes(each, model_config) for each in layers)
            found.append(DenseParameter(next(iter(named)), layers, Destination(parameter, takes_codes)))
    return found


def _finish(parameter: DenseParameter) -> None:
    if parameter.destination.is_partly_loaded:  # vLLM has checked only that something was.
        raise ValueError(f"the checkpoint lacks one of the tensors that make up {parameter.name}. {FETCH_AGAIN}")
    if parts := parameter.destination.take_parts():
        QuantizedLinear.take_over(parameter.layers, parts)
