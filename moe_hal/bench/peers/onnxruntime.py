"""onnxruntime's `MoE` and `QMoE` ops, in fp32. They take logits, so their time includes a top-k that ours does not."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_hal.bench.contenders import Contender
from moe_hal.bench.inputs import Batch, Experts, random_experts
from moe_hal.bench.presets import Layer
from moe_hal.bench.storage import Storage, usual_storage
from moe_hal.weights.formats import Int4Weight

PACKAGES = ("onnxruntime", "onnx")
HAS_BACKWARD = False

_UNCHOSEN_LOGIT = -1e4
# Larger groups are faster.
_GROUP_SIZES = (128, 64, 32)


def contenders(layer: Layer, storage: Storage, experts: Experts, dtype: torch.dtype) -> list[Contender]:
    w13, w2 = experts[:2]
    if not _serves(layer, w13.device) or dtype != torch.float32:
        return []
    if isinstance(w13, Tensor) and isinstance(w2, Tensor):
        session = _Session(layer, "MoE", [_interleaved(w13), None, w2], {})
        return [Contender("onnxruntime", storage, experts, session, partial(_with_logits, layer))]
    if storage.format != "int4":
        return []
    # `fastest` gives the one that is left out.
    choices = (False,) if storage == _fastest_storage(layer) else (False, True)
    return [_int4(layer, storage, experts, quantize_activations) for quantize_activations in choices]


def fastest(layer: Layer, device: torch.device) -> list[Contender]:
    """Its best with 4-bit weights, whatever our type and groups: fp32 input, int8 activations and large groups."""
    if not _serves(layer, device):
        return []
    storage = _fastest_storage(layer)
    experts = random_experts(layer, storage, torch.float32, device)
    return [replace(_int4(layer, storage, experts, quantize_activations=True), is_yardstick=True)]


def _serves(layer: Layer, device: torch.device) -> bool:
    return not layer.gpt_oss and device.type == "cpu"


def _fastest_storage(layer: Layer) -> Storage:
    return next(storage for size in _GROUP_SIZES if (storage := usual_storage("int4", size)).fits(layer))


def _int4(layer: Layer, storage: Storage, experts: Experts, quantize_activations: bool) -> Contender:
    w13, w2 = experts[:2]
    assert isinstance(w13, Int4Weight) and isinstance(w2, Int4Weight)
    inputs = [_interleaved(w13.packed), _interleaved(w13.scale).float(), None, w2.packed, w2.scale.float()]
    name, level = ("onnxruntime-a8", 4) if quantize_activations else ("onnxruntime", 0)
    options = {"expert_weight_bits": 4, "block_size": w13.group_size, "accuracy_level": level}
    session = _Session(layer, "QMoE", inputs, options)
    return Contender(name, storage, experts, session, partial(_with_logits, layer), quantize_activations)


def _with_logits(layer: Layer, batch: Batch) -> Batch:
    logits = torch.full((len(batch.x), layer.experts), _UNCHOSEN_LOGIT)
    return Batch(batch.x.float(), logits.scatter(1, batch.ids, batch.weights.float().log()), batch.ids)


def _interleaved(gates_then_ups: Tensor) -> Tensor:
    return torch.stack(gates_then_ups.chunk(2, dim=1), dim=2).flatten(1, 2)


class _Session:
    """A graph of one op, whose weights stay in our tensors. An input that is None is left out."""

    def __init__(self, layer: Layer, op: str, inputs: list[Tensor | None], options: dict[str, int]) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        weights = {f"weight{place}": tensor for place, tensor in enumerate(inputs) if tensor is not None}
        names = ["" if tensor is None else f"weight{place}" for place, tensor in enumerate(inputs)]
        # The session borrows these, and they borrow the arrays.
        self._arrays = [tensor.numpy() for tensor in weights.values()]
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in self._arrays]
        settings = onnxruntime.SessionOptions()
        settings.add_external_initializers(list(weights), self._values)
        settings.intra_op_num_threads = torch.get_num_threads()
        # Otherwise its idle threads spin, and slow whoever is timed next.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        model = _model(layer, op, names, weights, options).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])

    def __call__(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"x": batch.x.numpy(), "logits": batch.weights.numpy()})[0])


def _model(layer: Layer, op: str, names: list[str], weights: dict[str, Tensor], options: dict[str, int]) -> Any:
    from onnx import TensorProto, helper

    def rows(name: str, width: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["T", width])

    def placeholder(name: str, tensor: Tensor) -> Any:
        dtype = helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        proto = TensorProto(name=name, dims=tensor.shape, data_type=dtype, data_location=TensorProto.EXTERNAL)
        proto.external_data.add(key="location", value=name)
        return proto

    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    attributes: dict[str, Any] = {"k": layer.top_k, "normalize_routing_weights": 1, **swiglu, **options}
    node = helper.make_node(op, ["x", "logits", *names], ["y"], domain="com.microsoft", **attributes)
    inputs, outputs = [rows("x", layer.hidden), rows("logits", layer.experts)], [rows("y", layer.hidden)]
    graph = helper.make_graph([node], "layer", inputs, outputs, [placeholder(*named) for named in weights.items()])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
