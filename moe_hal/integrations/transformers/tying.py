"""Keeps a quantised head tied to its embedding. transformers ties only tensors."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from moe_hal.integrations.transformers.dense_layers import dense_matrices
from moe_hal.layers.linear import DenseMatrix
from moe_hal.layers.weight_slots import AnyWeight, WeightSlot, tied_groups


def tie_weights(
    tie_floats: Callable[..., None], model: Any, missing_keys: set[str] | None = None, recompute_mapping: bool = True
) -> None:
    """Serves `model.tie_weights()`, given transformers' own method."""
    declared, matrices = model.all_tied_weights_keys, dense_matrices(model)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True) if recompute_mapping else declared
    coded = {target: matrices[key] for target, key in ties.items() if key in matrices and matrices[key].is_quantized}
    for target, source in coded.items():
        if target not in matrices:
            raise ValueError(f"{target} needs floats, but {ties[target]} is quantised; call model.dequantize() first")
        if matrices[target].held is not source.held:
            matrices[target].hold(source.held)
    if missing_keys is not None:
        missing_keys -= coded.keys()
    try:
        model.all_tied_weights_keys = {target: key for target, key in ties.items() if target not in coded}
        tie_floats(model, missing_keys, recompute_mapping=False)
    finally:
        model.all_tied_weights_keys = declared


def release_ties(model: Any, quantized: Collection[str]) -> dict[str, str]:
    """Takes from a model that is being loaded the dense ties that involve these keys, and gives them by target."""
    ties = model.all_tied_weights_keys
    released = [key for key in ties if key.endswith("weight") and (key in quantized or ties[key] in quantized)]
    return {key: ties.pop(key) for key in released}


def extend_to_tied(forms: dict[WeightSlot, AnyWeight], slots: Mapping[str, WeightSlot]) -> None:
    """A saved model has a tied dense weight under one name, and the other must take the same form."""
    for group in tied_groups(slot for slot in slots.values() if isinstance(slot, DenseMatrix)):
        if stored := [slot for slot in group if slot in forms]:
            forms.update({slot: forms[stored[0]] for slot in group if slot not in forms})


def check_resizable(model: Any) -> None:
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, nn.Module) and any(DenseMatrix(part).is_quantized for part in layer.modules()):
            raise ValueError(
                "a quantised head or embedding cannot be resized; resize it before replace_linears, or call "
                "model.dequantize() first"
            )
