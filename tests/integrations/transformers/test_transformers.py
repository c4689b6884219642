"""Whole transformers models with their experts on moe_hal, against the same models run by `eager`."""

import pytest
import torch
from op_calls import Calls
from tiny_models import FAMILIES, enable_checkpointing, save_tiny_model, tiny_model, token_ids
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from moe_hal.integrations.transformers import register
from moe_hal.integrations.transformers.experts import experts_modules


@pytest.fixture(autouse=True)
def registered():
    register()


def logits_and_gradients(model, run=None):
    model.zero_grad()
    ids = token_ids()
    output = (model if run is None else run)(ids, labels=ids, use_cache=False)
    output.loss.backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {"logits": output.logits, **gradients}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family):
    with Calls() as calls:
        found = logits_and_gradients(tiny_model(family, "moe_hal"))
    assert_close(found, logits_and_gradients(tiny_model(family)), rtol=1e-4, atol=2e-5)
    assert calls.names.count("permute" if family == "ergo" else "fused_experts") == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_uses_moe_hal_for_every_token(family):
    model = tiny_model(family, "moe_hal")
    with Calls() as calls:
        found = model.generate(token_ids(), max_new_tokens=4, do_sample=False)
    assert calls.names.count("permute" if family == "ergo" else "fused_experts") == 4 * len(experts_modules(model))
    assert torch.equal(found, tiny_model(family).generate(token_ids(), max_new_tokens=4, do_sample=False))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_gives_the_same_losses_as_eager(checkpointing):
    def losses(implementation):
        model = tiny_model("qwen3_moe", implementation, output_router_logits=True).train()
        if checkpointing:
            enable_checkpointing(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        history = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(token_ids(), labels=token_ids(), use_cache=False).loss
            loss.backward()
            optimizer.step()
            history.append(loss.item())
        return history

    found = losses("moe_hal")
    assert found == pytest.approx(losses("eager"), rel=1e-4)
    assert found[-1] < found[0] / 2


def test_a_checkpoint_loads_with_moe_hal(tmp_path):
    expected = save_tiny_model(tmp_path, "granite")(token_ids()).logits
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_hal")
    with Calls() as calls:
        assert_close(model(token_ids()).logits, expected, rtol=1e-4, atol=2e-5)
    assert calls.names == ["fused_experts"] * 2


def test_a_loaded_model_switches_to_moe_hal_and_back():
    model = tiny_model("mixtral")
    for implementation, expected in (("moe_hal", ["fused_experts"] * 2), ("eager", [])):
        model.set_experts_implementation(implementation)
        with Calls() as calls:
            model(token_ids())
        assert calls.names == expected


@pytest.mark.parametrize("family", ["mixtral", "ergo"])
@pytest.mark.parametrize("device", [None, "cpu", "reference"])
def test_the_registered_device_reaches_every_op(family, device):
    register(device)
    with Calls() as calls:
        logits_and_gradients(tiny_model(family, "moe_hal"))
    assert calls.devices == {device or ""}


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match="names no installed backend"):
        register("abacus")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "ergo"])
def test_a_model_compiles_to_one_graph(family):
    torch.compiler.reset()  # All models share the code of a wrapper, and so its limit on recompiling.
    model = tiny_model(family, "moe_hal")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(logits_and_gradients(model, compiled), logits_and_gradients(model), rtol=1e-4, atol=2e-5)
