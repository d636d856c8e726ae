"""Tiny random models, tokenizers and data."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<bos>", "<eos>", "<|start|>", "<|end|>"]
BOS, EOS, END = 1, 2, 4
LETTERS = "abcdefghijklmnopqrstuvwxyzAHNT0123456789 \n:;,-?é"
VOCAB_SIZE = len(SPECIAL) + len(LETTERS)


def make_tokenizer(letters=LETTERS, add_bos=False, template=None, pad="<eos>", special=SPECIAL):
    """One token per character, so that token counts can be worked by hand."""
    core = Tokenizer(models.BPE({t: i for i, t in enumerate([*special, *letters])}, [], unk_token=special[0]))
    core.decoder = decoders.Fuse()
    if add_bos:
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    core.add_special_tokens(special)
    bos = "<bos>" if "<bos>" in special else None
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="<eos>", pad_token=pad, chat_template=template
    )


def make_sentencepiece_tokenizer():
    """It puts a space before every text, and merges "l" + "l" and " " + "c"."""
    tokens = [*SPECIAL, "▁", *LETTERS.replace(" ", ""), "ll", "▁c"]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [("l", "l"), ("▁", "c")], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def make_model(kind="gpt_neox", vocab_size=VOCAB_SIZE, seed=0, reward=False, **changes):
    settings = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=256)
    settings |= dict(intermediate_size=64, initializer_range=0.1, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
    config = AutoConfig.for_model(kind, vocab_size=vocab_size, **settings | changes)
    torch.manual_seed(seed)
    if reward:
        config.num_labels = 1
    return (AutoModelForSequenceClassification if reward else AutoModelForCausalLM).from_config(config).eval()


def save(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_rows(count, seed):
    """Rows that every script can read. Chosen answers are made of a and b, rejected ones of c and d."""
    rng = random.Random(seed)

    def text(letters, longest):
        return "".join(rng.choices(letters, k=rng.randint(1, longest)))

    rows = [{"prompt": text("efgh", 40), "chosen": text("ab", 9), "rejected": text("cd", 9)} for _ in range(count)]
    return [row | {"completion": row["chosen"]} for row in rows]


REWARD_FUNCTIONS = """
def vowels(completions, **columns):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]
"""


class World:
    """A policy with dropout in its config and a fair chance of EOS, a reward model, and data."""

    def __init__(self, folder, brief=False):
        shape = dict(kind="llama", num_key_value_heads=2, tie_word_embeddings=True, attention_dropout=0.1)
        policy = make_model(**shape)
        policy.generation_config.eos_token_id = [EOS, 0, 1, 3, END]
        self.stop_ids = policy.generation_config.eos_token_id
        self.policy = save(folder / "policy", policy)
        self.reward_model = save(folder / "reward_model", make_model(seed=1, reward=True, **shape))
        self.rows = make_rows(21, seed=0)
        self.train = write_rows(folder / "train.jsonl", self.rows)
        held_out = make_rows(5, seed=1)
        if brief:  # this leaves sft.py's and dpo.py's samples 12 tokens. Their 64 are most of a run under ZeRO-3.
            held_out[0]["prompt"] = "efgh" * 61
        self.validation = write_rows(folder / "validation.jsonl", held_out)
        (folder / "rewards.py").write_text(REWARD_FUNCTIONS)
        self.vowels = f"{folder}/rewards.py:vowels"

    def flags(self, script, **changes):
        """Four updates on a global batch of 8 (rows, pairs or responses per minibatch), in one micro-batch."""
        flags = dict(model_name_or_path=self.policy, dataset_name=self.train, eval_dataset_name=self.validation)
        flags |= dict(per_device_train_batch_size=8, gradient_accumulation_steps=1, learning_rate=1e-3)
        flags |= dict(adam_epsilon=1e-3, max_grad_norm=0.5, weight_decay=0.01)
        if script in ("sft", "reward_model", "dpo"):
            flags |= dict(max_steps=4)  # the third batch is short, and the fourth starts a new epoch
        else:
            flags |= dict(reward_model_path=self.reward_model, reward_fn=self.vowels, missing_eos_penalty=1)
            flags |= dict(response_length=10, total_episodes=32)
        if script in ("ppo", "rloo", "grpo"):
            flags |= dict(num_mini_batches=2, num_ppo_epochs=2, total_episodes=64)
        flags |= {
            "reward_model": dict(reference_dataset_name=self.train, center_rewards_coefficient=0.01),
            "dpo": dict(rpo_alpha=0.5),
            "ppo": dict(whiten_rewards=True),
            "grpo": dict(num_generations=4),
        }.get(script, {})
        return flags | changes
