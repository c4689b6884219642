"""Experts on the CPU, with `Trainer` and with sharding."""

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from beside import card_backend, devices  # noqa: F401
from rank_pools import LOOPBACK
from second_device import CARD
from tiny_models import tiny_model, token_ids
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

import moe_hal
from moe_hal.integrations.transformers import keep_experts_on_cpu, register
from moe_hal.integrations.transformers.experts import experts_modules
from moe_hal.parallel import AllToAll, shard_experts


def new_model():
    register()
    return tiny_model("qwen3_moe", "moe_hal")


def trained(model, folder, resume=None):
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5}
    arguments = TrainingArguments(folder, report_to=[], use_cpu=True, **steps)
    # They would find a real accelerator by themselves.
    vars(arguments)["_setup_devices"] = PartialState().device = model.device
    try:
        rows = [{"input_ids": row, "labels": row} for row in token_ids(4)]
        Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return {key: tensor.cpu() for key, tensor in model.state_dict().items()}


def test_trainer_trains_and_resumes(tmp_path):
    expected = trained(new_model(), tmp_path / "twin")
    for resume in (None, str(tmp_path / "beside" / "checkpoint-1")):
        model = keep_experts_on_cpu(new_model(), CARD)
        torch.testing.assert_close(trained(model, tmp_path / "beside", resume), expected)
        assert (model.device, [devices(experts) for experts in experts_modules(model)]) == (CARD, [{"cpu"}] * 2)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def test_sharding_is_refused_in_either_order(mesh):
    for model in (shard_experts(new_model(), mesh, AllToAll()), fully_shard(new_model(), mesh=mesh)):
        with pytest.raises(ValueError, match="this model is sharded"):
            keep_experts_on_cpu(model, CARD)
    layer = moe_hal.keep_experts_on_cpu(moe_hal.MoE(32, 32, num_experts=4, top_k=2), None)
    for model in (keep_experts_on_cpu(new_model(), None), layer):
        with pytest.raises(ValueError, match="kept on the CPU"):
            shard_experts(model, mesh, AllToAll())
