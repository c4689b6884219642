"""onnxruntime's `MoE` and `QMoE` ops, in fp32. They take logits, so their time includes a top-k that ours does not."""

from typing import Any

import torch
from torch import Tensor

from moe_hal.bench.contenders import Contender
from moe_hal.bench.inputs import Batch, Experts
from moe_hal.bench.presets import Layer
from moe_hal.weights.formats import Int4Weight

PACKAGES = ("onnxruntime", "onnx")
HAS_BACKWARD = False

# Rounding the activations to int8 costs 1 to 2% of a row.
_INT8_TOLERANCE = 5e-2
_UNCHOSEN_LOGIT = -1e4


def contenders(layer: Layer, format: str, experts: Experts, dtype: torch.dtype) -> list[Contender]:
    w13, w2 = experts[:2]
    if layer.gpt_oss or dtype != torch.float32 or w13.device.type != "cpu":
        return []

    def with_logits(batch: Batch) -> Batch:
        logits = torch.full((len(batch.x), layer.experts), _UNCHOSEN_LOGIT)
        return batch._replace(weights=logits.scatter(1, batch.ids, batch.weights.log()))

    def contender(
        name: str, op: str, inputs: list[Tensor | None], tolerance: float | None, **options: int
    ) -> Contender:
        return Contender(name, format, experts, _Session(layer, op, inputs, options), with_logits, tolerance)

    if isinstance(w13, Tensor) and isinstance(w2, Tensor):
        return [contender("onnxruntime", "MoE", [_interleaved(w13), None, w2], None)]
    if not (isinstance(w13, Int4Weight) and isinstance(w2, Int4Weight)):
        return []
    inputs = [_interleaved(w13.packed), _interleaved(w13.scale).float(), None, w2.packed, w2.scale.float()]
    int4 = {"expert_weight_bits": 4, "block_size": w13.group_size}
    return [
        contender("onnxruntime", "QMoE", inputs, None, accuracy_level=0, **int4),
        contender("onnxruntime-a8", "QMoE", inputs, _INT8_TOLERANCE, accuracy_level=4, **int4),
    ]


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
