"""PEFT's adapters on `MoE`, beside a layer whose weights are the sums that PEFT defines."""

import copy
import subprocess
import sys

import pytest
import torch
from adapters import adapted, gradients, no_new_tensor_of
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from moe_hal import MoE
from moe_hal.layers.experts import Experts

E, H, WIDTH = 4, 32, 96
TARGETS = ["w13", "w2"]
X = torch.randn(7, H, generator=torch.Generator().manual_seed(0))


def block(format=None, **options):
    torch.manual_seed(0)
    layer = MoE(H, WIDTH, E, 2, **options)
    for experts in filter(None, (layer.experts, layer.shared)) if format else ():
        experts.quantize(format)
    return nn.Sequential(layer)


class MergedExperts(Experts):
    """With a forward of its own, so PEFT merges the weights for it."""

    def forward(self, x, weights, ids):
        return super().forward(x, weights, ids)


def pefts_own(format=None, **options):
    model = block(format, **options)
    for experts in filter(None, (model[0].experts, model[0].shared)):
        experts.dequantize().__class__ = MergedExperts
    return adapted(model, TARGETS)


def step(model, call=None):
    model.zero_grad()
    x = X.clone().requires_grad_()
    y = (model if call is None else call)(x)
    y.float().square().sum().backward()
    return y.float(), x.grad, gradients(model)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("options", [{"num_shared_experts": 1, "expert_bias": True}, {"activation": torch.tanh}])
def test_outputs_and_gradients_are_pefts_own(format, options):
    model, reference = adapted(block(format, **options), TARGETS), pefts_own(format, **options)
    with no_new_tensor_of((E, 2 * WIDTH, H), (E, H, WIDTH)):
        found = step(model)
    assert_close(found, step(reference))
    with pytest.raises(AssertionError, match="made a whole weight"), no_new_tensor_of((E, H, WIDTH)):
        reference(X)


def test_weights_may_change_their_form_under_an_adapter():
    model = adapted(block(), TARGETS)
    experts = model.base_model.model[0].experts.get_base_layer().quantize("int4")
    assert_close(step(model), step(pefts_own("int4")))
    experts.set_weights(block()[0].experts.w13.detach(), block()[0].experts.w2.detach())
    assert_close(step(model), step(pefts_own()))


def test_one_quantized_weight_keeps_its_place_in_the_keys():
    model = block()
    model[0].experts.set_weights(block("int4")[0].experts.w13.unwrap(), model[0].experts.w2.detach())
    found, expected = (
        {n: p.shape for n, p in m.named_parameters() if p.requires_grad} for m in (adapted(model, TARGETS), pefts_own())
    )
    assert found == expected


def test_quantized_experts_stay_as_they_are_when_peft_copies_them_or_fails():
    model = block("int4")
    keys, expected = list(model.state_dict()), model(X)
    with pytest.raises(ValueError, match="lora_dropout"):
        adapted(model, TARGETS, lora_dropout=0.1)
    assert list(model.state_dict()) == keys
    config = LoraConfig(target_modules=[], target_parameters=["router.weight"], modules_to_save=["experts"])
    with pytest.raises(ValueError, match=r"modules_to_save would train 0\.experts in full"):
        get_peft_model(model, config)
    assert list(model.state_dict()) == keys
    config.inference_mode = True
    assert torch.equal(get_peft_model(model, config)(X), expected)


def training_in_full(model, **options):
    config = LoraConfig(target_modules=[], target_parameters=["router.weight"], modules_to_save=["experts"], **options)
    return get_peft_model(model, config)


def test_experts_that_train_in_full_take_no_codes_until_they_are_unloaded():
    model, other = copy.deepcopy(training_in_full(block())), block("nvfp4")[0].experts
    wrapper = model.base_model.model[0].experts
    for change in (
        lambda: wrapper.quantize("int8"),
        lambda: wrapper.set_weights(other.w13.unwrap(), other.w2.unwrap()),
        lambda: wrapper.modules_to_save["default"].load_state_dict(other.state_dict()),
    ):
        with pytest.raises(ValueError, match=r"modules_to_save trains w13, .*merge_and_unload"):
            change()
    wrapper.original_module.quantize("int8")
    assert step(model)[2]["base_model.model.0.experts.modules_to_save.default.w13"].any()
    assert model.merge_and_unload()[0].experts.requires_grad_().quantize("int8").w13.format == "int8"


@pytest.mark.parametrize(("saved", "held"), [(None, "int4"), ("int4", None), ("nvfp4", "int8")])
def test_whole_experts_of_another_form_are_refused_with_a_step_that_works(saved, held, tmp_path):
    trained, model = training_in_full(block(saved), inference_mode=True), block(held)
    trained.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"whole weight 0\.experts\.w13 .*{'quantise' if saved else 'dequantize'}"):
        PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    experts = model[0].experts.dequantize()
    if saved:
        experts.quantize(saved)
    assert torch.equal(PeftModel.from_pretrained(model, tmp_path)(X), trained(X))


def test_quantized_experts_that_are_out_of_reach_are_refused():
    model = adapted(block("int4"), ["w2"])
    wrapper = model.base_model.model[0].experts
    wrapper.base_layer = checkpoint_wrapper(wrapper.base_layer)
    with pytest.raises(ValueError, match="w2 is quantised or sharded, so only moe_hal can adapt it"):
        model(X)


@pytest.mark.parametrize("case", ["autocast", "bf16", "quantize_activations"])
def test_narrow_arithmetic_stays_near_fp32(case):
    dtype = torch.bfloat16 if case == "bf16" else torch.float32
    base = block("int4", balanced=True, quantize_activations=case == "quantize_activations")
    model = adapted(base.to(dtype), TARGETS)

    def call(x):
        with torch.autocast("cpu", enabled=case == "autocast"):
            return model(x.to(dtype))

    (*found, grads), (*expected, expected_grads) = step(model, call), step(pefts_own("int4", balanced=True))
    for mine, theirs in zip([*found, *grads.values()], [*expected, *expected_grads.values()], strict=True):
        assert mine.dtype == torch.float32
        assert (mine - theirs).norm() < 0.03 * theirs.norm()


def test_it_compiles_whole_and_follows_the_active_adapter():
    model = adapted(block("int4"), TARGETS)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(step(model, compiled), step(copy.deepcopy(model)))
    with model.disable_adapter(), torch.no_grad():
        assert_close(compiled(X), block("int4")(X))


def test_peft_is_extended_once_it_is_imported_and_not_before():
    assert ParamWrapper.forward.__code__.co_filename.endswith("hooks.py")
    program = "import sys, moe_hal; assert 'peft' not in sys.modules and 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
