"""Runs in vLLM's environment. It imports vLLM once, which is most of an engine's start, and forks for each job.

So each job has its own variables, loads the plugins itself, and leaves nothing behind.
"""

import importlib
import multiprocessing
import os
import pickle
import sys
import traceback
from pathlib import Path

PRELOADED = (
    "moe_hal",
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.granitemoe",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.model_executor.layers.quantization.modelopt",
    "vllm.model_executor.layers.quantization.mxfp4",
    "vllm.models.deepseek_v4",
    "transformers.conversion_mapping",
)


def start_engine(model, **options):
    from vllm import LLM

    defaults = {
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**25,
        "max_logprobs": -1,
        "enable_prefix_caching": False,
    }
    return LLM(str(model), **defaults | options)


def continue_prompts(engine, prompts, new_tokens, **options):
    """Each prompt with its greedy continuation, and the [length - 1, V] log-probabilities after all but its end."""
    import torch
    from vllm import SamplingParams

    vocabulary = engine.model_config.get_vocab_size()
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    results = engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False, **options)
    sequences, logprobs = [], []
    for result in results:
        rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        sequences.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        logprobs.append(torch.tensor([[row[token].logprob for token in range(vocabulary)] for row in rows]))
    return sequences, logprobs


def generate(model, prompts, new_tokens, **options):
    engine = start_engine(model, **options)
    try:
        return continue_prompts(engine, prompts, new_tokens)
    finally:
        engine.llm_engine.engine_core.shutdown()


def _spare_new_interpreters():
    """vLLM starts one to look at a model's class and one for each worker, and each would import it all again."""
    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor

    registry._run_in_subprocess = lambda function: function()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")


def _run_job(folder):
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    name, args, kwargs, variables = pickle.loads((folder / "job").read_bytes())
    os.environ.update(variables)
    module, function = name.split(":")
    try:
        result = getattr(importlib.import_module(module), function)(*args, **kwargs)
        (folder / "result").write_bytes(pickle.dumps(result))
    except BaseException:
        traceback.print_exc()


def main():
    """Reads a job's folder from each line of input, and answers with a line when the job has ended."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in PRELOADED:
        importlib.import_module(module)
    _spare_new_interpreters()
    for line in sys.stdin:
        job = multiprocessing.get_context("fork").Process(target=_run_job, args=(Path(line.rstrip("\n")),))
        job.start()
        job.join()
        print(file=answers, flush=True)


if __name__ == "__main__":
    main()
