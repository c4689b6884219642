"""transformers' models with their experts spread over ranks."""

import copy

import pytest
import torch
from adapters import adapted
from parallel_checks import files_of_all_ranks, refused, unpickled
from quantized_checkpoints import sizes, write_checkpoint
from rank_pools import run_on, torchrun, world_mesh
from tiny_models import FAMILIES, save_tiny_model, token_ids
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from moe_hal.cli import app
from moe_hal.integrations.transformers import (
    MoeHalConfig,
    expert_bytes,
    load_quantized,
    quantize_experts,
    replace_linears,
)
from moe_hal.integrations.transformers.sharding import load_sharded
from moe_hal.parallel import AllReduce, AllToAll

SPLITS = ("experts", "width")
# The parts are summed in another order, and these models' large weights magnify the difference.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def logits_and_gradient(model):
    logits = model(token_ids()).logits
    return logits.detach(), *torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)


def compare(folder, splits, expected, whole_bytes, quantization=None):
    for split in splits:
        model = load_sharded(folder, world_mesh(), AllReduce(split), dtype=torch.float32, quantization=quantization)
        assert_close(logits_and_gradient(model), tuple(map(torch.tensor, expected)), **CLOSE)
        held = torch.tensor(sum(expert_bytes(model).values()))
        distributed.all_reduce(held)
        assert whole_bytes <= held < 1.05 * whole_bytes  # A scale that spans a cut is on both sides.


def assert_shards_alike(ranks, folder, model, splits=SPLITS, quantization=None):
    expected = [tensor.tolist() for tensor in logits_and_gradient(model)]
    run_on(ranks, compare, folder, splits, expected, sum(expert_bytes(model).values()), quantization)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_gives_one_process_s_logits_and_gradients(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    assert_shards_alike(2, tmp_path, model, ["experts"] if family == "ergo" else SPLITS)


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_moe", "gptq"), ("qwen3_moe", "block-fp8"), ("gpt_oss", "mxfp4")]
)
def test_other_libraries_quantised_checkpoints(tmp_path, family, layout):
    folder, _ = write_checkpoint(tmp_path, family, layout)
    # The FP8 blocks here are 64 by 40, and no cut of a width of 96 passes between them.
    splits = ["experts"] if layout == "block-fp8" else SPLITS
    assert_shards_alike(2, folder, load_quantized(folder, dtype=torch.float32), splits)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_quantising_while_loading_or_before_saving(tmp_path, format):
    model = save_tiny_model(tmp_path / "floats", "granite", **sizes("granite"), num_local_experts=5)
    quantize_experts(model, format, progress=False).save_pretrained(tmp_path / "ours")
    assert_shards_alike(2, tmp_path / "floats", model, quantization={"format": format})
    assert_shards_alike(2, tmp_path / "ours", model)
    replace_linears(model, "int8", progress=False)
    assert_shards_alike(2, tmp_path / "floats", model, SPLITS[:1], MoeHalConfig(format, dense="int8"))
    assert_shards_alike(2, tmp_path / "ours", model, SPLITS[1:], MoeHalConfig(dense="int8"))


def misuse(folder):
    with pytest.raises(ValueError, match="may need an expert's whole width"):
        load_sharded(folder, world_mesh(), AllReduce("width"))
    with pytest.raises(TypeError, match="plan must be AllReduce"):
        load_sharded(folder, world_mesh(), AllToAll())
    with pytest.raises(ValueError, match="the ranks disagree"):
        load_sharded(folder, world_mesh(), AllReduce(), dtype=torch.float16 if distributed.get_rank() else None)
    model = load_sharded(folder, world_mesh(), AllReduce())
    with pytest.raises(ValueError, match="PEFT cannot adapt a transformers model's sharded experts"):
        adapted(model)
    for part in (model, model.base_model):
        with pytest.raises(ValueError, match="would lose the rest"):
            part.save_pretrained(folder / "share")


def test_misuse_is_named(tmp_path):
    save_tiny_model(tmp_path, "ergo")
    run_on(2, misuse, tmp_path)


def mistake_shares(folder, split):
    model, rank = load_sharded(folder / "0", world_mesh(), AllReduce(split)), distributed.get_rank()
    ids, whole = token_ids(), AutoModelForCausalLM.from_pretrained(folder / "1").state_dict()
    expected = model(ids).logits
    for other, message in [(ids.flip(1), "different tokens"), (ids[:, 1:], r"have \[.*\] tokens")]:
        with pytest.raises(RuntimeError, match=message):
            model(other if rank else ids)
    with refused(model, ValueError, "DDP cannot be combined"):
        DistributedDataParallel(model)
    with refused(model, ValueError, "FSDP cannot be combined"):
        fully_shard(model.model.layers[0], mesh=world_mesh())
    with refused(model, ValueError, "holds only a share of model.layers.0"):
        model.load_state_dict(whole)
    experts = model.model.layers[0].mlp.experts
    with pytest.raises(ValueError, match=f"only the experts of rank {1 - rank} of 2"):
        unpickled(files_of_all_ranks(experts)[1 - rank], weights_only=False)
    with pytest.raises(ValueError, match=r"disagree on the values of .*down_proj"):
        load_sharded(folder / str(rank), world_mesh(), AllReduce(split))
    # In torch 2.10, the refused `fully_shard` has left state that cannot be copied.
    assert_close((copy.deepcopy(model) if torch.__version__ >= "2.11" else model)(ids).logits, expected)


@pytest.mark.parametrize("split", SPLITS)
def test_a_share_is_not_mistaken_for_the_whole(tmp_path, split):
    model = save_tiny_model(tmp_path / "0", "qwen3_moe")
    model.model.layers[-1].mlp.experts.down_proj.data.mul_(2)
    model.save_pretrained(tmp_path / "1")
    run_on(2, mistake_shares, tmp_path, split)


@pytest.mark.parametrize(("option", "sampling"), [("--ep", []), ("--tp", ["--temperature", "1"])])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="gloo prints among the answer")
def test_generate_under_torchrun_gives_one_process_s_answer_once(tmp_path, option, sampling):
    save_tiny_model(tmp_path)
    command = ["generate", "--model", str(tmp_path), "--prompt", "Hello", "--max-new-tokens", "12", *sampling]
    alone, together = CliRunner().invoke(app, command), torchrun(2, "-m", "moe_hal", *command, option, 2)
    assert together.returncode == 0, together.stderr
    assert together.stdout.split("prefill:")[0].split() == alone.stdout.split("prefill:")[0].split() != []
    assert together.stdout.count("on the first of 2 ranks") == 1


@pytest.mark.parametrize(
    ("options", "ranks", "message"),
    [
        (["--ep", "2"], 1, "torchrun --nproc-per-node 2"),
        (["--tp", "4"], 2, "needs that many ranks, but has 2"),
        ([], 2, "--ep 2 or --tp 2"),
        (["--ep", "2", "--tp", "2"], 4, "pass one"),
    ],
)
def test_generate_names_a_wrong_count_of_ranks(options, ranks, message):
    environment = {"WORLD_SIZE": str(ranks), "LOCAL_RANK": "0"}
    result = CliRunner().invoke(app, ["generate", "--prompt", "Hello", *options], env=environment)
    assert result.exit_code == 1
    assert message in result.stderr
