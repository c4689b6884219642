"""Jobs for `vllm_host` that look inside an engine on a quantised checkpoint."""

import gc
from pathlib import Path

import vllm_host


def generate_with_vllms_dense_layers(model, prompts, **options):
    """Takes the path of other devices, for formats whose dense layers vLLM can run on the CPU too."""
    from moe_hal.integrations.vllm.quantized import internals

    internals.has_dense_kernels = lambda: True
    return vllm_host.generate(model, prompts, 2, **options)


def generate_and_measure(model, prompts, **options):
    """Also gives the bytes of the model's tensors, and whether the checkpoint is still mapped."""
    engine = vllm_host.start_engine(model, **options)
    (size,) = engine.apply_model(_bytes_of)
    gc.collect()
    mapped = ".safetensors" in Path("/proc/self/maps").read_text()
    return vllm_host.continue_prompts(engine, prompts, 4), size, mapped


def cache_scales(model, **options):
    """vLLM's FP8 cache needs AVX-512, so this engine can only be loaded."""
    layers = [each for each in _load_only(model, **options).modules() if hasattr(each, "_k_scale_float")]
    return [(each._k_scale_float, each._v_scale_float) for each in layers]


def factors_of_compiled_graphs(model):
    from vllm import envs

    _load_only(model)
    return {name: value for name, value in envs.compile_factors().items() if name.startswith("MOE_HAL")}


def _load_only(model, **options):
    """Stops the engine once its model is loaded, and gives that."""
    from moe_hal.integrations.vllm import summary

    def stop(loaded, *_):
        raise _LoadedError(loaded)

    summary.report = stop
    try:
        vllm_host.start_engine(model, **options)
    except _LoadedError as loaded:
        return loaded.args[0]


class _LoadedError(Exception):
    pass


def _bytes_of(model):
    named = (*model.named_parameters(), *model.named_buffers())
    storages = (tensor.untyped_storage() for name, tensor in named if "rotary" not in name)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
