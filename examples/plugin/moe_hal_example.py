"""A moe_hal backend with one kernel of its own. The reference stands in for the rest."""

from torch import Tensor
from torch.nn.functional import embedding_bag

from moe_hal.backend import BackendSpec, Kernels, check_slots, hookimpl


def combine_rows(rows: Tensor, slots: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """out[t] = Σ_k weights[t, k] · rows[slots[t, k]], with each token's rows as one bag of embeddings."""
    check_slots(slots, len(rows))
    kept = slots >= 0
    sizes = kept.sum(1)
    factors = None if weights is None else weights[kept]
    # The sums are in fp32, and the copy is their only rounding.
    sums = embedding_bag(slots[kept], rows.float(), sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=factors)
    out.copy_(sums)


def load() -> Kernels:
    """Runs on first use. This is the place to import a vendor library, or to compile."""
    return Kernels(combine_rows=combine_rows, detail="embedding_bag")


@hookimpl
def moe_hal_backend() -> BackendSpec:
    return BackendSpec(name="example", contract_version=1, device_type="cpu", load=load)
