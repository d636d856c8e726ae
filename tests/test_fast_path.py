"""The fast path equals a plain forward of one sequence at a time, on every kind of architecture."""

import numpy as np
import pytest
import torch
from accelerate import PartialState
from helpers import GPU, plain_logprobs
from tiny import make_model
from transformers import AutoModelForCausalLM

import dpo
import rloo
import sft

KV = dict(num_attention_heads=4, num_key_value_heads=2) if GPU else dict(num_key_value_heads=1)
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
    "mistral long window": KV | dict(sliding_window=64),
    "gemma2 long window": KV | dict(sliding_window=64, head_dim=16, final_logit_softcapping=1.0),
}
ONE_RESPONSE_A_ROW = {
    "mistral": KV | dict(sliding_window=8),
    "gemma2": KV | dict(sliding_window=8, head_dim=16, final_logit_softcapping=1.0),
    "gemma3_text": KV | dict(sliding_window=8, head_dim=16),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], window_size=8, num_layers=2),
    "lfm2": KV | dict(layer_types=["conv", "full_attention"]),
    "bloom": {},
    "mamba": dict(state_size=4),
}
MODELS = SHARING | ONE_RESPONSE_A_ROW
NO_CLASSIFIER = {"cohere", "granite", "olmo2", "lfm2", "mamba"}


@pytest.fixture(autouse=True)
def on_a_gpu_if_there_is_one(accelerator, monkeypatch):
    monkeypatch.setattr(PartialState(), "device", torch.device("cuda" if GPU else "cpu"))
    with PartialState().device:
        yield


def checked(name, reward=False):
    model = make_model(name.split()[0], reward=reward, **MODELS[name])
    if not reward:
        rloo.check_head(name, model)
    rloo.check_sharing(name, model, length=50, k=3, response_length=9)
    return model


def make_rows(k=3, lengths=(41, 20, 2, 1)):
    rng = np.random.default_rng(0)

    def ids(length):
        return rng.integers(0, 50, length).tolist()  # with the ids of padding and EOS among them

    return [rloo.Row(ids(length), [ids(rng.integers(1, 10)) for _ in range(k)]) for length in lengths]


def assert_same_values_and_gradients(model, ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-5)
    weights = torch.linspace(-1, 2, len(ours))
    gradients = [torch.autograd.grad(x @ weights, list(model.parameters())) for x in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4 * max(g.abs().max().item() for g in gradients[1]))


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_gradients(name, monkeypatch):
    monkeypatch.setattr(rloo, "LOGITS_PER_CHUNK", 1000)
    model, rows = checked(name), make_rows()
    assert (model.fast_head, model.share_prompts) == (True, name in SHARING)
    logprobs = rloo.Policy(model, temperature=0.7, width=12)(rows)[0]
    expected = [plain_logprobs(model, row.prompt, response, 0.7) for row in rows for response in row.responses]
    mask = torch.arange(12) < torch.tensor([len(x) for x in expected])[:, None]
    assert not logprobs[~mask].any()
    assert_same_values_and_gradients(model, logprobs[mask], torch.cat(expected))


@pytest.mark.parametrize("name", MODELS)
def test_sft_and_dpo_forwards(name):
    model, rows = checked(name), make_rows(k=2, lengths=(41, 20, 5))
    expected = [plain_logprobs(model, row.prompt, response) for row in rows for response in row.responses]
    sums = dpo.PairPolicy(model)(rows)[0][0].flatten()
    assert_same_values_and_gradients(model, sums, torch.stack([x.sum() for x in expected]))
    rows = [sft.Row(row.prompt, row.responses[:1]) for row in rows]
    for row in rows:
        row.extras["trained"] = range(len(row.prompt), len(row))
    expected = [plain_logprobs(model, row.prompt, row.responses[0]) for row in rows]
    assert_same_values_and_gradients(model, -sft.LanguageModel(model)(rows)[0], torch.cat(expected))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NO_CLASSIFIER])
