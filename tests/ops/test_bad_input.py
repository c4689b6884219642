"""A wrong shape, type, device or option gets an error that names the argument.

The core makes these checks before any backend runs. Bad values in index tensors are in the conformance suite.
"""

import numpy
import pytest
import torch

import moe_hal
from moe_hal import Activation, Groups

X, IDS, OFFSETS = torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.int32), torch.tensor([1, 2, 3, 3])
W13, W2, WEIGHTS = torch.ones(4, 12, 8), torch.ones(4, 8, 6), torch.ones(3, 2)

GOOD = {
    "route": {"logits": X, "top_k": 2},
    "align": {"ids": IDS, "num_experts": 4, "block_size": 4},
    "permute": {"x": X, "ids": IDS, "num_experts": 4},
    "grouped_gemm": {"rows": X, "weight": W13, "offsets": OFFSETS},
    "combine": {"rows": X, "slots": IDS, "weights": WEIGHTS},
    "fused_experts": {"x": X, "w13": W13, "w2": W2, "weights": WEIGHTS, "ids": IDS},
    "router_probs": {"logits": X},
    "z_loss": {"logits": X},
    "count_tokens": {"ids": IDS, "num_experts": 4},
    "aux_loss": {"probs": X, "tokens_per_expert": torch.arange(8), "top_k": 2},
    "pack_routes": {"ids": IDS, "num_experts": 4},
}
OPTIONAL_TENSORS = {
    "route": {"bias": torch.ones(8), "mask": torch.ones(3, dtype=torch.bool), "ids": IDS},
    "align": {"expert_map": torch.arange(4)},
    "permute": {"expert_map": torch.arange(4)},
    "grouped_gemm": {"bias": torch.ones(4, 12)},
    "fused_experts": {"b13": torch.ones(4, 12), "b2": torch.ones(4, 8), "expert_map": torch.arange(4)},
    "router_probs": {"mask": torch.ones(3, dtype=torch.bool)},
    "z_loss": {"mask": torch.ones(3, dtype=torch.bool)},
}
FULL = {operator: arguments | OPTIONAL_TENSORS.get(operator, {}) for operator, arguments in GOOD.items()}
TENSORS = [(operator, name) for operator in FULL for name, value in FULL[operator].items() if torch.is_tensor(value)]
LATER_TENSORS = [(operator, name) for operator, name in TENSORS if name != next(iter(FULL[operator]))]


def call(operator, table=GOOD, **changes):
    return getattr(moe_hal, operator)(**table[operator] | {"device": "reference"} | changes)


@pytest.mark.parametrize("operator", FULL)
def test_the_unchanged_arguments_are_accepted(operator):
    assert call(operator, FULL) is not None


@pytest.mark.parametrize(("operator", "name"), TENSORS)
def test_a_list_is_no_tensor(operator, name):
    with pytest.raises(TypeError, match=f"^{name} must be a tensor"):
        call(operator, FULL, **{name: FULL[operator][name].tolist()})


@pytest.mark.parametrize(("operator", "name"), [pair for pair in TENSORS if pair[0] != "pack_routes"])
def test_an_extra_axis(operator, name):
    with pytest.raises(ValueError, match=rf"^{name} must have shape \[.*but has \[1, "):
        call(operator, FULL, **{name: FULL[operator][name][None]})


@pytest.mark.parametrize(("operator", "name"), TENSORS)
def test_floats_for_integers_or_integers_for_floats(operator, name):
    tensor = FULL[operator][name]
    with pytest.raises(TypeError, match=f"^{name} must .*but is torch"):
        call(operator, FULL, **{name: tensor.int() if tensor.is_floating_point() else tensor.double()})


@pytest.mark.parametrize(("operator", "name"), LATER_TENSORS)
def test_a_tensor_on_another_device(operator, name):
    with pytest.raises(ValueError, match=rf"^{name} is on meta.*use {name}\.to\('cpu'\)"):
        call(operator, FULL, **{name: FULL[operator][name].to("meta")})


@pytest.mark.parametrize("operator", GOOD)
@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("abacus", ValueError, "device='abacus' names no installed backend; use one of .*'reference'"),
        ("reference:first", ValueError, "device must be a backend's name, or name:index"),
        (0, TypeError, "device must be a backend's name"),
    ],
)
def test_an_unknown_backend(operator, device, error, message):
    with pytest.raises(error, match=message):
        call(operator, device=device)


