"""The groups of columns that share a scale in int4 and int8."""

from collections.abc import Sequence

from torch import Tensor

from moe_hal.weights.formats.base import WHOLE_ROW, check_grid

INTEGER_GROUP_SIZES = (32, 64, 128, 256)


def check_integer_grid(name: str, scale: Tensor, shape: Sequence[int]) -> None:
    """`shape` is the weight's, counted in elements."""
    experts, rows, columns = shape
    groups = [columns // size for size in INTEGER_GROUP_SIZES if columns % size == 0 and columns > size]
    hint = f"a group is the whole row, or one of {INTEGER_GROUP_SIZES} that divides its {columns} columns"
    check_grid(name, scale, [(experts, rows, count) for count in [*groups, 1]], hint)


def integer_group_size(format: str, asked: int, columns: int) -> int:
    dividing = [option for option in INTEGER_GROUP_SIZES if columns % option == 0]
    if asked not in (*dividing, columns, WHOLE_ROW):
        accepted = " or ".join([*map(str, dividing), f"{WHOLE_ROW} (the whole row)"])
        raise ValueError(
            f"group_size must be {accepted} for rows of {columns}, but is {asked}; an {format} group is the whole row, "
            f"or one of {INTEGER_GROUP_SIZES} that divides it"
        )
    return columns if asked == WHOLE_ROW else asked
