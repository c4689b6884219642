"""torchtitan's MoE in a block, with moe_hal's override and without."""

import copy
import importlib
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch_remat
from torch import distributed
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchtitan.config import OverrideConfig, apply_overrides
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.base.module import Module, ModuleDict
from torchtitan.models.common import Linear, Sigmoid, config_utils

D, F, E, K, T = 32, 16, 4, 2, 24
OVERRIDE = "moe_hal.integrations.torchtitan.experts"


def titan_module(name):
    """Its models import two names that torch gained after 2.13, for pipelines, which nothing here runs."""
    newer = [
        each for each in ("analyze_pipeline_activation_liveness", "PipelineStageInfo") if each not in vars(pipelining)
    ]
    with mock.patch.dict(vars(pipelining), dict.fromkeys(newer)):
        return importlib.import_module(f"torchtitan.{name}")


@contextmanager
def what_gloo_and_torch_lack():
    """Gloo's `all_to_all` takes only equal parts, and this torch cannot make a checkpoint's placeholders unreadable.

    So they hold NaN, and a test that reads one fails.
    """

    placeholders = []

    def nans(size, device):
        placeholders.append(torch.full((size,), 0xFF, dtype=torch.uint8, device=device).untyped_storage())
        return placeholders[-1]

    def is_placeholder(tensor):
        return any(tensor.untyped_storage() is each for each in placeholders)

    def all_to_all(outputs, inputs, group):
        sizes = [each.numel() for each in outputs]
        joined, sent = inputs[0].new_empty(sum(sizes)), torch.cat([each.flatten() for each in inputs])
        distributed.all_to_all_single(joined, sent, sizes, [each.numel() for each in inputs], group)
        for output, part in zip(outputs, joined.split(sizes), strict=True):
            output.copy_(part.view_as(output))

    with (
        mock.patch.object(distributed, "all_to_all", all_to_all),
        mock.patch.object(torch._C, "_set_storage_data_ptr_access_error_msg", create=True),
        mock.patch("torch_remat._placeholder._null_storage", nans),
        mock.patch("torch_remat._api._is_placeholder", is_placeholder),
        mock.patch("torch_remat._view._is_placeholder", is_placeholder),
    ):
        yield


class Block(Module):
    """The linear map before the experts gives checkpointing something to recompute."""

    def __init__(self, config):
        super().__init__()
        self.before = Linear.Config(in_features=D, out_features=D, inplace_wgrad_accum=False).build()
        self.feed_forward = config.build()

    def forward(self, x):
        hidden = self.before(x)
        torch_remat.recompute_needs_tensor(hidden)  # A real block's norm is outside any region.
        y = self.feed_forward(hidden)
        if spmd_sparse_mesh() is not None:  # Only then do its own experts end in a region.
            torch_remat.recompute_needs_tensor(y)
        return y * x


class Model(Module):
    def __init__(self, config):
        super().__init__()
        self.layers = ModuleDict({"0": Block(config)})

    def forward(self, x):
        return self.layers["0"](x)


def moe_config(enable_ep=False):
    router = config_utils.make_router_config(
        dim=D,
        num_experts=E,
        gate_param_init=None,
        score_func=Sigmoid.Config(),
        top_k=K,
        route_norm=True,
        route_scale=2.5,
    )
    router.gate.inplace_wgrad_accum = False
    experts = config_utils.make_routed_experts_config(
        dim=D, hidden_dim=F, num_experts=E, top_k=K, param_init={}, enable_ep=enable_ep
    )
    return config_utils.make_moe_config(num_experts=E, router=router, routed_experts=experts, enable_sp=False)


def overridden(config, **options):
    config = copy.deepcopy(config)
    assert len(apply_overrides(OverrideConfig(imports=[(OVERRIDE, options)]), config)) == 1
    return config


def stock_and_ours(config, **options):
    stock, ours = Model(config), Model(overridden(config, **options))
    for parameter in stock.layers["0"].feed_forward.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def step(model, x, call=None):
    """The output and every gradient."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    y.square().sum().backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    found = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}
    return found | {"output": y.detach(), "x": x.grad}


def assert_alike(found, expected):
    """Both round to bf16, at different steps. Each rounding is off by up to 2^-8."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert (found[name] - value).float().norm() < 4 * 2**-8 * value.float().norm(), name


@contextmanager
def counting_ops():
    counts = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[op.name()] += 1
            return op(*args, **kwargs or {})

    with Count():
        yield counts
