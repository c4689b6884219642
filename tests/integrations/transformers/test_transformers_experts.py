"""Single experts modules: every gate that transformers has, changed ones, types, and expert parallelism."""

import copy
import functools
import importlib
import inspect
import re
import textwrap
import types
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import NUM_EXPERTS, TOP_K, needs_the_pinned_transformers, tiny_model
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.models.gpt_oss import modeling_gpt_oss

from moe_hal import Activation
from moe_hal.integrations.transformers import register
from moe_hal.integrations.transformers.activations import fusable_activation
from moe_hal.integrations.transformers.experts import experts_modules

TOKENS, HIDDEN = 11, 32
# One family for each path: fused; fused with views and biases; and in steps with a norm.
PATHS = ["mixtral", "gpt_oss", "ergo"]


@pytest.fixture(autouse=True)
def registered_and_seeded():
    torch.manual_seed(0)
    register()


def experts_of(family, **options):
    return experts_modules(tiny_model(family, **options))[0]


def inputs(tokens=TOKENS):
    generator = torch.Generator().manual_seed(tokens)
    weights, ids = torch.rand(tokens, NUM_EXPERTS, generator=generator).topk(TOP_K)
    return 2 * torch.randn(tokens, HIDDEN, generator=generator), ids, weights


def results(module, implementation, x, ids, weights, run=None):
    """The output and every gradient."""
    module.config._experts_implementation = implementation
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    y = (module if run is None else run)(leaves["x"], ids, leaves["weights"])
    leaves.update(module.named_parameters())
    upstream = torch.linspace(-1, 1, y.numel()).view_as(y).to(y.dtype)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream), strict=True))}


def assert_matches(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        bound = tolerance * value.abs().max().item()
        assert_close(found[name].float(), value.float(), rtol=0, atol=bound, msg=lambda text, n=name: f"{n}: {text}")


def assert_runs_their_gate(module):
    # `batched_mm` calls `_apply_gate`, which most families' `eager` has written out inline.
    assert_matches(results(module, "moe_hal", *inputs()), results(module, "batched_mm", *inputs()))


def subclassed(module, **members):
    module.__class__ = type("Subclass", (type(module),), members)
    return module


def with_gate_of(family, **settings):
    """Mixtral's weights, with another family's `_apply_gate` and every setting that one of those reads."""
    if family in ("bailing_hybrid", "beam", "hy_v4_vl", "inkling2", "inkling2_loop", "step3p7"):
        needs_the_pinned_transformers()
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    [owner] = [value for name, value in vars(code).items() if name.endswith("Experts") and "_apply_gate" in vars(value)]
    module = subclassed(experts_of("mixtral"), _apply_gate=owner._apply_gate)
    for name, value in {"limit": 1.5, "swiglu_limit": 2.5, "alpha": 1.702, "swiglu_alpha": 1.702, **settings}.items():
        setattr(module, name, value)
    return module


OVERRIDES = {
    "bailing_hybrid": None,
    "beam": Activation("silu"),
    "deepseek_v4": Activation("silu", 1.5),
    "glm5_next": Activation("silu", 2.5),
    "gpt_oss": Activation("gpt_oss", 1.5, interleaved=True),
    "hy_v4": Activation("silu", 2.5),
    "hy_v4_vl": Activation("silu", 2.5),
    "inkling2": None,
    "inkling2_loop": None,
    "minimax_m3_vl": Activation("gpt_oss", 2.5),
    "openai_privacy_filter": Activation("gpt_oss", 1.5),
    "step3p7": None,
}


def test_every_override_in_transformers_is_listed():
    needs_the_pinned_transformers()
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert {path.parent.name for path in sources if re.search(rb"def _apply_gate", path.read_bytes())} == set(OVERRIDES)


@pytest.mark.parametrize("family", OVERRIDES)
def test_overridden_gates(family):
    module = with_gate_of(family)
    if family.startswith("inkling2"):
        del module.act_fn
        module.act_fn = lambda gate, up: gate.tanh() * up
    assert fusable_activation(module) == OVERRIDES[family]
    assert_runs_their_gate(module)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("bailing_hybrid", {"limit": None}, Activation("silu")),
        ("step3p7", {"limit": None}, Activation("silu")),
        ("deepseek_v4", {"limit": 1}, Activation("silu", 1)),
        ("deepseek_v4", {"limit": float("inf")}, Activation("silu", float("inf"))),
        ("deepseek_v4", {"act_fn": nn.GELU()}, Activation("gelu", 1.5)),
        ("hy_v4", {"act_fn": nn.GELU()}, Activation("silu", 2.5)),
        ("gpt_oss", {"limit": 0.0}, None),
        ("gpt_oss", {"limit": torch.tensor(1.5)}, None),
        ("gpt_oss", {"alpha": 1.0}, Activation("gpt_oss", 1.5, True, alpha=1.0)),
        ("gpt_oss", {"alpha": nn.Parameter(torch.tensor(1.702))}, None),
        ("minimax_m3_vl", {"swiglu_alpha": 2}, Activation("gpt_oss", 2.5, alpha=2)),
    ],
)
def test_a_gates_settings_are_honoured(family, settings, expected):
    module = with_gate_of(family, **settings)
    assert fusable_activation(module) == expected
    assert_runs_their_gate(module)


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h"])
def test_every_named_activation(family):
    module, fused = experts_of(family), set()
    for name in ACT2FN:
        module.act_fn = ACT2FN[name].float()
        fused |= {name} if fusable_activation(module) else set()
        assert_matches(results(module, "moe_hal", *inputs()), results(module, "eager", *inputs()))
    gelus = {name for name in ACT2FN if name.startswith("gelu")} - {"gelu_10"}
    assert fused == {"silu", "swish", *(gelus if module.has_gate else ("gelu", "gelu_python", "relu", "relu2"))}


