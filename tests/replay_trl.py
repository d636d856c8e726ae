"""Trains with TRL on the responses that our script sampled: `replay_trl.py JOB.json`, which replay_support.py writes.

Each variant of the job takes out some of the differences that docs/trl.md lists, under the names that they have
there. Most are taken out by an edit to a copy of the trainer's file. All else is TRL's own code, its sampler included:
only the random draw of each token is replaced.
"""

import importlib.util
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from datasets import Dataset
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationMixin,
    GPT2Model,
)

TRAINERS = {
    "sft": ("trl.trainer", "SFT"),
    "reward_model": ("trl.trainer", "Reward"),
    "dpo": ("trl.trainer", "DPO"),
    "online_dpo": ("trl.experimental.online_dpo", "OnlineDPO"),
    "ppo": ("trl.experimental.ppo", "PPO"),
    "rloo": ("trl.trainer", "RLOO"),
    "grpo": ("trl.trainer", "GRPO"),
}

WITH_SPECIAL_TOKENS = (
    "texts = [p + c for p, c in zip(prompts, completions, strict=True)]",
    "texts = ['<bos>' + p + c + '<eos>' * (self._tokenizer.eos_token_id in ids)"
    " for p, c, ids in zip(prompts, completions, completion_ids_list, strict=True)]",
)
UNSHUFFLED = ("generation_batch = shuffle_sequence_dict(generation_batch)", "pass")
EDITS = {  # script -> difference -> a text of the trainer's, and what replaces it
    "reward_model": {
        "Means and whitening": (
            "return (loss, outputs) if return_outputs else loss",
            "return loss * len(rewards_chosen) * self.args.gradient_accumulation_steps / len(self.train_dataset)",
        ),
    },
    "dpo": {
        "Label smoothing in `sigmoid`": (
            "per_sequence_loss = -F.logsigmoid(self.beta * delta_score)\n",
            "per_sequence_loss = -(1 - self.label_smoothing) * F.logsigmoid(self.beta * delta_score)"
            " - self.label_smoothing * F.logsigmoid(-self.beta * delta_score)\n",
        ),
    },
    "online_dpo": {
        "The reward model's input": WITH_SPECIAL_TOKENS,
        "BOS in Online DPO": ("text=prompts_text,\n", "text=['<bos>' + text for text in prompts_text],\n"),
        "Accumulation in Online DPO": (
            "self.accelerator.backward(loss, **kwargs)",
            "self.accelerator.backward(loss / self.args.gradient_accumulation_steps, **kwargs)",
        ),
        "Ties in Online DPO": ("loss = losses.mean()", "loss = losses[first_half != second_half].mean()"),
        "IPO": (
            "logits = pi_logratios - ref_logratios",
            "means = (cr_logprobs_sum - cr_ref_logprobs_sum) / (~cr_padding_mask).sum(1);"
            " logits = means[:batch_size] - means[batch_size:]",
        ),
    },
    "ppo": {
        "The score's position in PPO": ("_p1 = sequence_lengths + 1", "_p1 = sequence_lengths"),
        "Means and whitening": (
            "accelerator.backward(loss)",
            "share = (~padding_mask[micro_batch_inds]).sum() / (~padding_mask[mini_batch_inds]).sum();"
            " accelerator.backward(loss * share * len(mini_batch_inds) / len(micro_batch_inds))",
        ),
        "The variance in whitening": ("masked_var(values, mask)", "masked_var(values, mask, unbiased=False)"),
        "The order of minibatches": (
            "np.random.permutation(args.local_batch_size)",
            "np.arange(args.local_batch_size)",
        ),
        "Gradient clipping in PPO": (
            "optimizer.step()\n",
            "accelerator.sync_gradients and accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm);"
            " optimizer.step()\n",
        ),
        "Minibatches in PPO": (
            "Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps)",
            "Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps // args.num_mini_batches)",
        ),
        "An epoch's last batch in PPO": (
            "self.accelerator = accelerator\n",
            "self.accelerator = accelerator;"
            " accelerator.gradient_state.plugin_kwargs['sync_with_dataloader'] = False\n",
        ),
    },
    "rloo": {
        "The reward model's input": WITH_SPECIAL_TOKENS,
        "The order of minibatches": UNSHUFFLED,
        "A response that never stopped": (
            "if self.reward_clip_range:",
            "stopped = torch.tensor([ids[-1] in self.eos_token_ids for ids in completion_ids_list])\n"
            "        rewards[~stopped] = rewards[~stopped].clamp(max=rewards[stopped].min())\n"
            "        if self.reward_clip_range:",
        ),
    },
    "grpo": {"The order of minibatches": UNSHUFFLED},
}
SETTINGS = {"GRPO's KL term": dict(use_bias_correction_kl=False), "σ in `dr_grpo`": dict(scale_rewards="none")}


