"""Random sequences of changes to weights end in the right output, or in a refusal that changed nothing.

The right output is that of a float32 twin, which is only ever given values.
"""

import copy
import pickle
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from quantized_checkpoints import sizes
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, token_ids
from weight_wrappers import assert_holds, snapshot

from moe_hal import MoE, quantize
from moe_hal.integrations.transformers import quantize_experts

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STEPS = 30
RECIPES = [
    {"format": "fp8"},
    {"format": "fp8", "group_size": 16},
    {"format": "fp8", "group_size": 20},
    {"format": "int4"},
    {"format": "int4", "zero_points": True},
    {"format": "mxfp4"},
    {"format": "int8"},
    {"format": "nvfp4"},
]
# It fits the first weight's rows, and not the second's.
MISFIT = {"format": "int4", "group_size": 64}


class Layer:
    ways = ("safetensors", "dcp")
    transposed = False

    def build(self, seed):
        torch.manual_seed(seed)
        return MoE(64, 32, 8, 2, expert_bias=bool(seed % 2))

    def is_expert(self, key):
        return key.endswith(("w13", "w2"))

    def quantize(self, module, recipe):
        module.experts.quantize(**recipe)

    def dequantize(self, module):
        module.experts.dequantize()

    def run(self, module):
        return module(torch.linspace(-3, 3, 320).sin().view(5, 64).to(module.router.weight.dtype))


class Model:
    ways = ("safetensors", "dcp", "pretrained", "pretrained")

    def __init__(self, family):
        self.family, self.transposed = family, family == "gpt_oss"

    def build(self, seed):
        return tiny_model(self.family, seed=seed, **sizes(self.family), hidden_size=64, num_hidden_layers=1)

    def is_expert(self, key):
        return key.endswith(("gate_up_proj", "down_proj"))

    def quantize(self, model, recipe):
        quantize_experts(model, **recipe, progress=False)

    def dequantize(self, model):
        model.dequantize()

    def run(self, model):
        return model(token_ids(1, 5)).logits


@dataclass
class Truth:
    """What the subject should hold. Its values are float32, and are never changed in place."""

    values: dict
    dtype: torch.dtype
    recipe: dict | None


class Sequence:
    def __init__(self, kind, seed, folder):
        self.kind, self.random, self.folder = kind, random.Random(seed), folder
        self.subject, self.twin = kind.build(seed), kind.build(seed)
        self.truth, self.saved = Truth(snapshot(self.twin), torch.float32, None), {}

    def expect(self, values, dtype, recipe):
        """Casts pass quantised weights by."""
        rounded = {k: v if recipe and self.kind.is_expert(k) else v.to(dtype).float() for k, v in values.items()}
        self.truth = Truth(rounded, dtype, recipe)

    def refuses(self, action, error=ValueError):
        before = snapshot(self.subject)
        with pytest.raises(error):
            action()
        assert_holds(self.subject, before)

    def quantize(self):
        recipe = self.random.choice([*RECIPES, MISFIT])
        if self.truth.recipe or recipe is MISFIT:
            return self.refuses(lambda: self.kind.quantize(self.subject, recipe))
        self.kind.quantize(self.subject, recipe)

        def rounded(weight):
            turned = (lambda tensor: tensor.mT) if self.kind.transposed else (lambda tensor: tensor)
            return turned(quantize(turned(weight).to(self.truth.dtype), **recipe).dequantize())

        values = {
            key: rounded(value) if self.kind.is_expert(key) else value for key, value in self.truth.values.items()
        }
        return self.expect(values, self.truth.dtype, recipe)

    def dequantize(self):
        if isinstance(self.kind, Model) and not self.truth.recipe:
            return self.refuses(self.subject.dequantize)
        self.kind.dequantize(self.subject)
        return self.expect(self.truth.values, self.truth.dtype, None)

    def cast(self):
        dtype = self.random.choice([torch.float32, torch.bfloat16, torch.float16])
        self.subject.to(dtype)
        self.expect(self.truth.values, dtype, self.truth.recipe)

    def copy(self):
        original = self.subject
        self.subject = self.random.choice([copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])(original)
        for tensor in original.state_dict().values():
            tensor.zero_()

    def save(self):
        way = self.random.choice(self.kind.ways)
        place = self.folder / f"{way}-{self.random.randrange(2)}"
        if way == "safetensors":
            save_file(self.subject.state_dict(), place)
        elif way == "dcp":
            place = self.folder / f"dcp-{len(self.saved)}"
            dcp.save(self.subject.state_dict(), checkpoint_id=place)
        else:
            self.subject.save_pretrained(place, max_shard_size=self.random.choice(["1GB", "100KB", "200KB"]))
        self.saved[place] = way, self.truth

    def load(self):
        if not self.saved:
            return self.save()
        place, (way, truth) = self.random.choice(list(self.saved.items()))
        dtype = self.truth.dtype
        if way == "pretrained":
            self.subject, dtype = type(self.subject).from_pretrained(place, experts_implementation="eager"), truth.dtype
        elif way == "dcp":
            before, state = snapshot(self.subject), self.subject.state_dict()
            try:
                dcp.load(state, checkpoint_id=place)
            except dcp.CheckpointException:
                assert truth.recipe != self.truth.recipe
                return assert_holds(self.subject, before)
            if self.random.random() < 0.5:
                self.subject.load_state_dict(state)
        else:
            state = load_file(place)
            if truth.recipe and self.random.random() < 0.3:
                del state[self.random.choice([key for key in state if self.kind.is_expert(key.rpartition(".")[0])])]
                return self.refuses(lambda: self.subject.load_state_dict(state))
            self.subject.load_state_dict(state)
        return self.expect(truth.values, dtype, truth.recipe)

    @torch.no_grad()
    def check(self):
        assert self.kind.run(self.subject).dtype == self.truth.dtype
        state = self.subject.state_dict()
        floats = {k: v for k, v in self.truth.values.items() if not (self.truth.recipe and self.kind.is_expert(k))}
        for key, values in self.truth.values.items():
            assert torch.equal(state[key], values.to(self.truth.dtype)) if key in floats else f"{key}.codes" in state
        # Compared in float32, where rounding cannot send a token to another expert.
        wide = copy.deepcopy(self.subject).float()
        self.twin.load_state_dict(self.truth.values)
        for name, buffer in self.twin.named_buffers():  # Rotary frequencies are cast, but not saved.
            buffer.copy_(wide.get_buffer(name))
        torch.testing.assert_close(self.kind.run(wide), self.kind.run(self.twin), atol=1e-4, rtol=1e-4)


def check_sequence(kind, seed, folder):
    sequence = Sequence(kind, seed, folder)
    steps = ["quantize", "quantize", "dequantize", "cast", "copy", "save", "save", "load", "load", "load"]
    for step in sequence.random.choices(steps, k=STEPS):
        print(step)  # Shown if the test fails.
        getattr(sequence, step)()
        sequence.check()


@pytest.mark.parametrize("seed", range(12))
def test_a_layer(seed, tmp_path):
    check_sequence(Layer(), seed, tmp_path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_transformers_model(family, seed, tmp_path):
    check_sequence(Model(family), seed, tmp_path)