@pytest.mark.parametrize(
    ("operator", "changes", "error", "message"),
    [
        ("route", {"top_k": 9}, ValueError, "top_k is 9, but there are only 8 experts"),
        ("route", {"top_k": 0}, ValueError, "top_k must be at least 1"),
        ("route", {"top_k": 2.0}, TypeError, "top_k must be an int"),
        ("route", {"top_k": True}, TypeError, "top_k must be an int"),
        ("route", {"score": "tanh"}, ValueError, "score must be one of"),
        ("route", {"bias": torch.ones(7)}, ValueError, r"bias must have shape \[E\], here \[8\]"),
        ("route", {"mask": torch.ones(2, dtype=torch.bool)}, ValueError, r"mask must have shape \[T\], here \[3\]"),
        ("route", {"ids": IDS[:, :1]}, ValueError, r"ids must have shape \[T, K\], here \[3, 2\]"),
        ("route", {"ids": IDS, "balanced": True}, ValueError, "pass only one"),
        ("route", {"groups": (2, 1)}, TypeError, "groups must be a moe_hal.Groups"),
        ("route", {"groups": Groups(3, 1)}, ValueError, "groups.count must divide the 8 experts"),
        ("route", {"groups": Groups(8, 4)}, ValueError, "groups.best is 2, but a group has only 1"),
        ("route", {"groups": Groups(4, 1), "top_k": 3}, ValueError, "raise groups.keep"),
        ("route", {"logits": torch.ones(1, 1).expand(1, 2**31)}, ValueError, "number of experts must be"),
        ("align", {"block_size": 0}, ValueError, "block_size must be at least 1"),
        ("align", {"block_size": 2**30}, ValueError, "block_size gives .* padded routes"),
        ("align", {"num_experts": 0}, ValueError, "num_experts must be at least 1"),
        ("align", {"expert_map": torch.arange(3)}, ValueError, "expert_map needs an entry for each of 4"),
        ("align", {"ids": IDS.bool()}, TypeError, "ids must hold integers"),
        ("align", {"ids": torch.full((1, 1), -1).view(torch.uint64)}, ValueError, r"ids\[0, 0\] is .*\[0, 4\)"),
        ("align", {"ids": torch.full((1, 1), 255, dtype=torch.uint8)}, ValueError, r"ids\[0, 0\] is 255"),
        ("align", {"expert_map": torch.full((4,), 2**32)}, ValueError, "expert_map"),
        ("permute", {"ids": IDS[:2]}, ValueError, r"ids must have shape \[T, K\], here \[3, any\]"),
        (
            "grouped_gemm",
            {"weight": W13.mT},
            ValueError,
            r"weight must have shape \[E, out, in\], here \[any, any, 8\]",
        ),
        ("grouped_gemm", {"weight": W13.half()}, TypeError, "weight is torch.float16, but the input is torch.float32"),
        ("grouped_gemm", {"weight": W13.to(torch.float8_e4m3fn)}, TypeError, "in an Fp8Weight"),
        ("grouped_gemm", {"offsets": torch.arange(5)}, ValueError, r"offsets must have shape \[E\], here \[4\]"),
        ("grouped_gemm", {"offsets": OFFSETS + 2**32}, ValueError, "offsets are cumulative ends"),
        ("grouped_gemm", {"rows": X[:0]}, ValueError, r"offsets\[0\] is 1"),
        ("grouped_gemm", {"bias": torch.ones(4, 8)}, ValueError, r"bias must have shape \[E, out\], here \[4, 12\]"),
        ("grouped_gemm", {"out_dtype": torch.float16}, TypeError, "out_dtype must be"),
        ("combine", {"weights": WEIGHTS[:, :1]}, ValueError, r"weights must have shape \[T, K\], here \[3, 2\]"),
        ("combine", {"rows": X[:0]}, ValueError, r"slots\[0, 0\] is 0"),
        ("fused_experts", {"w13": W13[:, :6]}, ValueError, r"w13 must have shape \[E, 2I, H\], here \[4, 12, 8\]"),
        ("fused_experts", {"w13": W13[:3]}, ValueError, r"w13 must have shape \[E, 2I, H\], here \[4, 12, 8\]"),
        ("fused_experts", {"activation": "relu2"}, ValueError, r"w13 must have shape \[E, I, H\], here \[4, 6, 8\]"),
        ("fused_experts", {"w2": W2.mT}, ValueError, r"w2 must have shape \[E, H, I\], here \[any, 8, any\]"),
        ("fused_experts", {"w2": W2.bfloat16()}, TypeError, "w2 is torch.bfloat16.*cast one to the other"),
        ("fused_experts", {"activation": "swish"}, ValueError, "activation must be one of"),
        ("fused_experts", {"activation": torch.relu}, ValueError, "activation must be one of"),
        ("fused_experts", {"b2": torch.ones(4, 6)}, ValueError, r"b2 must have shape \[E, H\], here \[4, 8\]"),
        ("fused_experts", {"weights": WEIGHTS[:2]}, ValueError, r"weights must have shape \[T, K\], here \[3, 2\]"),
        ("fused_experts", {"w13": W13[:0], "w2": W2[:0]}, ValueError, r"ids\[0, 0\] is 0"),
        ("router_probs", {"score": "tanh"}, ValueError, "score must be one of"),
        ("aux_loss", {"tokens_per_expert": torch.arange(4)}, ValueError, r"tokens_per_expert must have shape \[E\]"),
        ("aux_loss", {"num_experts": 3}, ValueError, r"multiple of num_experts \(3\)"),
        ("aux_loss", {"top_k": 9}, ValueError, "top_k is 9"),
        ("aux_loss", {"total_tokens": -1}, ValueError, "total_tokens cannot be negative"),
        ("aux_loss", {"total_tokens": 2.5}, TypeError, "total_tokens must be an int"),
        ("aux_loss", {"total_tokens": torch.ones(2)}, ValueError, r"total_tokens must have shape \[1\]"),
        ("pack_routes", {"ids": IDS + 4}, ValueError, r"ids\[0, 0\] is 4"),
    ],
)
def test_a_bad_argument_is_named(operator, changes, error, message):
    with pytest.raises(error, match=message):
        call(operator, **changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Groups(4, 5), "keep must be from 1 to count"),
        (lambda: Groups(4, 2, best=0), "best must be at least 1"),
        (lambda: Activation(clamp=0), "clamp must be positive"),
        (lambda: Activation(clamp=torch.nan), "clamp must be positive"),
        (lambda: Activation("relu2", interleaved=True), "has no gate"),
    ],
)
def test_a_bad_option_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def tall(tensor, rows):
    """A view with that many rows and no memory behind them."""
    return tensor[:1].expand(rows, -1)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("operator", "names", "rows", "message"),
    [
        ("route", ["logits"], 2**30, "logits gives 2147483648 routes"),
        ("align", ["ids"], 2**30, "ids gives 2147483648 entries"),
        ("permute", ["x", "ids"], 2**30, "ids gives 2147483648 entries"),
        ("grouped_gemm", ["rows"], 2**31 - 1, "rows gives 2147483647 rows"),
        ("combine", ["rows"], 2**31 - 1, "rows gives 2147483647 rows"),
        ("combine", ["slots", "weights"], 2**30, "slots gives 2147483648 entries"),
        ("fused_experts", ["x", "weights", "ids"], 2**30, "ids gives 2147483648 entries"),
        ("count_tokens", ["ids"], 2**30, "ids gives 2147483648 entries"),
    ],
)
def test_more_routes_than_int32_can_index_are_refused(operator, names, rows, message, device):
    with pytest.raises(ValueError, match=f"^{message}.*split the batch"):
        call(operator, device=device, **{name: tall(GOOD[operator][name], rows) for name in names})