def vowels(completions, **columns):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


def trainer_classes(script, taken_out, folder):
    """The trainer, from a copy of its file with these differences edited out, and its config."""
    package, prefix = TRAINERS[script]
    name = f"{package}.{script.removesuffix('_model')}_trainer"
    text = Path(importlib.util.find_spec(name).origin).read_text()
    for difference, (old, new) in EDITS.get(script, {}).items():
        assert old in text, f"{name} has no {old!r}"
        if difference in taken_out:
            text = text.replace(old, new)
    (folder / "trainer.py").write_text(text)
    spec = importlib.util.spec_from_file_location(f"{name}_edited", folder / "trainer.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return getattr(module, f"{prefix}Trainer"), getattr(module, f"{prefix}Config")


def build_trainer(job, taken_out, tokenizer, folder):
    script = job["script"]
    trainer_class, config_class = trainer_classes(script, taken_out, folder)
    if "Weight decay" in taken_out:
        trainer_class.get_decay_parameter_names = lambda _, model: [name for name, _ in model.named_parameters()]
    settings = job["settings"] | dict(use_cpu=True, bf16=False, activation_checkpointing=False, save_strategy="no")
    for difference in taken_out:
        settings |= SETTINGS.get(difference, {})
    args = config_class(output_dir=str(folder), report_to="none", disable_tqdm=True, **settings)
    dropout = dict.fromkeys(job["dropouts"], 0.0) if "Dropout" in taken_out else {}

    def policy():
        return AutoModelForCausalLM.from_pretrained(job["policy"], **dropout)

    def scorer():
        return AutoModelForSequenceClassification.from_pretrained(job["reward_model"], **dropout)

    if script == "ppo":
        prompts = Dataset.from_list([tokenizer(row["prompt"]) for row in job["rows"]])
        trainer = trainer_class(args, tokenizer, policy(), policy(), scorer(), prompts, scorer(), eval_dataset=prompts)
        in_order = DataLoader(prompts, args.local_batch_size, collate_fn=trainer.data_collator)
        trainer.dataloader = trainer.accelerator.prepare(in_order)
        return trainer

    shared = dict(args=args, processing_class=tokenizer, train_dataset=Dataset.from_list(job["rows"]))
    if script in ("sft", "reward_model"):
        return trainer_class(policy() if script == "sft" else scorer(), **shared)
    if script == "dpo":
        return trainer_class(policy(), policy(), **shared)
    shared["reward_funcs"] = vowels if job["counts_vowels"] else scorer()
    if script == "online_dpo":
        return trainer_class(policy(), policy(), **shared)
    trainer = trainer_class(policy(), **shared)
    if "The learning rate's schedule" in taken_out:
        steps_per_update = args.max_steps // job["updates"]
        trainer.create_optimizer()
        trainer.lr_scheduler = LambdaLR(trainer.optimizer, lambda step: 1 - step // steps_per_update / job["updates"])
    return trainer


def replaying(responses, tokenizer):
    """A `generate` that draws each prompt's next response of `responses`, and removes it from there."""
    generate = GenerationMixin.generate

    def replay(model, input_ids, **options):
        prompts = tokenizer.batch_decode(input_ids, skip_special_tokens=True)
        ids = [responses[prompt].pop(0) for prompt in prompts]
        tokens = tokenizer.pad({"input_ids": ids}, padding_side="right", return_tensors="pt")["input_ids"]
        with patch("torch.multinomial", side_effect=tokens.split(1, dim=1)):
            return generate(model, input_ids=input_ids, **options)

    return patch.object(GenerationMixin, "generate", replay)


def counting_no_padding():
    """GPT-2 takes its positions from the attention mask, as it does inside `generate`."""
    forward = GPT2Model.forward

    def with_positions(model, *inputs, **options):
        if options.get("position_ids") is None:
            options["position_ids"] = (options["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return forward(model, *inputs, **options)

    return patch.object(GPT2Model, "forward", with_positions)


def main(job):
    sys.path.insert(0, job["trl_folder"])
    import trl

    assert trl.__version__ == job["trl_version"]
    for folder, taken_out in job["variants"].items():
        Path(folder).mkdir()
        tokenizer = AutoTokenizer.from_pretrained(job["policy"])
        if job["script"] == "ppo":
            tokenizer.padding_side = "left"
        responses = {prompt: list(ids) for prompt, ids in job["responses"].items()}
        trainer = build_trainer(job, taken_out, tokenizer, Path(folder))
        positions = counting_no_padding() if "Positions after left padding" in taken_out else nullcontext()
        with replaying(responses, tokenizer), positions:
            trainer.train()
        assert not any(responses.values()), "TRL left some of our responses unused"
        model = trainer.policy_model if job["script"] == "ppo" else trainer.model
        model.save_pretrained(folder)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
