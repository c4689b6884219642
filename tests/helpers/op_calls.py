"""Shows which of moe_hal's ops a model runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """Records the name and the last argument, `device`, of each moe_hal op that runs."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moe_hal":
            self.names.append(op._opname)
            self.devices.add(args[-1])
        return op(*args, **(kwargs or {}))
