"""What a backend gives the core: a light descriptor and, once it is chosen, a table of kernels.

A kernel is a plain function. Its specification is the function of the same name in `moe_hal.reference.kernels`, or
for a `fused_*` kernel, in `moe_hal.backend.composed`. These terms hold for all of them:

- The core has checked shapes, types and devices, and no input is empty.
- Float inputs may have any strides. Index tensors, masks, routing weights and the routing bias are contiguous.
  `ids` are int32 or int64, other indices int32, and routing weights and the routing bias fp32.
- The core allocates the outputs, which are contiguous and dirty. A kernel writes every element of them and nothing
  else. It takes scratch memory from `moe_hal.backend.empty`.
- The values in `ids`, `expert_map`, `slots` and `offsets` are not checked. A kernel never follows a bad one: it raises
  ValueError for tensors on the host, and trips a device assertion otherwise.
- A kernel that cannot honour its arguments returns `NotImplemented`, and the core does that call another way.
- Planning is optional: a `PlannedKernel` may stand wherever a function does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pluggy
import torch
from torch import Tensor

from moe_hal.options import Activation, Groups
from moe_hal.reference.kernels import SortedRoutes
from moe_hal.weights.operand import Weight

CONTRACT_VERSION = 1
ENTRY_POINT_GROUP = "moe_hal"

BASIC_KERNELS = (
    "select_topk",
    "sort_routes",
    "gather_rows",
    "combine_rows",
    "grouped_gemm",
    "grouped_weight_grad",
    "aux_loss",
)
FUSED_KERNELS = ("fused_route", "fused_permute", "fused_experts", "fused_lora_experts", "fused_activation_grad")

# The formats of this version of the contract. A plugin that lists them by this name is never handed a later one.
FORMATS = ("dense", "fp8", "int4", "mxfp4")

Kernel = Callable[..., object]
# Takes the address of each tensor among a kernel's arguments, in the order of `leaves_of`.
Launcher = Callable[[tuple[int, ...]], object]

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


class RouteOptions(NamedTuple):
    """The arguments of `moe_hal.route` that say how to choose. `replay` is its `ids`."""

    score: str
    renormalize: bool
    scale: float
    groups: Groups | None
    bias: Tensor | None
    mask: Tensor | None
    replay: Tensor | None


class ExpertWeights(NamedTuple):
    """The local experts. The biases are [E, out], in any float type."""

    w13: Weight
    w2: Weight
    b13: Tensor | None
    b2: Tensor | None
    activation: Activation


def leaves_of(arguments: tuple[Any, ...]) -> list[Any]:
    """A kernel's arguments in order, with each tuple, such as a `Weight`, replaced by its fields."""
    return [leaf for each in arguments for leaf in (leaves_of(each) if isinstance(each, tuple) else (each,))]


class PlannedKernel:
    """A kernel that prepares once for each signature, and is then launched with addresses alone.

    Attributes:
        alignment: It is planned afresh when an address changes modulo this many bytes.
    """

    alignment = 16

    def plan(self, *arguments: Any) -> Launcher:
        """Gives a launcher for calls like this one, or `NotImplemented` to decline them all.

        Those calls have the same options and thread count, and tensors with the same shapes, strides, types, device
        and alignment. The launcher must keep no tensor, and must read anything else, such as the stream, on each
        call, from any thread. If it returns `NotImplemented`, the call comes to `__call__`.
        """
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> object:
        addresses = tuple(leaf.data_ptr() for leaf in leaves_of(arguments) if isinstance(leaf, Tensor))
        launch = self.plan(*arguments)
        return launch if launch is NotImplemented else launch(addresses)


class Tilings(Protocol):
    """Lets `moe-hal gpu-check` time the alternatives to the tilings that a backend's rule chooses."""

    def alternatives(self, call: Callable[[], object]) -> Mapping[str, Sequence[object]]:
        """Runs `call` once. Gives its GEMMs' tilings under `"rule"`, and under each name that would change them."""

    def forced(self, name: str) -> AbstractContextManager[None]:
        """Makes every GEMM that can take the alternative of that name do so."""


