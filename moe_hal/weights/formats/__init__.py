"""One descriptor for each quantised format: its tensors, checks, decoding, rounding, stored form and cuts."""

from moe_hal.weights.formats.base import SCALE_DTYPES, WHOLE_ROW, QuantizedWeight
from moe_hal.weights.formats.fp8 import Fp8Weight
from moe_hal.weights.formats.int4 import INT4_DEFAULT_ZERO, Int4Weight
from moe_hal.weights.formats.int8 import Int8Weight
from moe_hal.weights.formats.integer_groups import INTEGER_GROUP_SIZES
from moe_hal.weights.formats.mxfp4 import MXFP4_GROUP_SIZE, Mxfp4Weight
from moe_hal.weights.formats.nvfp4 import NVFP4_GROUP_SIZE, Nvfp4Weight
from moe_hal.weights.operand import FORMAT_TYPES

# In the order of their numbers.
FORMATS = ("dense", *sorted(FORMAT_TYPES, key=lambda format: FORMAT_TYPES[format].number))

__all__ = [
    "FORMATS",
    "FORMAT_TYPES",
    "INT4_DEFAULT_ZERO",
    "INTEGER_GROUP_SIZES",
    "MXFP4_GROUP_SIZE",
    "NVFP4_GROUP_SIZE",
    "SCALE_DTYPES",
    "WHOLE_ROW",
    "Fp8Weight",
    "Int4Weight",
    "Int8Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "QuantizedWeight",
]
