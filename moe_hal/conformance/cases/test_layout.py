"""`align`, `permute`, `combine`, `count_tokens` and `pack_routes`."""

import pytest
import torch

from moe_hal import align, combine, count_tokens, pack_routes, permute
from moe_hal.conformance.kit import compare, inputs
from moe_hal.conformance.kit.bounds import assert_equal
from moe_hal.conformance.kit.inputs import LAYOUTS, dtype_name, ints, normal
from moe_hal.conformance.kit.shapes import named, standard
from moe_hal.conformance.kit.subject import Subject
from moe_hal.conformance.kit.trees import map_floats

EXAMPLE = [[2, 0], [1, 2], [2, 3], [0, 2], [2, 1]]

# The ids, E, the block size and the map; then the used entries and their blocks' experts.
ALIGNMENTS = {
    "example": (
        EXAMPLE,
        5,
        4,
        None,
        [1, 6, 10, 10, 2, 9, 10, 10, 0, 3, 4, 7, 8, 10, 10, 10, 5, 10, 10, 10],
        [0, 1, 2, 2, 3],
    ),
    "example_mapped": (EXAMPLE, 5, 4, [-1, -1, 0, 1, 2], [0, 3, 4, 7, 8, 10, 10, 10, 5, 10, 10, 10], [0, 0, 1]),
    "one_expert": ([[0]] * 5, 1, 8, None, [0, 1, 2, 3, 4, 5, 5, 5], [0]),
    "dropped_routes": ([[0, -1], [-1, -1], [1, 0]], 2, 4, None, [0, 5, 6, 6, 4, 6, 6, 6], [0, 1]),
    "all_dropped": ([[-1, -1]], 3, 4, None, [], []),
    "all_elsewhere": ([[0, 1]], 2, 4, [-1, -1], [], []),
    "one_expert_twice": ([[1, 1]], 2, 2, None, [0, 1], [1]),
    **{
        f"last_of_{count}": ([[count - 1]], count, 16, None, [0] + [1] * 15, [count - 1])
        for count in (257, 896, 1025, 4096)
    },
}


