"""`replace_linears`: which layers it takes, and what the model then computes."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from dense_twins import assert_same_logits, coded, logits, rounded, twin_of
from tiny_models import FAMILIES, tiny_model, token_ids
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from moe_hal.integrations.transformers import dense_bytes, quantize_experts, register, replace_linears
from moe_hal.integrations.transformers.dense_plan import plan_dense
from moe_hal.layers import linear
from moe_hal.layers.linear import Linear


def test_floats_keep_their_tensors_hooks_and_gradients(monkeypatch):
    monkeypatch.setattr(linear, "torch_is_faster", lambda *_: False)
    model, calls = tiny_model("granite", tie_word_embeddings=True), []
    plain, before = copy.deepcopy(model), model.state_dict(keep_vars=True)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert replace_linears(model) is model
    assert [(key, id(each)) for key, each in model.state_dict(keep_vars=True).items()] == [
        (key, id(each)) for key, each in before.items()
    ]
    for each in (model, plain):
        each(token_ids(), labels=token_ids()).loss.backward()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, plain)))
    assert calls == [1]
    assert type(model.lm_head) is Linear
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_computes_with_its_codes_and_keeps_its_routers(family):
    model = tiny_model(family)
    routers = {key: each.clone() for key, each in model.state_dict().items() if ".gate." in key or "router" in key}
    replace_linears(model, "int8", progress=False)
    assert routers
    assert_close({key: model.state_dict()[key] for key in routers}, routers, rtol=0, atol=0)
    assert coded(model)
    assert_same_logits(model, twin_of(model))


@pytest.mark.parametrize(
    ("model_type", "kept", "taken"),
    [
        ("qwen2_moe", "shared_expert_gate", "shared_expert.gate_proj"),
        ("hunyuan_v1_moe", "gate.wg", "q_proj"),
        ("jetmoe", "router.layer", "kv_proj"),
        ("phimoe", "router", "q_proj"),
        ("jamba", "dt_proj", "in_proj"),  # Its parent multiplies by the weight itself.
    ],
)
def test_linear_layers_that_route_or_are_read_stay_in_floats(model_type, kept, taken):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, num_hidden_layers=2, head_dim=128))
    keys = [key for slots in plan_dense(model, "int8").rounded for key in slots]
    assert any(path.endswith(kept) and isinstance(each, nn.Linear) for path, each in model.named_modules())
    assert not any(key.endswith(f"{kept}.weight") for key in keys)
    assert any(key.endswith(f"{taken}.weight") for key in keys)


def test_a_tied_head_is_rounded_only_when_asked_and_stays_tied():
    model = replace_linears(tiny_model("granite", tie_word_embeddings=True), "int8", progress=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert dense_bytes(model)["float32"] == 256 * 32 * 4
    replace_linears(model, "int8", tied=True, progress=False).tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert list(dense_bytes(model)) == ["int8"]
    assert_same_logits(model, twin_of(model))
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model).dequantize()):
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert_same_logits(model, other)
    assert not coded(other)
    assert not hasattr(other.config, "quantization_config")


def test_resizing_keeps_a_float_head_ours_and_refuses_codes():
    model = replace_linears(tiny_model("granite"), "int8", exclude=["lm_head"], device="reference", progress=False)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert (type(model.lm_head), model.lm_head.backend, logits(model).shape[2]) == (Linear, "reference", 300)
    replace_linears(model, "int8", progress=False).resize_token_embeddings(300)
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(310)
    assert model.model.embed_tokens.weight.shape[0] == 300


def test_a_layer_that_the_format_does_not_fit_stays_in_floats():
    model = tiny_model("deepseek_v3")
    with pytest.warns(UserWarning, match=r"does not round .*: group_size must be .* for rows of"):
        replace_linears(model, "int4", progress=False)
    assert "model.layers.0.mlp.up_proj" in coded(model)
    assert type(model.model.layers[0].mlp.down_proj.weight) is nn.Parameter
    assert_same_logits(model, twin_of(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be one of"),
        ({"format": "int4", "group_size": 128}, "group_size must be"),
        ({"format": "int8", "zero_points": True}, "only int4"),
        ({"format": "int8", "exclude": ["head"]}, "names no module"),
        ({"format": "int8", "exclude": "lm_head"}, "must be a list"),
        ({"format": "int8", "device": "nowhere"}, "no installed backend"),
        ({"tied": True}, "need a format"),
        ({"format": "int8"}, r"lm_head.weight.* is nan"),
    ],
)
def test_an_error_changes_nothing(options, message):
    model = tiny_model("granite")
    model.lm_head.weight.data[3, 4] = torch.nan
    with pytest.raises((ValueError, TypeError), match=message):
        replace_linears(model, **options, progress=False)
    assert not any(isinstance(module, Linear) for module in model.modules())
    assert not hasattr(model.config, "quantization_config")


def test_the_order_with_quantize_experts_does_not_matter():
    first = quantize_experts(rounded(), "fp8", progress=False)
    second = replace_linears(quantize_experts(tiny_model("granite"), "fp8", progress=False), "int8", progress=False)
    assert torch.equal(logits(first), logits(second))
    with pytest.raises(ValueError, match="in int8 already"):
        replace_linears(first, "int4")


def test_layers_follow_register_unless_they_have_their_own_options():
    following, own = rounded(), replace_linears(rounded(), device="cpu", quantize_activations=False)
    register("reference", quantize_activations=True)
    for model, expected in ((following, ("reference", True)), (own, ("cpu", False))):
        with mock.patch.object(linear, "linear", wraps=linear.linear) as spy:
            logits(model)
        assert {(call.kwargs["device"], call.kwargs["quantize_activations"]) for call in spy.mock_calls} == {expected}


class Codes(torch.Tensor):
    """Holds half its values, as torchao's tensors hold codes, and knows only torch's `linear`."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is nn.functional.linear:
                return function(arguments[0], 2 * arguments[1], *arguments[2:])
            result = function(*arguments, **options or {})
            return result.as_subclass(cls) if function is torch.Tensor.detach else result


