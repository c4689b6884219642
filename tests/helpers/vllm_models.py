"""Tiny random checkpoints that vLLM's CPU attention can run, which needs heads at least 32 wide."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    # Large enough that activations leave their linear range, so that a wrong one shows.
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}

_YARN = {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}

SETTINGS = {
    "granitemoe": {"num_local_experts": 8, "tie_word_embeddings": True, "attention_multiplier": 0.125},
    # A shared expert with a gate of its own, and biases in attention.
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
    # Biased, interleaved and clamped.
    "gpt_oss": {"num_local_experts": 8, "max_position_embeddings": 131072},
    # It weights each expert's input, and has a shared expert.
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 64},
    "llama": {},
    # Its tensors have other names in transformers than in its checkpoints.
    "mixtral": {"num_local_experts": 4},
    # vLLM's CPU kernel for MLA takes only the published sizes of its latents.
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 96,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "q_lora_rank": 48,
        "head_dim": 64,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, **_YARN},
        "initializer_range": 0.1,
    },
}


def save_model(kind, folder, **settings):
    """Saves a model whose weights are exact in bf16, and gives it in fp32."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | SETTINGS[kind] | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.5)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return model.eval()
