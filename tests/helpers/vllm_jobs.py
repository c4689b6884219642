"""Jobs for `Engines.call` that look inside an engine. They run in vLLM's environment."""

import dataclasses
import gc
import importlib
import multiprocessing
import os
import socket
from collections import Counter

import torch
from torch.nn import functional
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.config.utils import hash_factors
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers import activation as native
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm_host import continue_prompts, start_engine

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 32, 24, 9


def generate_and_count_copies(model, prompts, **options):
    """Also gives how many separate 16-bit storages of each size are alive afterwards."""
    engine = start_engine(model, **options)
    result = continue_prompts(engine, prompts, 4)
    gc.unfreeze()  # vLLM freezes what it has loaded, which hides that from the list.
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.itemsize == 2]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors if each.is_cpu}
    return result, Counter(sizes.values())


def generate_with_adapter(model, adapter, prompts, **options):
    engine = start_engine(model, enable_lora=True, **options)
    return continue_prompts(engine, prompts, 4, lora_request=LoRARequest("adapter", 1, str(adapter)))


def start_data_parallel(model):
    """Starts two ranks, as vLLM's own example does, and fails if either does."""

    def start_rank(rank):
        os.environ.update(VLLM_DP_RANK=str(rank), VLLM_DP_RANK_LOCAL=str(rank))
        start_engine(model)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(VLLM_DP_SIZE="2", VLLM_DP_MASTER_IP="127.0.0.1", VLLM_DP_MASTER_PORT=str(port))
    ranks = [multiprocessing.get_context("fork").Process(target=start_rank, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def _formulas():
    """Each activation's name, a model's settings for it, and vLLM's own plain formula."""
    situ = {"activation_situ_beta": 0.7, "activation_situ_linear_beta": 1.1}
    constants = {"swiglu_limit": 1.5, "swiglu_alpha": 1.3, "swiglu_beta": 0.6}
    return [
        ("silu", {}, native.SiluAndMul.forward_native),
        ("silu", {"swiglu_limit": 1.5}, native.SiluAndMulWithClamp(1.5).forward_native),
        ("gelu", {}, native.GeluAndMul().forward_native),
        ("gelu_tanh", {}, native.GeluAndMul("tanh").forward_native),
        ("relu2", {}, lambda rows: rows[..., :WIDTH].relu().square() * rows[..., WIDTH:]),
        ("swigluoai", {}, native.SwigluOAIAndMul().forward_native),
        ("swigluoai", constants | {"swiglu_beta": 1.0}, native.SwigluOAIAndMul(1.3, 1.5).forward_native),
        ("swigluoai_uninterleave", constants, native.SiluAndMulWithClamp(1.5, 1.3, 0.6).forward_native),
        ("swigluoai_uninterleave", {"swiglu_limit": 1.5}, native.SiluAndMulWithClamp(1.5).forward_native),
        ("swiglustep", {}, native.SwigluStepAndMul().forward_native),
        ("swiglustep", {"swiglu_limit": 1.5}, native.SwigluStepAndMul(1.5).forward_native),
        ("situ", situ, native.SituAndMul(0.7, 1.1).forward_native),
        ("situ", {"activation_situ_beta": 0.7}, native.SituAndMul(0.7).forward_native),
        ("silu_no_mul", {}, functional.silu),
        ("gelu_no_mul", {}, functional.gelu),
        ("gelu_tanh_no_mul", {}, lambda rows: functional.gelu(rows, approximate="tanh")),
        ("relu2_no_mul", {}, lambda rows: rows.relu().square()),
    ]


def _experts(prefix, activation="silu", **settings):
    names = "gate_proj", "down_proj", "up_proj" if MoEActivation(activation).is_gated else None
    options = {"activation": activation, "ckpt_names": names, "has_bias": True, "prefix": prefix}
    layer = FusedMoEFactory(EXPERTS, 2, HIDDEN, WIDTH, **options, **settings).routed_experts
    for parameter in layer.parameters():
        parameter.normal_()
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _relative_error(layer, formula, forward):
    x, weights = torch.randn(TOKENS, HIDDEN), torch.rand(TOKENS, 2)
    ids = torch.rand(TOKENS, EXPERTS).topk(2).indices
    hidden = formula(torch.einsum("th,tkih->tki", x, layer.w13_weight[ids]) + layer.w13_bias[ids])
    rows = torch.einsum("tki,tkhi->tkh", hidden, layer.w2_weight[ids]) + layer.w2_bias[ids]
    expected = (weights[..., None] * rows).sum(1)
    return float((forward(x, weights, ids.int()) - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def activation_errors(model):
    """The names of all vLLM's activations, and how far a layer with each is from its formula."""
    engine = start_engine(model, dtype="float32")
    with set_current_vllm_config(engine.llm_engine.vllm_config):
        errors = []
        for number, (name, settings, formula) in enumerate(_formulas()):
            layer = _experts(f"case.{number}", name, **settings)
            forward = layer.forward_modular
            if name == "situ":  # On the CPU, vLLM's compiler traces through the method.
                forward = torch.compile(forward, backend="eager", fullgraph=True)
            errors.append((name, _relative_error(layer, formula, forward)))
    return [each.value for each in MoEActivation], errors


@torch.no_grad()
def refusals_of_layers(model):
    """What real layers are refused for. vLLM has its own objections to some of these options on a CPU."""
    engine = start_engine(model, dtype="float32")
    config = engine.llm_engine.vllm_config
    refusals = importlib.import_module("moe_hal.integrations.vllm.refusals")

    def reason(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except refusals.UnservedError as error:
            return str(error)
        return None

    with set_current_vllm_config(config):
        layer = _experts("plain")
        found = {
            "input": reason(_experts, "input", apply_router_weight_on_input=True),
            "situ": reason(_experts, "situ", "situ"),
        }
    plain = layer.moe_config.moe_parallel_config
    for name, changes in {
        "eplb": {"enable_eplb": True},
        "deepep": {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"},
        "gathering": {"use_ep": True, "dp_size": 2},
    }.items():
        layer.moe_config.moe_parallel_config = dataclasses.replace(plain, **changes)
        found[name] = reason(refusals.check_options, layer, config)
    return found


def load_plugins(*, version=None, rival=False):
    """As vLLM does at its start, in another release or after another plugin has claimed the experts."""
    import vllm
    from vllm.model_executor.custom_op import CustomOp
    from vllm.plugins import load_general_plugins

    vllm.__version__ = version or vllm.__version__
    if rival:
        CustomOp.register_oot(type("Rival", (), {}), name="UnquantizedFusedMoEMethod")
    load_general_plugins()


def key_of_compiled_graphs():
    load_plugins()
    return hash_factors(envs.compile_factors())


def switch_after_registering(backend):
    importlib.import_module("moe_hal.integrations.vllm").register(backend)
    return os.environ["MOE_HAL_VLLM"]
