"""The NVIDIA backend: Triton kernels for sm_80 and newer."""

from importlib.util import find_spec

import torch

from moe_hal.backend import BackendSpec, BackendUnavailableError, Kernels, hookimpl

OLDEST_CAPABILITY = (8, 0)
OLDEST_TRITON = (3, 6)
_INSTALL = "pip install 'moe-hal[cuda]'"
# MetaX marks its two builds of torch so, as in 2.10.0+metax3.8.0.7.
_METAX_TAGS = ("+metax", "+mars")


def _probe() -> str | None:
    if any(tag in torch.__version__ for tag in _METAX_TAGS) or getattr(torch.version, "maca", None):
        return "this is MetaX's build of torch, whose `cuda` devices are not NVIDIA's; use device='metax'"
    if torch.version.hip is not None:
        return "this is a ROCm build of torch, whose `cuda` devices are not NVIDIA's; use device='reference'"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA; install one that has, or set MOE_HAL_EMULATE=1 to run on the CPU"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU; check the driver and CUDA_VISIBLE_DEVICES, or set MOE_HAL_EMULATE=1"
    major, minor = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if (major, minor) < OLDEST_CAPABILITY:
        return f"it needs a GPU of sm_80 or newer, but the newest here is sm_{major}{minor}; use device='reference'"
    return _probe_triton()


def _probe_triton() -> str | None:
    return None if find_spec("triton") else f"Triton is not installed; {_INSTALL}"


def _require_recent_triton() -> None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        raise BackendUnavailableError(f"it needs Triton 3.6 or newer, but this is {triton.__version__}; {_INSTALL}")


def _load() -> Kernels:
    _require_recent_triton()
    from moe_hal_cuda import gpu, table

    return table.kernels(gpu.gpu_of, torch.cuda.get_device_name())


def _load_emulator() -> Kernels:
    _require_recent_triton()
    from moe_hal_cuda import interpreter, table

    runner = interpreter.Interpreter()
    return table.kernels(lambda device: runner, "its interpreter, tiled as for an H100")


@hookimpl
def moe_hal_backend() -> BackendSpec:
    emulator = BackendSpec(name="cuda", contract_version=1, device_type="cpu", load=_load_emulator, probe=_probe_triton)
    return BackendSpec(name="cuda", contract_version=1, device_type="cuda", load=_load, probe=_probe, emulator=emulator)
