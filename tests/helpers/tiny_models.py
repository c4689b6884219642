"""Tiny random transformers models, one for each way in which that library lays out its experts."""

import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = 256
NUM_EXPERTS = 8
TOP_K = 2

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "num_experts_per_tok": TOP_K,
    # Large enough that activations leave their linear range, so that a wrong one shows.
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_NEMOTRON_H = {
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "num_hidden_layers": 4,
    "n_routed_experts": NUM_EXPERTS,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 8,
}

# Each family's model type, and its settings beyond the common ones.
FAMILIES = {
    "qwen3_moe": ("qwen3_moe", {"num_experts": NUM_EXPERTS, "moe_intermediate_size": 24, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": NUM_EXPERTS, "intermediate_size": 24}),
    # Sigmoid scores, a routing bias, groups, a shared expert, and a dense first layer.
    "deepseek_v3": (
        "deepseek_v3",
        {
            "n_routed_experts": NUM_EXPERTS,
            "moe_intermediate_size": 24,
            "intermediate_size": 48,
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "num_key_value_heads": 4,
            "kv_lora_rank": 8,
            "q_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 4,
            "v_head_dim": 8,
        },
    ),
    # Transposed, interleaved, biased and clamped.
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": NUM_EXPERTS,
            "intermediate_size": 24,
            "head_dim": 8,
            "swiglu_limit": 1.5,
            "max_position_embeddings": 131072,
        },
    ),
    "granite": ("granitemoe", {"num_local_experts": NUM_EXPERTS, "intermediate_size": 24}),
    # Ungated.
    "nemotron_h": ("nemotron_h", _NEMOTRON_H),
    # Its experts are narrower than the model.
    "nemotron_h_latent": ("nemotron_h", {**_NEMOTRON_H, "moe_latent_size": 16}),
    # Ungated and transposed, with a norm after each expert that has weights of its own.
    "ergo": (
        "ergo",
        {
            "num_experts": NUM_EXPERTS,
            "moe_intermediate_size": 24,
            "shared_intermediate_size": 24,
            "first_dense_intermediate_size": 48,
            "num_hidden_layers": 3,
        },
    ),
    # Transposed, with the usual gate.
    "aria": (
        "aria_text",
        {"moe_num_experts": NUM_EXPERTS, "moe_topk": TOP_K, "intermediate_size": 24, "pad_token_id": 0},
    ),
}

# Those that do not go through transformers' experts interface. They are wide enough to be quantised in groups of 32.
ADOPTED_FAMILIES = {
    "llama4": (
        "llama4_text",
        {"num_local_experts": NUM_EXPERTS, "intermediate_size": 96, "intermediate_size_mlp": 32, "head_dim": 8},
    ),
    "dbrx": (
        "dbrx",
        {
            "d_model": 32,
            "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": NUM_EXPERTS, "moe_top_k": TOP_K},
            "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        },
    ),
    "jetmoe": ("jetmoe", {"num_local_experts": NUM_EXPERTS, "intermediate_size": 96, "kv_channels": 32}),
}
# Those whose routers are unusual.
_ROUTER_FAMILIES = {
    # Its first layer goes by token id.
    "deepseek_v4": (
        "deepseek_v4",
        {
            "n_routed_experts": NUM_EXPERTS,
            "moe_intermediate_size": 24,
            "mlp_layer_types": ["hash_moe", "moe"],
            "num_key_value_heads": 1,
            "head_dim": 16,
            "q_lora_rank": 8,
            "o_groups": 2,
            "o_lora_rank": 8,
            "hc_sinkhorn_iters": 2,
        },
    ),
    # Three more experts pass their input on.
    "longcat_flash": (
        "longcat_flash",
        {
            "n_routed_experts": NUM_EXPERTS,
            "zero_expert_num": 3,
            "expert_ffn_hidden_size": 24,
            "ffn_hidden_size": 24,
            "num_layers": 1,
            "moe_topk": TOP_K,
            "num_key_value_heads": 4,
            **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
            **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "head_dim"), 4),
        },
    ),
    # One more expert adds nothing.
    "zaya": (
        "zaya",
        {
            "num_experts": NUM_EXPERTS,
            "num_experts_per_tok": 1,
            "moe_intermediate_size": 24,
            "head_dim": 8,
            "router_hidden_size": 8,
        },
    ),
}

_OLDER = Version(transformers.__version__) < Version("5.27")


def needs_the_pinned_transformers():
    """For what the oldest release that moe_hal serves, which `make oldest` tests, lacks or does another way."""
    if _OLDER:
        pytest.skip("needs transformers 5.27")


def cache_of(output):
    return output.cache if hasattr(output, "cache") else output.past_key_values


def continuing(cache):
    """A forward's argument for a cache."""
    return {"past_key_values" if _OLDER else "cache": cache}


def enable_checkpointing(model, *options):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(*options)


def tiny_config(family, **overrides):
    if family in ("ergo", "aria", *_ROUTER_FAMILIES):
        needs_the_pinned_transformers()
    model_type, settings = (FAMILIES | ADOPTED_FAMILIES | _ROUTER_FAMILIES)[family]
    return AutoConfig.for_model(model_type, **{**_COMMON, **settings, **overrides})


def tiny_model(family, experts_implementation="eager", *, dtype=torch.float32, seed=0, **overrides):
    """A causal language model in eval mode. The same seed gives the same weights, whatever runs the experts."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = tiny_config(family, **overrides)
        model = AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
        # Biases and norms start as constants, which would hide one that is dropped or given to the wrong expert.
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                if name.endswith(
                    ("_proj_bias", "e_score_correction_bias", "post_expert_norm.weight", "mlp.bias", "experts.bias")
                ):
                    tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model.to(dtype).eval()


def vision_model(model_type):
    """A Qwen3.5-MoE or Qwen3-VL-MoE, with its vision tower."""
    needs_the_pinned_transformers()
    text = _COMMON | {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 64, "head_dim": 32}
    if model_type == "qwen3_5_moe":
        text |= {"shared_expert_intermediate_size": 64, "layer_types": ["full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def token_ids(batch=2, length=9, *, seed=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def tiny_tokenizer(chat_template=None):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)


def save_tiny_model(folder, family="qwen3_moe", *, chat_template=None, **options):
    """Writes a checkpoint with its tokenizer, and returns the model. `options` go to `tiny_model`."""
    model = tiny_model(family, **options)
    model.save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return model