def test_scores_values_and_gradients(name):
    model, rows = checked(name, reward=True), make_rows(lengths=(41, 20, 5))
    assert model.share_prompts == (name in SHARING)
    scores, values = rloo.Scorer(model)(rows)

    def alone(ids):
        return model(torch.tensor([ids])).logits[0, 0]

    pairs = [(row.prompt, response) for row in rows for response in row.responses]
    before_last = torch.stack([values[i, len(response) - 1] for i, (_, response) in enumerate(pairs)])
    torch.testing.assert_close(before_last, torch.stack([alone(p + r[:-1]) for p, r in pairs]), rtol=1e-5, atol=2e-5)
    assert_same_values_and_gradients(model, scores, torch.stack([alone(p + r) for p, r in pairs]))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_sampler_draws_what_a_plain_loop_draws(name, monkeypatch):
    """Left padding (prompts of 1 and 41 tokens side by side), a shared cache and dropped rows change nothing."""
    monkeypatch.setattr(rloo, "TOKENS_PER_STRIP", 1)  # the prefill takes two strips
    model, prompts = checked(name), [row.prompt for row in make_rows()]
    prompts.insert(1, prompts[0])  # it is run once, and its cache is copied
    k, stops = 3 if model.share_prompts else 1, list(range(8))
    uniforms = torch.rand(len(prompts), k, 9, generator=torch.Generator(model.device).manual_seed(1))
    uniforms[2, :, 1] = 1e-6  # the third prompt stops early, and so is dropped
    expected = []
    for prompt, numbers in zip(np.repeat(np.array(prompts, object), k), uniforms.flatten(0, 1), strict=True):
        response = []
        while len(response) < 9 and not set(response) & set(stops):
            logits = model(torch.tensor([prompt + response]), use_cache=False).logits[0, -1]
            response.append(int(((logits / 0.7).softmax(0).cumsum(0) < numbers[len(response)]).sum()))
        expected.append(response)
    assert max(map(len, expected)) > 4
    assert rloo.generate(model, prompts, uniforms, 0.7, stops) == expected


@torch.no_grad()
def test_the_prefill_skips_padding_and_reads_one_logit_row_a_prompt(monkeypatch):
    monkeypatch.setattr(rloo, "TOKENS_PER_STRIP", 128)
    model, strips, logits = checked("llama"), [], []
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: strips.append(output.shape[:2]))
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1]))
    rloo.prefill(model, [[5] * 150, [6] * 30], spare=1)
    assert (strips, logits) == ([(1, 64), (2, 64), (2, 22)], [0, 0, 1])


def test_an_unknown_head_takes_the_plain_path(capsys):
    model, rows = checked("gpt_neox"), make_rows()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    rloo.check_head("policy", model)
    rloo.check_sharing("policy", model, length=50, k=3, response_length=9)
    assert "plain path" in capsys.readouterr().out
    expected = torch.stack([plain_logprobs(model, row.prompt, r).sum() for row in rows for r in row.responses])
    assert_same_values_and_gradients(model, rloo.Policy(model, 1.0, 0)(rows)[0].sum(1), expected)


@pytest.mark.parametrize("name", ["mistral", "lfm2"])
def test_the_numeric_check_finds_what_a_config_does_not_tell(name, monkeypatch):
    monkeypatch.setattr(rloo, "attention_window", lambda model: 10**6)
    assert not checked(name).share_prompts


def test_a_text_of_one_token_is_scored():
    model = checked("llama", reward=True)
    torch.testing.assert_close(rloo.Scorer(model)([rloo.Row([], [[7]])])[0], model(torch.tensor([[7]])).logits[0])


def test_long_responses_do_not_share_a_row():
    model = checked("llama")
    for prompt, response, k, shape in ((350, 53, 4, (1, 562)), (100, 512, 8, (8, 612)), (100, 768, 16, (16, 868))):
        inputs = rloo.pack(model, [rloo.Row([5] * prompt, [[6] * response] * k)]).inputs
        assert inputs["input_ids"].shape == shape and ("attention_mask" in inputs) == (shape[0] == 1)


def test_gpt_neos_window_must_hold_the_whole_row():
    model = make_model("gpt_neo", **MODELS["gpt_neo"] | dict(window_size=64))
    for length, shared in ((32, True), (50, False)):
        rloo.check_sharing("policy", model, length, k=2, response_length=8)
        assert model.share_prompts == shared


def test_a_prompt_runs_once_and_logits_come_in_chunks():
    """152k tokens in the vocabulary and 8 × 1,024 in the batch: 5 GB of logits, if they were held at once."""
    model = make_model("llama", vocab_size=152_000, hidden_size=8, max_position_embeddings=1024)
    model.fast_head = model.share_prompts = True
    seen, logits, kept = [], [], []
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.numel()))
    rows = [rloo.Row([5] * 960, [[6] * 32, [7] * 32]) for _ in range(8)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        rloo.Policy(model, 1.0, 0)(rows)
    assert seen == [(8, 1024)]
    assert sum(logits) == 8 * 64 * 152_000 and max(logits) <= rloo.LOGITS_PER_CHUNK
    waiting = {shape[0] for shape in kept if shape[1:] == (152_000,) and shape[0] != 8}  # 8 rows: the head's weights
    assert waiting == {logits[-1] // 152_000}  # only the last chunk waits for the backward pass
    assert sum(shape == (*waiting, 152_000) for shape in kept) <= 3


@pytest.mark.slow
def test_rounding_does_not_push_a_pretrained_pythia_off_the_fast_path():
    model = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m", dtype=torch.float32)
    rloo.check_head("policy", model)
    rloo.check_sharing("policy", model, length=512, k=2, response_length=8)
    assert model.fast_head and model.share_prompts
