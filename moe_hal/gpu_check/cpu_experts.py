"""The stage that runs a layer on the card with its experts in host memory. It needs no transformers."""

from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from moe_hal.backend.selection import get_backend
from moe_hal.bench.checking import check_alike
from moe_hal.bench.contenders import Contender, ours
from moe_hal.bench.graphs import time_eagerly
from moe_hal.bench.inputs import Batch, random_experts, random_normal, route_randomly
from moe_hal.bench.storage import usual_storage
from moe_hal.errors import BackendUnavailableError
from moe_hal.gpu_check.cells import DTYPE, Cell, layer_holding
from moe_hal.gpu_check.log import Result
from moe_hal.gpu_check.settings import Settings
from moe_hal.gpu_check.worker import Serve, Stage
from moe_hal.layers.cpu_experts import keep_experts_on_cpu
from moe_hal.layers.moe import MoE

_CPU = torch.device("cpu")
# A longer prefill would only time the CPU's kernels.
_MOST_TOKENS = 64
_BATCHES, _ROUNDS = 2, 5


def _offer(settings: Settings, serve: Serve) -> None:
    try:
        get_backend("cpu")  # It may have to be built, which is no part of a job's time.
    except BackendUnavailableError as error:
        skipped = {"outcome": "skipped", "message": str(error)}
        serve({"loading": lambda: skipped})
        return
    fewest, most = (min(pick(settings.tokens), _MOST_TOKENS) for pick in (min, max))
    cells = [Cell(fewest, routed=True), Cell(most, routed=True), Cell(most, backward=True)]
    if usual_storage("int4").fits(settings.layer):
        cells.append(Cell(fewest, "int4", routed=True))
    serve({str(cell): partial(_check_and_time, settings, cell) for cell in cells})


def _check_and_time(settings: Settings, cell: Cell) -> Result:
    layer, storage, card = settings.layer, usual_storage(cell.format), get_backend(settings.device).device
    torch.manual_seed(0)
    experts = random_experts(layer, storage, DTYPE, _CPU)
    router = random_normal((layer.experts, layer.hidden), DTYPE, _CPU, layer.hidden**-0.5)
    module = keep_experts_on_cpu(layer_holding(layer, router, experts, settings.device), card).to(card)
    if not all(tensor.is_cpu for tensor in module.experts.state_dict().values()):
        raise ValueError("the experts left host memory")
    if cell.backward:
        experts = experts._replace(w13=module.experts.local("w13"), w2=module.experts.local("w2"))

    def forward(batch: Batch) -> Tensor:
        y: Tensor = module(batch.x) if cell.routed else module.experts(*batch)
        return y

    by_hand = partial(_moved_by_hand, ours(layer, storage, experts, "reference"), module if cell.routed else None)
    contender, reference = (Contender("cpu-experts", storage, experts, each) for each in (forward, by_hand))
    batches = [route_randomly(x, layer) for x in random_normal((_BATCHES, cell.tokens, layer.hidden), DTYPE, card)]
    upstream = torch.randn_like(batches[0].x) if cell.backward else None
    check_alike([contender], reference, batches[0], upstream)
    seconds = time_eagerly(contender, batches, upstream, 1 if settings.emulate else _ROUNDS)
    return {"call_seconds": asdict(seconds)}


def _moved_by_hand(reference: Contender, routing: MoE | None, batch: Batch) -> Tensor:
    if routing is not None:
        batch = Batch(batch.x, *routing.router(batch.x, None, None)[1:])
    return reference.forward(Batch._make(tensor.cpu() for tensor in batch)).to(batch.x.device)


CPU_EXPERTS = Stage("cpu experts", "cpu-experts", _offer, job_seconds=120, alone=True)
