"""Our loaders run no code from the Hub, which transformers does by default. Nothing here can reach it."""

import pytest
import torch
from quantized_checkpoints import edit_config, write_checkpoint
from tiny_models import needs_the_pinned_transformers

from moe_hal.integrations.transformers import load_quantized
from moe_hal.integrations.transformers.command_line import load_model


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    needs_the_pinned_transformers()
    for name in ("get_kernel_hub", "_kernels_kernelize"):
        fail = lambda *_, name=name, **__: pytest.fail(f"{name} was called")  # noqa: E731
        monkeypatch.setattr(f"transformers.integrations.hub_kernels.{name}", fail)


@pytest.mark.parametrize(
    ("asked", "used"), [("someone/attention", "sdpa"), ("flash_attention_2", "sdpa"), ("eager", "eager")]
)
def test_whatever_attention_the_checkpoint_asks_for(asked, used, tmp_path):
    foreign, floats = write_checkpoint(tmp_path, "qwen3_moe", "gptq")
    load_quantized(foreign).save_pretrained(ours := tmp_path / "ours")
    for folder in (foreign, floats, ours):
        edit_config(folder, attn_implementation=asked)
    models = [load_quantized(foreign), load_quantized(ours)]
    models += [load_model(str(floats), None, torch.device("cpu"), recipe)[0] for recipe in (None, {"format": "int8"})]
    assert [(model.use_kernels, model.config._attn_implementation) for model in models] == [(False, used)] * 4


def test_the_server(monkeypatch, tmp_path):
    from moe_hal.integrations.transformers import serving

    servers = []
    monkeypatch.setattr(serving.Serve, "run", lambda server, *_, **__: servers.append(server))
    for more in ([], ["--cb-block-size", "64", "--attn-implementation=eager"]):
        with pytest.raises(SystemExit):
            serving.serve(["--continuous-batching", "--device", "mps", *more], serving.Options())
    assert [server.loader.attn_implementation for server in servers] == [None, "eager"]
    assert [server.generation_state.cb_config.auto_switch_to_flash for server in servers] == [False, False]

    loader = serving.Loader(serving.ModelLoader("cpu"), serving.Options())
    for folder in write_checkpoint(tmp_path, "qwen3_moe", "gptq"):
        edit_config(folder, attn_implementation="someone/attention")
        assert loader.load_model_and_processor(f"{folder}@main")[0].config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="is a GGUF file"):
        loader.load_model_and_processor(f"{folder}:model.gguf@main")
