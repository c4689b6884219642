"""moe_hal's override against torchtitan's own experts."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

if sys.version_info < (3, 11):
    pytest.skip("torchtitan needs Python 3.11", allow_module_level=True)

import spmd_types
from rank_pools import on_ranks, world_mesh
from titan_layers import (
    OVERRIDE,
    D,
    T,
    assert_alike,
    counting_ops,
    moe_config,
    overridden,
    step,
    stock_and_ours,
    titan_module,
    what_gloo_and_torch_lack,
)
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torchtitan.config import OverrideConfig, apply_overrides, derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat, parallelism_context
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common import ClampedSwiGLU, RMSNorm, SiTUGLU
from torchtitan.models.common.decoder_sharding import residual_activation_placement
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

FUSED, GEMM = "moe_hal::fused_experts", "moe_hal::grouped_gemm"


def swiglu(config):
    return config


def local_dispatcher(config):
    experts = config.routed_experts
    experts.token_dispatcher = derive(experts.token_dispatcher, LocalTokenDispatcher.Config)
    return config


def gpt_oss(config):
    experts, linear = config.routed_experts, titan_module("models.gpt_oss.moe").GptOssGroupedLinear
    experts.w13, experts.w2 = derive(experts.w13, linear.Config), derive(experts.w2, linear.Config)
    # A limit that clamps half of the values, and an alpha of its own.
    experts.activation_fn = ClampedSwiGLU.Config(swiglu_alpha=1.2, swiglu_limit=0.5)
    return config


def unknown_activation(config):
    config.routed_experts.activation_fn = SiTUGLU.Config(beta=4.0, linear_beta=25.0)
    return config


def postprocess(config):
    config.routed_experts.output_postprocess = RMSNorm.Config(normalized_shape=D)
    return config


def lora(config):
    return titan_module("config.transform.lora").LoRATransform(rank=8, target_modules=["w13", "w2"]).transform(config)


def forward_ops(model, x):
    with counting_ops() as counts:
        model(x)
    return {name: counts[name] for name in (FUSED, GEMM, "aten::_grouped_mm") if counts[name]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("variant", "ops"),
    [
        (swiglu, {FUSED: 1}),
        (local_dispatcher, {FUSED: 1}),
        (gpt_oss, {FUSED: 1}),
        (unknown_activation, {GEMM: 2}),
        (postprocess, {GEMM: 2}),
        (lora, {GEMM: 6}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_outputs_and_gradients(variant, ops, dtype):
    stock, ours = (model.to(dtype) for model in stock_and_ours(variant(moe_config())))
    x = torch.randn(T, D, dtype=dtype)
    assert_alike(step(ours, x), step(stock, x))
    assert forward_ops(ours, x) == ops


@pytest.mark.parametrize("variant", [swiglu, postprocess])
def test_a_backend_can_be_named(variant):
    stock, ours = stock_and_ours(variant(moe_config()), device="reference")
    x = torch.randn(T, D)
    assert_alike(step(ours, x), step(stock, x))
    with pytest.raises(ValueError, match="absent"):
        stock_and_ours(variant(moe_config()), device="absent")[1](x)


@pytest.mark.parametrize("variant", [swiglu, postprocess])
@pytest.mark.parametrize(
    ("policy", "fused_calls", "more_gemms"),
    [
        (activation_remat.FullActivationRematConfig(), 2, 0),
        (activation_remat.DefaultActivationRematConfig(), 1, 1),
        (activation_remat.ActivationRematConfig(save_regions=["*"]), 1, 0),
        (activation_remat.ActivationRematConfig(save_regions=["*.w13.*"]), 1, 0),
    ],
    ids=["full", "default", "none", "first product"],
)
def test_its_activation_checkpointing(variant, policy, fused_calls, more_gemms):
    (stock, ours), x = stock_and_ours(variant(moe_config())), torch.randn(T, D)
    with counting_ops() as plain:
        step(ours, x)
    policy.apply(stock)
    policy.apply(ours)
    with what_gloo_and_torch_lack():
        with counting_ops() as counts:
            found = step(ours, x)
        assert_alike(found, step(stock, x))
    if variant is swiglu:
        assert (counts[FUSED], counts[GEMM]) == (fused_calls, plain[GEMM] + more_gemms)


@pytest.mark.parametrize(("variant", "checkpointed"), [(gpt_oss, False), (unknown_activation, False), (swiglu, True)])
def test_the_experts_compile_as_one_graph(variant, checkpointed):
    """Its router does not trace, with or without the override."""
    torch.compiler.reset()
    (stock, ours), x = stock_and_ours(variant(moe_config())), torch.randn(T, D)
    ours.layers["0"].feed_forward.routed_experts.compile(backend="aot_eager", fullgraph=True)
    if checkpointed:
        activation_remat.FullActivationRematConfig().apply(ours)
    assert_alike(step(ours, x), step(stock, x))


def context_of_ranks(ep):
    size = distributed.get_world_size()
    with mock.patch.object(parallelism_context, "device_type", "cpu"):  # It takes a machine with no GPU for CUDA.
        context = parallelism_context.ParallelismContext(
            dp_replicate=1, dp_shard=size, cp=1, tp=1, pp=1, ep=ep, world_size=size, enable_sequence_parallel=False
        )
        context.build_mesh()
    return context


@contextmanager
def spmd_of(context, **options):
    with context.activate_spmd(**options), what_gloo_and_torch_lack():
        yield
    set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)  # They would outlive the test.


@pytest.mark.parametrize(("variant", "checkpointed"), [("swiglu", True), ("gpt_oss", False)])
@on_ranks(2)
def test_its_expert_parallelism(variant, checkpointed):
    config, context = globals()[variant](moe_config(enable_ep=True)), context_of_ranks(ep=2)
    for linear in (config.routed_experts.w13, config.routed_experts.w2):
        linear.sharding_config.state_shardings["bias"] = linear.sharding_config.state_shardings["weight"]
    (stock, ours), x = stock_and_ours(config), torch.randn(2, T, D)[distributed.get_rank()]
    for model in (stock, ours):
        model.layers["0"].feed_forward._parallelize(context)
        if checkpointed:
            activation_remat.DefaultActivationRematConfig().apply(model)
    assert len(ours.layers["0"].feed_forward.routed_experts.w2.weight) == 2
    with spmd_of(context):
        assert_alike(step(ours, x), step(stock, x))
        assert forward_ops(ours, x) == {GEMM: 2}


@pytest.mark.parametrize("ep", [1, 2])
@on_ranks(2)
def test_its_type_checker_follows_our_ops(ep):
    context, x = context_of_ranks(ep), torch.randn(2, T, D)[distributed.get_rank()]
    outputs = []
    for model in stock_and_ours(moe_config(enable_ep=ep > 1)):
        layer = model.layers["0"].feed_forward
        layer._parallelize(context)
        typed = x.clone()
        with spmd_of(context, typechecking=True):
            spmd_types.assert_type(typed, residual_activation_placement(enable_sp=False))
            outputs.append({"output": layer(typed)})
    assert_alike(*outputs)


@on_ranks(2)
def test_fsdp_with_mixed_precision():
    models, x = stock_and_ours(moe_config()), torch.randn(2, T, D)[distributed.get_rank()]
    for model in models:
        fully_shard(model, mesh=world_mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_alike(*(step(model, x) for model in models))


@pytest.mark.parametrize(("family", "flavor"), [("qwen3", "debugmodel_moe"), ("gpt_oss", "debugmodel")])
def test_its_own_models_keep_their_parameters_and_initialisers(family, flavor):
    def first_experts():
        torch.manual_seed(0)
        experts = next(config.traverse(RoutedExperts.Config))[1]
        for linear in (experts.w13, experts.w2):
            linear.in_features = linear.out_features = 8
        experts = experts.build()
        experts.init_states()
        return experts

    config = titan_module(f"models.{family}").build_model_config(flavor, parallelism=ParallelismConfig())
    stock = first_experts()
    assert len(apply_overrides(OverrideConfig(imports=[OVERRIDE]), config)) == len(config.layers)
    ours = first_experts()
    assert ours.fused_activation is not None
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_experts_with_kernels_of_their_own_are_refused():
    class Custom(RoutedExperts):
        @dataclass(kw_only=True, slots=True)
        class Config(RoutedExperts.Config):
            pass

    custom, quantised = moe_config(), moe_config()
    custom.routed_experts = derive(custom.routed_experts, Custom.Config)
    w2 = quantised.routed_experts.w2
    mxfp8 = titan_module("quantization.mxfp8.experts")._get_mxfp8_grouped_linear_cls(w2._owner)
    quantised.routed_experts.w2 = derive(w2, mxfp8.Config)
    for config, name in ((custom, "Custom"), (quantised, "MXFP8GroupedLinear")):
        with pytest.raises(ValueError, match=f"{name} computes the experts in its own way"):
            overridden(config)