def test_other_libraries_layers_are_left_working(monkeypatch):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    monkeypatch.setattr(linear, "torch_is_faster", lambda *_: False)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.TransformerEncoderLayer(32, 2, 32, dropout=0))
    model[0].weight = nn.Parameter(model[0].weight.detach().as_subclass(Codes))
    model[1].forward = lambda x: -nn.Linear.forward(model[1], x)  # As compressed-tensors does.
    holder, x = nn.ModuleList([model.eval(), FP8Linear(128, 128), nn.Linear(32, 32)]), torch.randn(3, 2, 32)
    expected = model(x)
    replace_linears(holder, "int4", progress=False)
    assert (coded(holder), type(holder[1])) == ({"2"}, FP8Linear)
    assert_close(model(x), expected)


def test_layers_under_accelerates_hooks_run_their_codes():
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny_model("granite")
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook("cpu"))
    assert torch.equal(logits(replace_linears(model, "int8", progress=False)), logits(rounded()))
    model = tiny_model("granite")
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook("cpu", offload=True))
    assert_same_logits(replace_linears(model), tiny_model("granite"))
    with pytest.raises(ValueError, match="offloaded"):
        replace_linears(model, "int8")


def test_it_compiles_whole_and_exports(monkeypatch):
    monkeypatch.setattr(linear, "torch_is_faster", lambda *_: False)
    register()
    model = tiny_model("granite", "moe_hal", tie_word_embeddings=True, num_hidden_layers=1, use_cache=False)
    replace_linears(model, "int4", tied=True, exclude=["o_proj"], progress=False)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))
    program = torch.export.export(model, (token_ids(),))
    assert sum(node.target is torch.ops.moe_hal.linear.default for node in program.graph.nodes) == 5
    assert_same_logits(program.module(), model)
