"""Tiny transformers language models, between them covering every attention option."""

import torch
import transformers

LAYERS = 2
SIZES = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}
# Interleaved pairs, partial rotation, and both.
OTHER_ROTATIONS = {"cohere": {}, "gpt_neox": {}, "glm": {}}


def build(family, implementation="eager", **changes):
    """The same weights on every call, large enough for attention to matter."""
    settings = SIZES | (DECODERS | OTHER_ROTATIONS).get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    auto = (
        transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=implementation).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (2 if "sinks" in name else 0.15)
    return model


def prompts(padding, length=13):
    tokens = torch.randint(2, 64, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    if padding != "none":
        mask[1, slice(0, 4) if padding == "left" else slice(-4, None)] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}
