"""What the fast path spares the device, as torch sees it: tokens, logits, masks, copies and waits."""

import json

import pytest
from helpers import edited, run
from tiny import VOCAB_SIZE, make_model, save, write_rows

WATCH = """
import json, torch
def note(kind, *facts):
    print("SEEN", json.dumps([kind, torch.is_grad_enabled(), *facts]), flush=True)
class Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name == "embedding":
            note("ids", *args[0].shape)
        elif name == "linear" and len(args[1]) == VOCABULARY:
            note("logits", args[0].shape[:-1].numel())
        elif name == "scaled_dot_product_attention":
            note("attention", args[0].shape[2], kwargs["attn_mask"] is not None, args[1].untyped_storage().data_ptr())
        elif name in ("item", "tolist", "__bool__") and args[0].device == torch.get_default_device():
            note("read")
        return function(*args, **kwargs or {})
Watch().__enter__()
"""


def watched(script, folder, flags):
    """A function from a kind of event, and whether gradients were on, to the facts of each."""
    result = run(script, folder, flags, before=WATCH.replace("VOCABULARY", str(VOCAB_SIZE)))
    events = [json.loads(line[5:]) for line in result.stdout.splitlines() if line.startswith("SEEN ")]
    return lambda kind, training: [event[2:] for event in events if event[:2] == [kind, training]]


def online_flags(world, tmp_path, prompt_length, response_length, k):
    """One update on one prompt, by a model that never stops."""
    model = make_model("llama", max_position_embeddings=1024, tie_word_embeddings=False)
    model.lm_head.weight.data[2] = 0
    model.lm_head.weight.data *= 20
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e" * prompt_length}])
    flags = dict(model_name_or_path=save(tmp_path / "model", model), dataset_name=data, reward_fn=world.vowels)
    flags |= dict(response_length=response_length, num_generations=k, per_device_train_batch_size=k, kl_coef=0)
    return flags | dict(gradient_accumulation_steps=1, total_episodes=k)


@pytest.mark.parametrize(
    ("prompt", "response", "share", "shape"),
    [(350, 20, True, [1, 430]), (350, 20, False, [4, 370]), (10, 200, True, [4, 210])],
)
def test_a_prompt_runs_once_where_that_is_less_work(prompt, response, share, shape, world, tmp_path):
    flags = online_flags(world, tmp_path, prompt, response, k=4) | dict(no_share_prompts=not share)
    seen = watched("grpo", tmp_path / "out", flags)
    assert seen("ids", True) == [shape]
    assert {masked for _, masked, _ in seen("attention", True)} == {shape[0] == 1}  # without a mask, flash can run
    assert seen("logits", True) == [[4 * response]]


def test_decoding_runs_a_prompt_once_and_attends_to_the_cache_itself(world, tmp_path):
    seen = watched("grpo", tmp_path / "out", online_flags(world, tmp_path, 100, 30, k=4))
    assert seen("ids", False)[-30:] == [[1, 100]] + [[4, 1]] * 29
    assert seen("logits", False)[-30:] == [[1]] + [[4]] * 29
    assert len({keys for _, _, keys in seen("attention", False)[-2 * 29 :]}) == 2  # one for each layer


def test_reads_of_the_device_do_not_grow_with_the_micro_batches(world, tmp_path):
    flags = world.flags("dpo", eval_dataset_name=None, max_steps=1, per_device_train_batch_size=2)
    few, many = (watched("dpo", tmp_path / str(n), flags | dict(gradient_accumulation_steps=n)) for n in (2, 8))
    assert len(few("read", True)) == len(many("read", True)) > 0


def test_logits_come_in_chunks_and_only_the_last_is_kept(world, tmp_path):
    """Of 8 × 7 tokens in chunks of 20, the first two chunks are computed again in the backward pass."""
    script = edited("sft", tmp_path, ("\nLOGITS_PER_CHUNK = ", f"\nLOGITS_PER_CHUNK = {20 * VOCAB_SIZE}  # "))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e" * 100, "completion": "ab" * 3}] * 8)
    count = "import torch; torch.nn.modules.module.register_module_forward_pre_hook(lambda layer, x: "
    count += f"print('HEAD', len(x[0])) if getattr(layer, 'out_features', 0) == {VOCAB_SIZE} else None)"
    flags = world.flags("sft", dataset_name=data, eval_dataset_name=None, max_steps=1)
    lines = run(script, tmp_path / "out", flags, before=count).stdout.splitlines()
    assert [int(line[5:]) for line in lines if line.startswith("HEAD ")][-5:] == [16, 20, 20, 20, 16]
