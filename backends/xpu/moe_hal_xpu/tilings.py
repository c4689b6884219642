"""Lets a benchmark question the rule that picks the XMX kernel's tiles, which is in csrc/xmx/tilings.h."""

from moe_hal.native import NativeTilings


class XmxTilings(NativeTilings):
    """`names` has each tile, as rows x columns, and then `"vector"`, which leaves the XMX units out."""

    prefix = "moe_xpu_"
