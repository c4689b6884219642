"""The stand-in for IPEX's layer, against a token-by-token statement of what IPEX computes."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from moe_hal.integrations.ipex import GatedMLPMOE, describe_installed

TOKENS, EXPERTS, HIDDEN, WIDTH = 9, 8, 24, 10


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_weights(dtype=torch.float32):
    """W1, W2 and W3."""
    shapes = (WIDTH, HIDDEN), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    return [(torch.randn(EXPERTS, *shape) / shape[1] ** 0.5).to(dtype) for shape in shapes]


def make_layer(w1, w2, w3, apart=False, **options):
    return GatedMLPMOE(w1, w2, w3, **options) if apart else GatedMLPMOE(torch.cat((w1, w3), 1), w2, **options)


def make_inputs(dtype=torch.float32, tokens=TOKENS):
    return torch.randn(tokens, HIDDEN).to(dtype), torch.randn(tokens, EXPERTS).to(dtype)


def apply_by_token(x, matrices, weights, ids):
    w1, w2, w3 = (matrix.double()[ids] for matrix in matrices)
    gate, up = (torch.einsum("tkih,th->tki", matrix, x.double()) for matrix in (w1, w3))
    return torch.einsum("tk,tkhi,tki->th", weights.double(), w2, functional.silu(gate) * up)


def choose(logits, top_k, renormalize, score="softmax", groups=1, keep=1, bias=None):
    scores = logits.double().softmax(1) if score == "softmax" else logits.double().sigmoid()
    choice = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    merit = choice.topk(1 if bias is None else min(2, choice.shape[2])).values.sum(2)
    barred = merit < merit.topk(keep).values[:, -1:]
    ids = choice.masked_fill(barred[:, :, None], -torch.inf).flatten(1).topk(top_k).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


def assert_near(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance)


def test_arguments_have_ipexs_names_order_and_defaults():
    def positional(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        shown = [p.replace(annotation=p.empty) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return ", ".join(map(str, shown))

    assert positional(GatedMLPMOE.__init__) == "W13, W2, W3=None, use_prepack=True"
    assert positional(GatedMLPMOE.forward) == (
        "hidden_states, use_grouped_topk, top_k, router_logits, renormalize, topk_group=None, num_expert_group=None, "
        "custom_routing_function=None, scoring_func='softmax', e_score_correction_bias=None"
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("device", [None, "reference"])
def test_softmax_routing(device, apart, renormalize, dtype, tolerance):
    matrices, (x, logits) = make_weights(dtype), make_inputs(dtype)
    result = make_layer(*matrices, apart, device=device)(x, False, 2, logits, renormalize)
    assert result.dtype == dtype
    assert_near(result, apply_by_token(x, matrices, *choose(logits, 2, renormalize)), tolerance)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("groups", "keep"), [(None, None), (2, 1), (4, 2), (EXPERTS, 3)])
def test_scores_groups_and_bias(groups, keep, biased, score):
    matrices, (x, logits) = make_weights(), make_inputs(tokens=40)
    bias = torch.randn(EXPERTS) / 5 if biased else None
    result = make_layer(*matrices)(x, groups is not None, 3, logits, True, keep, groups, None, score, bias)
    assert_near(result, apply_by_token(x, matrices, *choose(logits, 3, True, score, groups or 1, keep or 1, bias)))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_custom_routing_is_called_by_keyword_and_has_the_last_word(grouped, apart):
    matrices, (x, logits) = make_weights(), make_inputs()

    def worst_experts(*, hidden_states, gating_output, topk, renormalize):
        assert hidden_states is x and renormalize
        return (-gating_output).topk(topk)

    result = make_layer(*matrices, apart)(x, grouped, 2, logits, True, 1, 2, worst_experts)
    assert_near(result, apply_by_token(x, matrices, *(-logits).topk(2)))


@pytest.mark.parametrize("apart", [False, True])
def test_no_tokens(apart):
    x, logits = make_inputs(tokens=0)
    assert make_layer(*make_weights(), apart)(x, False, 2, logits, True).shape == (0, HIDDEN)


def test_weights_are_shared_with_the_caller():
    matrices, (x, logits) = make_weights(), make_inputs()
    layer = GatedMLPMOE(*matrices)
    before = layer(x, False, 2, logits, True)
    matrices[2].mul_(2)
    assert_near(layer(x, False, 2, logits, True), 2 * before)


def test_only_parameters_are_in_the_state_dict_and_all_weights_follow_the_layer():
    w1, w2, w3 = make_weights()
    layer = GatedMLPMOE(nn.Parameter(w1), w2, w3).to(torch.bfloat16)
    assert list(layer.state_dict()) == ["W13"]
    assert {layer.W13.dtype, layer.W2.dtype, layer.W3.dtype} == {torch.bfloat16}


def test_gradients_reach_the_parameters_and_the_router():
    matrices, (x, logits) = [nn.Parameter(matrix) for matrix in make_weights()], make_inputs()
    leaves = [*matrices, x.requires_grad_(), logits.requires_grad_()]
    found = torch.autograd.grad(GatedMLPMOE(*matrices)(x, False, 2, logits, True).square().sum(), leaves)
    expected = torch.autograd.grad(apply_by_token(x, matrices, *choose(logits, 2, True)).square().sum(), leaves)
    for got, wanted in zip(found, expected, strict=True):
        assert_near(got, wanted, 1e-4)


def test_mistakes_are_named():
    (w1, w2, w3), (x, logits) = make_weights(), make_inputs()
    with pytest.raises(ValueError, match="W13"):
        GatedMLPMOE(w1, w2)
    with pytest.raises(ValueError, match="W3"):
        GatedMLPMOE(w1, w2, w3.mT)
    layer = GatedMLPMOE(w1, w2, w3)
    with pytest.raises(ValueError, match="num_expert_group"):
        layer(x, True, 2, logits, True)
    with pytest.raises(ValueError, match="scoring_func"):
        layer(x, False, 2, logits, True, scoring_func="tanh")
    with pytest.raises(ValueError, match="router_logits"):
        layer(x, False, 2, logits[:, :4], True)


def install_ipex(folder, version):
    """One whose import fails, as the real one's does beside another torch."""
    info = folder / f"intel_extension_for_pytorch-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: intel_extension_for_pytorch\nVersion: {version}\n")
    (folder / "intel_extension_for_pytorch.py").write_text("raise SystemExit('IPEX was imported')")


@pytest.mark.parametrize(
    ("ipex", "verdict"),
    [("2.10.10+xpu", "matches this torch"), ("2.1.0", "needs torch 2.1,"), ("2.8.0", "needs torch 2.8,")],
)
def test_report_compares_minor_releases(ipex, verdict, tmp_path, monkeypatch):
    install_ipex(tmp_path, ipex)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.10.0+xpu")
    assert f"IPEX: {ipex} {verdict}" in describe_installed()


def test_report_without_ipex(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    assert "not installed" in describe_installed()


def test_info_reports_ipex_and_nothing_imports_it(tmp_path):
    install_ipex(tmp_path, "2.8.0")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "moe_hal", "info"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "IPEX: 2.8.0 needs torch 2.8" in done.stdout
    assert "IPEX was imported" not in done.stdout + done.stderr