class CompleteKernels:
    """Every kernel of the contract, whoever supplies it."""

    select_topk: Kernel
    sort_routes: Kernel
    gather_rows: Kernel
    combine_rows: Kernel
    grouped_gemm: Kernel
    grouped_weight_grad: Kernel
    aux_loss: Kernel
    fused_route: Kernel
    fused_permute: Kernel
    fused_experts: Kernel
    fused_lora_experts: Kernel
    fused_activation_grad: Kernel


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """A backend's own kernels. Any may be left out.

    The reference stands in for a missing basic kernel, and says so. A missing fused kernel is composed of basic ones.

    Attributes:
        formats: The weight formats that `grouped_gemm` and the fused experts read. They are never handed another.
        quantizes_activations: The formats for which those round their input rows to 8 bits when
            `Weight.quantize_activations` allows it. With any other format, that is always false.
        activations: The activations that the fused experts and `fused_activation_grad` compute, each as its
            `Activation.name`: its kind, or `"gpt_oss_alpha_beta"` for gpt-oss's gate with another alpha or beta.
        dtypes: The float types that the backend serves.
        batch_invariant: Whether a token's result has the same bits whatever else is in the batch.
        detail: A few words for reports, such as the instruction set or the card.
        spin: For benchmarks. It runs some milliseconds of the GEMM's arithmetic for that float type, on registers
            alone, and returns the count of multiplications and additions.
        spins_integers: Whether `spin` also takes `torch.int16` and `torch.int8`, for the arithmetic in which inputs
            of that width meet 4-bit weights.
        infers_one_run: Whether `grouped_gemm` takes None for the offsets of the router's call, which has one dense
            matrix for all rows, no bias and an fp32 result. It must not decline that call.
        beats_torch: The float types in which `grouped_gemm` with one dense matrix is faster than torch's `linear`.
            A model's dense layers in any other type are left to torch.
        tilings: For benchmarks. A module will do.
    """

    select_topk: Callable[[Tensor, Tensor], object] | None = None
    sort_routes: Callable[[Tensor, Tensor | None, int, SortedRoutes], object] | None = None
    gather_rows: Callable[[Tensor, Tensor, int, Tensor], object] | None = None
    combine_rows: Callable[[Tensor, Tensor, Tensor | None, Tensor], object] | None = None
    grouped_gemm: Callable[[Tensor, Weight, Tensor, Tensor | None, bool, Tensor], object] | None = None
    grouped_weight_grad: Callable[[Tensor, Tensor, Tensor, Tensor], object] | None = None
    aux_loss: Callable[[Tensor, Tensor, float, Tensor], object] | None = None

    fused_route: Callable[[Tensor, RouteOptions, Tensor, Tensor], object] | None = None
    fused_permute: Callable[[Tensor, Tensor, Tensor | None, SortedRoutes, Tensor], object] | None = None
    fused_experts: (
        Callable[[Tensor, ExpertWeights, Tensor, Tensor, Tensor | None, Tensor, Tensor | None], object] | None
    ) = None
    fused_lora_experts: Kernel | None = None
    fused_activation_grad: Callable[[Tensor, Tensor, Tensor, Activation, Tensor, Tensor, Tensor], object] | None = None

    formats: tuple[str, ...] = ("dense",)
    activations: tuple[str, ...] = ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2")
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    batch_invariant: bool = False
    detail: str = ""
    spin: Callable[[torch.dtype], int] | None = None
    spins_integers: bool = False
    quantizes_activations: tuple[str, ...] = ()
    infers_one_run: bool = False
    beats_torch: tuple[torch.dtype, ...] = ()
    tilings: Tilings | None = None

    @property
    def own(self) -> tuple[str, ...]:
        """The names of the kernels that the backend supplies."""
        return tuple(name for name in BASIC_KERNELS + FUSED_KERNELS if getattr(self, name) is not None)


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """Describes a backend without loading it. A plugin's `moe_hal_backend` hook returns one.

    Attributes:
        name: What users pass as `device=`.
        contract_version: The `CONTRACT_VERSION` that the backend was written for, as a literal number.
        device_type: The torch device type of its tensors, or None if it serves all.
        load: Imports or builds the kernels. It is called once, on first use, and may raise
            `BackendUnavailableError`.
        probe: Says why the backend cannot run here and what to do about it, or returns None. It must be quick.
        build: Compiles ahead of time for every machine that an image may run on. Left out, `load` serves.
        aliases: Other backends' names that this one answers to when they are unavailable. It is for a build of torch
            that gives its devices another vendor's device type.
        emulator: The backend to use in this one's place under `MOE_HAL_EMULATE=1`: the same kernels on CPU tensors.
    """

    name: str
    contract_version: int
    device_type: str | None
    load: Callable[[], Kernels]
    probe: Callable[[], str | None] = lambda: None
    build: Callable[[], object] | None = None
    aliases: tuple[str, ...] = ()
    emulator: BackendSpec | None = None


class Hooks:
    """The hook that the module behind a `moe_hal` entry point implements, marked with `hookimpl`."""

    @pluggy.HookspecMarker(ENTRY_POINT_GROUP)(firstresult=True)
    def moe_hal_backend(self) -> BackendSpec | None:
        """Describes the backend, importing no vendor library and compiling nothing."""