def test_a_float_type_that_the_backend_does_not_serve():
    with pytest.raises(TypeError, match=r"backend 'cpu' does not serve torch\.float64.*device='reference'"):
        call("route", logits=X.double(), device="cpu")


@pytest.mark.parametrize(("operator", "name"), [("route", "scale"), ("aux_loss", "coeff")])
def test_a_factor_that_would_lose_its_gradient(operator, name):
    with pytest.raises(TypeError, match=f"^{name} must be a number, but is Parameter"):
        call(operator, **{name: torch.nn.Parameter(torch.tensor(2.0))})


def test_forward_mode_raises_rather_than_giving_zeros():
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: call("fused_experts", x=x), (X,), (X,))


@pytest.mark.parametrize("operator", ["route", "align", "permute", "count_tokens", "aux_loss", "pack_routes"])
def test_numpy_integers_are_counts(operator):
    counts = {name: numpy.int8(value) for name, value in GOOD[operator].items() if isinstance(value, int)}
    torch.testing.assert_close(call(operator, **counts), call(operator), rtol=0, atol=0)


def test_groups_take_integers():
    with pytest.raises(TypeError, match="count must be an int, but is float"):
        Groups(8 / 2, 2)


def test_a_negative_total_in_a_tensor_shows_as_nan():
    assert call("aux_loss", total_tokens=torch.tensor(-4)).isnan()


def test_a_bad_id_stays_bad_when_packed_where_assertions_are_compiled_out(monkeypatch):
    monkeypatch.setattr("moe_hal.ops.pack_routes.check_ids", lambda *_: None)
    assert moe_hal.pack_routes(torch.tensor([127, -1, 300, -257]), 128).tolist() == [127, -1, -2, -2]