class DoubledSiLU(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("act_fn", "kind"),
    [
        (functional.silu, "silu"),
        (functional.gelu, "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (functional.relu, None),
        (torch.tanh, None),
        (DoubledSiLU(), None),
    ],
)
def test_other_activation_objects(act_fn, kind):
    module = experts_of("mixtral")
    del module.act_fn
    module.act_fn = act_fn
    assert fusable_activation(module) == (kind and Activation(kind))
    assert_runs_their_gate(module)


def doubled(function):
    return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))


CHANGES = {
    "subclass": lambda module: subclassed(module, _apply_gate=doubled(type(module)._apply_gate)),
    "instance": lambda module: setattr(module, "_apply_gate", doubled(module._apply_gate)),
    "patched activation": lambda module: setattr(module.act_fn, "forward", doubled(module.act_fn.forward)),
    "hook": lambda module: module.act_fn.register_forward_hook(lambda _, __, output: 2 * output),
    "pre-hook": lambda module: module.act_fn.register_forward_pre_hook(lambda _, arguments: 2 * arguments[0]),
    "backward hook": lambda module: module.act_fn.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_changed_after_a_first_call_is_run(change):
    module = experts_of("mixtral")
    assert_runs_their_gate(module)
    CHANGES[change](module)
    assert_runs_their_gate(module)


def test_a_subclass_that_keeps_the_gate_is_fused():
    needs_the_pinned_transformers()
    assert fusable_activation(subclassed(experts_of("gpt_oss"))) == OVERRIDES["gpt_oss"]


def test_a_known_gate_that_gains_a_setting_in_a_later_release_is_not_fused():
    def later(self, gate_up):
        gate, up = gate_up[..., ::2].clamp(max=self.limit), gate_up[..., 1::2].clamp(-self.limit, self.limit)
        return (up + self.shift) * gate * torch.sigmoid(gate * self.alpha)

    gate = types.FunctionType(later.__code__, vars(modeling_gpt_oss))
    assert_runs_their_gate(subclassed(experts_of("gpt_oss"), _apply_gate=gate, shift=3.0))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gpt_oss", "up + 1", "up + 1.001"),
        ("gpt_oss", "up + 1", "up - 1"),
        ("gpt_oss", "gate * self.alpha", "gate / self.alpha"),
        ("gpt_oss", "min=None", "min=-self.limit"),
        ("gpt_oss", "gate, up =", "up, gate ="),
        ("gpt_oss", "up + 1", "up + getattr(self, 'shift', 1)"),
        ("gpt_oss", "up + 1", "up.detach() + 1"),
        ("deepseek_v4", "self.act_fn(gate) * up", "(self.act_fn, F.silu)[1](gate) * up"),
        ("deepseek_v4", "self.act_fn(gate) * up", "self.act_fn(up) * gate"),
        ("deepseek_v4", "self.act_fn(gate) * up", "(self.act_fn(gate) * up).clamp(max=1000)"),
        ("hy_v4", "F.silu(gate)", "torch.sigmoid(gate)"),
    ],
)
def test_a_known_gate_whose_formula_changes_in_a_later_release_is_not_fused(family, old, new):
    module = with_gate_of(family)
    function = type(module)._apply_gate
    for text, fused in ((old, True), (new, False)):
        assert (fusable_activation(subclassed(module, _apply_gate=rewritten(function, old, text))) is not None) == fused
    assert_runs_their_gate(module)


