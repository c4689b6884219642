"""Lets `torch.load` find the operators' result types under the modules that 0.1.0's pickles name."""

import sys
from types import ModuleType

from moe_hal.ops.align import Alignment
from moe_hal.ops.permute import Permuted
from moe_hal.ops.route import Routing

_TYPES: dict[str, tuple[type, ...]] = {
    "moe_hal.operators": (),
    "moe_hal.operators.layout": (Alignment, Permuted),
    "moe_hal.operators.routing": (Routing,),
}

for _name, _kinds in _TYPES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update({kind.__name__: kind for kind in _kinds})
