"""Tiny models of every kind, by whether a prompt's responses can share a row."""

from helpers import GPU
from tiny import make_model, save

KV = dict(num_attention_heads=4, num_key_value_heads=2) if GPU else dict(num_key_value_heads=1)
GEMMA_4 = dict(sliding_window=8, head_dim=16, global_head_dim=32, hidden_size_per_layer_input=0)  # as its 12B is:
GEMMA_4 |= dict(num_global_key_value_heads=2, attention_k_eq_v=True)  # the layers differ in their KV heads
SHARING = {
    "gpt2": {},
    "gptj": dict(rotary_dim=8),
    "gpt_neox": {},
    "opt": dict(ffn_dim=64, word_embed_proj_dim=32),
    "llama": KV,
    "smollm3": KV,
    "qwen2": KV,
    "qwen3": KV,
    "qwen3_moe": KV | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "mixtral": KV | dict(num_local_experts=4),
    "phi3": KV,
    "olmo2": KV,
    "cohere": KV | dict(logit_scale=0.5),
    "granite": KV | dict(logits_scaling=3.0),
    "mistral long window": KV | dict(sliding_window=80),
    "gemma2 long window": KV | dict(sliding_window=80, head_dim=16, final_logit_softcapping=1.0),
}
ONE_RESPONSE_A_ROW = {
    "mistral": KV | dict(sliding_window=8),
    "gemma2": KV | dict(sliding_window=8, head_dim=16, final_logit_softcapping=1.0),
    "gemma3_text": KV | dict(sliding_window=8, head_dim=16),
    "gemma4_text": KV | GEMMA_4,
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], window_size=8, num_layers=2),
    "lfm2": KV | dict(layer_types=["conv", "full_attention"]),
    "bloom": {},
    "mamba": dict(state_size=4),
}
MODELS = SHARING | ONE_RESPONSE_A_ROW
NO_CLASSIFIER = {"cohere", "granite", "olmo2", "lfm2", "mamba", "gemma4_text"}
STOP_IDS = [2, 0, 1, 3, 4, 5, 6]  # so many that responses end at all lengths


def saved(name, folder, reward=False, **changes):
    """The model, and its folder."""
    model = make_model(name.split()[0], reward=reward, **MODELS[name] | changes)
    if not reward:
        model.generation_config.eos_token_id = STOP_IDS
    return model, save(folder, model)