def rewritten(function, old, new):
    """As a later release might have it."""
    source, later = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, later)
    return later[function.__name__]


def test_a_gate_that_changes_to_another_known_formula_is_fused_as_that():
    module = with_gate_of("gpt_oss")
    later = rewritten(type(module)._apply_gate, "gate_up[..., ::2], gate_up[..., 1::2]", "gate_up.chunk(2, dim=-1)")
    assert fusable_activation(subclassed(module, _apply_gate=later)) == Activation("gpt_oss", 1.5)
    assert_runs_their_gate(module)


def test_an_activation_whose_constant_changes_in_a_later_release_is_not_fused(monkeypatch):
    module = experts_of("mixtral", hidden_act="gelu_new")
    assert fusable_activation(module) == Activation("gelu_tanh")
    kind = type(module.act_fn)
    monkeypatch.setattr(kind, "forward", rewritten(kind.forward, "0.044715", "0.045"))
    assert fusable_activation(module) is None
    assert_runs_their_gate(module)


def with_an_untried_gate():
    module = with_gate_of("gpt_oss")
    module.config._experts_implementation = "moe_hal"
    return subclassed(module, _apply_gate=rewritten(type(module)._apply_gate, "gate", "gate"))


@pytest.mark.parametrize(
    "mode", [torch._subclasses.FakeTensorMode, lambda: torch.device("meta"), torch.inference_mode, torch.no_grad]
)
def test_a_gate_is_fused_whatever_mode_it_is_first_met_in(mode):
    module = with_an_untried_gate()
    with mode():
        assert fusable_activation(module) == OVERRIDES["gpt_oss"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_gate_that_is_first_met_in_an_export_is_fused(strict):
    program = torch.export.export(with_an_untried_gate(), inputs(), strict=strict)
    assert "moe_hal.fused_experts" in str(program.graph)
    assert "logspace" not in str(program.graph)


def test_a_gate_that_is_first_met_in_a_checkpoint_leaves_it_nothing_to_recompute():
    module = with_an_untried_gate()
    run = functools.partial(torch.utils.checkpoint.checkpoint, module, use_reentrant=False)
    assert_matches(results(module, "moe_hal", *inputs(), run), results(module, "batched_mm", *inputs()))


def test_a_gate_with_another_alpha_compiles_whole():
    module = with_gate_of("gpt_oss", alpha=0.7)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for module.alpha in (0.7, 1.3):
        assert_matches(results(module, "moe_hal", *inputs(), run=compiled), results(module, "batched_mm", *inputs()))


def test_a_gate_that_returns_fp32():
    module = experts_of("mixtral", dtype=torch.bfloat16)
    x, ids, weights = inputs()
    expected = results(module, "moe_hal", x.bfloat16(), ids, weights)
    module._apply_gate = lambda gate_up: type(module)._apply_gate(module, gate_up.float())
    assert_matches(results(module, "moe_hal", x.bfloat16(), ids, weights), expected, 0.02)


def test_ungated_experts_with_biases():
    module = experts_of("nemotron_h")
    module.has_bias = True
    module.up_proj_bias = nn.Parameter(torch.randn(module.up_proj.shape[:2]))
    module.down_proj_bias = nn.Parameter(torch.randn(module.down_proj.shape[:2]))
    assert_runs_their_gate(module)


def test_a_gate_and_one_norm_for_all_experts():
    needs_the_pinned_transformers()
    config = transformers.MuseSparkTextConfig(
        moe_hidden_size=HIDDEN, moe_intermediate_size=24, num_local_experts=NUM_EXPERTS
    )
    module = transformers.models.muse_spark.modeling_muse_spark.MuseSparkExperts(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    assert_matches(results(module, "moe_hal", *inputs()), results(module, "eager", *inputs()))


@pytest.mark.parametrize("family", PATHS)
@pytest.mark.parametrize("sentinel", [4, 1000])
def test_two_expert_parallel_ranks_add_up_to_the_whole(family, sentinel):
    whole = experts_of(family)
    x, ids, weights = inputs()
    ranks = []
    for first in (0, 4):
        module = copy.deepcopy(whole)
        for parameter in module.parameters():
            parameter.data = parameter.data[first : first + 4]
        module.num_experts, module._is_expert_parallel = 4, True
        local = torch.where((ids >= first) & (ids < first + 4), ids - first, sentinel)
        before = local.clone()
        ranks.append(results(module, "moe_hal", x, local, weights))
        assert torch.equal(local, before)
    joined = {
        name: left + ranks[1][name] if name in ("y", "x", "weights") else torch.cat((left, ranks[1][name]))
        for name, left in ranks[0].items()
    }
    assert_matches(joined, results(whole, "eager", x, ids, weights))


@pytest.mark.parametrize("family", PATHS)
def test_a_rank_with_no_routes_gives_zeros(family):
    module = experts_of(family)
    module._is_expert_parallel = True
    x, ids, weights = inputs()
    for value in results(module, "moe_hal", x, torch.full_like(ids, NUM_EXPERTS), weights).values():
        assert not value.any()


@pytest.mark.parametrize("family", PATHS)
def test_without_expert_parallelism_an_id_out_of_range_raises(family):
    needs_the_pinned_transformers()
    x, ids, weights = inputs()
    with pytest.raises(ValueError, match="ids"):
        results(experts_of(family), "moe_hal", x, ids + 1, weights)


@pytest.mark.parametrize("family", PATHS)
def test_no_tokens(family):
    found = results(experts_of(family), "moe_hal", *inputs(0))
    assert found["y"].shape == (0, HIDDEN)
    assert not found["down_proj"].any()


@pytest.mark.parametrize("family", PATHS)
@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float16, torch.float16, False),
        (torch.float32, torch.bfloat16, False),
        (torch.float32, torch.float32, True),
        (torch.bfloat16, torch.float32, True),
    ],
)
def test_types_and_autocast(family, x_dtype, weight_dtype, autocast):
    # Every type holds these values nearly exactly. The clamp is lifted, since its gradient jumps on a rounding.
    module = experts_of(family, dtype=torch.bfloat16).float()
    module.limit = 100.0
    x, ids, weights = inputs()
    x = x.bfloat16().float()
    expected = results(module, "eager", x, ids, weights)
    run = torch.autocast("cpu", enabled=autocast)(module.to(weight_dtype).forward)
    found = results(module, "moe_hal", x.to(x_dtype), ids, weights, run)
    assert (found["y"].dtype, found["down_proj"].dtype) == (x_dtype, weight_dtype)
    assert not torch.allclose(found["y"].float(), expected["y"], rtol=1e-5, atol=1e-5), "it ran in fp32"
    assert_matches(found, expected, 0.02)


@pytest.mark.parametrize("family", PATHS)
def test_one_compiled_graph_serves_any_routing_and_token_count(family):
    torch.compiler.reset()
    module = experts_of(family)
    module._is_expert_parallel = True
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((11, "default"), (19, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            found = results(module, "moe_hal", *inputs(tokens), compiled)
        assert_matches(found, results(module, "eager", *inputs(tokens)))


def test_a_compiled_module_sees_changes():
    torch.compiler.reset()
    module = experts_of("gpt_oss")
    subclassed(module)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for owner, name, value in (
        (module, "limit", 1.5),
        (module, "limit", 0.5),
        (type(module), "_apply_gate", doubled(type(module)._apply_gate)),
    ):
        setattr(owner, name, value)
        assert_matches(results(module, "moe_hal", *inputs(), compiled), results(module, "eager", *inputs()))


@pytest.mark.parametrize("family", PATHS)
def test_export(family):
    module = experts_of(family, experts_implementation="moe_hal")
    program = torch.export.export(module, inputs())
    x, ids, weights = inputs()
    assert_close(program.module()(x, ids.flip(0), weights), module(x, ids.flip(0), weights))