@pytest.mark.parametrize(("ids", "experts", "block", "mapping", "used", "owners"), named(ALIGNMENTS))
def test_align_known_answers(
    subject: Subject,
    ids: list[list[int]],
    experts: int,
    block: int,
    mapping: list[int] | None,
    used: list[int],
    owners: list[int],
) -> None:
    expert_map = None if mapping is None else ints(mapping)
    result = subject.run(align, ids=ints(ids), num_experts=experts, block_size=block, expert_map=expert_map)
    routes = len(ids) * len(ids[0])
    blocks = -(-(routes + min(experts, routes) * (block - 1)) // block)
    assert {tensor.dtype for tensor in result} == {torch.int32}
    assert_equal(result.sorted_token_ids, used + [routes] * (blocks * block - len(used)), "sorted_token_ids")
    assert_equal(result.expert_ids, owners + [-1] * (blocks - len(owners)), "expert_ids")
    assert_equal(result.num_tokens_post_padded, [len(used)], "num_tokens_post_padded")


def test_align_across_64_lanes(subject: Subject) -> None:
    result = subject.run(align, ids=torch.arange(256).view(32, 8), num_experts=256, block_size=16)
    assert_equal(result.expert_ids, list(range(256)), "expert_ids")
    assert_equal(result.sorted_token_ids[::16], list(range(256)), "sorted_token_ids")
    assert_equal(result.num_tokens_post_padded, [4096], "num_tokens_post_padded")


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "block"),
    [
        (1, 128, 8, 64),
        (17, 6, 3, 1),
        (33, 65, 2, 3),
        (275, 7, 4, 128),
        standard(129, 4096, 64, 16),
        standard(20_000, 256, 8, 128),
    ],
)
def test_align(subject: Subject, tokens: int, experts: int, top_k: int, block: int) -> None:
    arguments = {"ids": inputs.routed_ids(tokens, experts, top_k, 0.05), "num_experts": experts, "block_size": block}
    compare.exactly(subject, align, **arguments)
    compare.exactly(subject, align, **arguments, expert_map=inputs.scattered_map(experts, experts // 2))


@pytest.mark.parametrize("tokens", [130, standard(40_000)])
def test_every_route_to_one_expert(subject: Subject, tokens: int) -> None:
    """Counters narrower than 32 bits overflow here, and a race for places shows."""
    result = subject.run(align, ids=torch.full((tokens, 2), 3), num_experts=5, block_size=4)
    assert_equal(result.sorted_token_ids[: 2 * tokens], torch.arange(2 * tokens), "sorted_token_ids")


def test_permute_example(subject: Subject, dtype: torch.dtype) -> None:
    x = torch.arange(1, 6, dtype=dtype)[:, None].repeat(1, 3)
    rows, offsets, slots = subject.run(permute, x=x, ids=ints(EXAMPLE), num_experts=5)
    assert (rows.dtype, offsets.dtype, slots.dtype) == (dtype, torch.int32, torch.int32)
    assert_equal(rows, x[[0, 3, 1, 4, 0, 1, 2, 3, 4, 2]], "rows")
    assert_equal(offsets, [2, 4, 9, 10, 10], "offsets")
    assert_equal(slots, [[4, 0], [2, 5], [6, 9], [1, 7], [8, 3]], "slots")


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden"),
    [(1, 1, 1, 1), (1, 4096, 64, 8), (4, 128, 8, 257), (70, 9, 2, 33), standard(1500, 64, 6, 520)],
)
def test_permute(subject: Subject, tokens: int, experts: int, top_k: int, hidden: int, dtype: torch.dtype) -> None:
    x, ids = normal(tokens, hidden, dtype=dtype), inputs.routed_ids(tokens, experts, top_k, dropped=0.1)
    compare.exactly(subject, permute, x=x, ids=ids, num_experts=experts)
    expert_map = inputs.scattered_map(experts, experts // 2)
    compare.exactly(subject, permute, x=x, ids=ids, num_experts=experts, expert_map=expert_map)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_permute_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    x, ids = LAYOUTS[layout](normal(5, 37, dtype=dtype)), LAYOUTS[layout](ints(EXAMPLE))
    compare.exactly(subject, permute, x=x, ids=ids, num_experts=5)


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden"),
    [(1, 1, 1), (1, 8, 128), (9, 3, 131), (3, 64, 20), (3, 2, 2051), standard(700, 8, 1030)],
)
def test_combine(subject: Subject, tokens: int, top_k: int, hidden: int, dtype: torch.dtype) -> None:
    arguments = inputs.combine_arguments(tokens, top_k, hidden, dtype)
    compare.as_sums(subject, combine, **arguments)
    compare.as_sums(subject, combine, **arguments | {"weights": None})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_combine_strides(subject: Subject, layout: str, dtype: torch.dtype) -> None:
    compare.as_sums(subject, combine, **map_floats(LAYOUTS[layout], inputs.combine_arguments(5, 3, 37, dtype)))


def test_combine_sums_in_fp32(subject: Subject, dtype: torch.dtype) -> None:
    """In 16 bits, 4096 + 1 is 4096."""
    rows = torch.tensor([4096] + [1] * 32, dtype=dtype)[:, None].repeat(1, 40)
    assert_equal(subject.run(combine, rows=rows, slots=torch.arange(33)[None]), 4128)


def test_combine_reads_only_the_rows_that_it_is_given(subject: Subject, dtype: torch.dtype) -> None:
    """Slot -1 must not be a product of zero and some other row."""
    rows = torch.tensor([torch.nan, 3, torch.nan], dtype=dtype)[:, None].repeat(1, 40)
    result = subject.run(combine, rows=rows, slots=ints([[-1, 1], [-1, -1]]), weights=torch.full((2, 2), 0.5))
    assert_equal(result, [[1.5] * 40, [0] * 40])


@pytest.mark.parametrize("id_dtype", [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int64], ids=dtype_name)
def test_count_tokens(subject: Subject, id_dtype: torch.dtype) -> None:
    assert_equal(subject.run(count_tokens, ids=ints(EXAMPLE).to(id_dtype), num_experts=5), [2, 2, 5, 1, 0])


def test_pack_routes_narrows_and_never_wraps(subject: Subject) -> None:
    for ids, experts, narrow in (([127, -1], 128, torch.int8), ([255, -1], 256, torch.int16)):
        packed = subject.run(pack_routes, ids=ints(ids), num_experts=experts)
        assert packed.dtype == narrow
        assert_equal(packed, ids)
    subject.rejects(pack_routes, "ids", ids=ints([300]), num_experts=128)
