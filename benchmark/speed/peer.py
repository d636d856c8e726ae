"""Trains with TRL as its examples do. The only file that imports TRL, and it runs in a process of its own.

python benchmark/speed/peer.py JOB_AS_JSON OUTPUT_DIR
"""

import json
import sys

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    Trainer,
)

from benchmark.speed.arithmetic import GROUPED, PPO_EPOCHS
from benchmark.speed.job import GRPO_KL_COEF, OPTIMIZER, Job, Setting
from benchmark.speed.workload import MAX_LENGTH, TEMPERATURE
from examples.rewards import twenty_words


def build_trainer(job: Job, output_dir: str) -> Trainer:
    import trl

    tokenizer = AutoTokenizer.from_pretrained(f"{job.models}/policy")
    dataset = Dataset.from_json(job.rows)
    frozen = torch.bfloat16 if job.bf16 else torch.float32
    rollout_batch = job.setting.rollout_batch or job.batch_size
    shared: dict[str, object] = {"processing_class": tokenizer, "train_dataset": dataset}
    config: dict[str, object] = {
        **OPTIMIZER,
        "output_dir": output_dir,
        "per_device_train_batch_size": job.setting.micro_batch,
        "gradient_accumulation_steps": job.accumulation,
        "activation_checkpointing": job.setting.checkpointing,
        "torch_compile": job.setting.compiled,
        "max_steps": job.updates,
        "optim": "adamw_torch_fused",
        "bf16": job.bf16,
        "tf32": False,  # as in our scripts; compiling would turn it on
        "use_cpu": not torch.cuda.is_available(),
        "train_sampling_strategy": "sequential",  # the rows come sorted by length: the best that grouping can do
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }

    def policy(dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(f"{job.models}/policy", dtype=dtype)

    def scorer(dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return AutoModelForSequenceClassification.from_pretrained(f"{job.models}/reward", dtype=dtype)

    if job.script == "sft":
        return trl.SFTTrainer(policy(), args=trl.SFTConfig(max_length=MAX_LENGTH, **config), **shared)
    if job.script == "reward_model":
        return trl.RewardTrainer(scorer(), args=trl.RewardConfig(max_length=MAX_LENGTH, **config), **shared)
    if job.script == "dpo":
        return trl.DPOTrainer(policy(), policy(frozen), args=trl.DPOConfig(max_length=MAX_LENGTH, **config), **shared)
    config["temperature"] = TEMPERATURE
    if job.script in GROUPED:
        config["num_generations"] = job.k
        config["max_completion_length"] = job.response_length
        config["generation_batch_size"] = rollout_batch
        config["shuffle_dataset"] = False
        config["model_init_kwargs"] = {"dtype": frozen}  # read for the reference alone, since the policy comes loaded
    if job.script == "rloo":
        return trl.RLOOTrainer(policy(), scorer(frozen), args=trl.RLOOConfig(**config), **shared)
    if job.script == "grpo":
        args = trl.GRPOConfig(loss_type="grpo", beta=GRPO_KL_COEF, **config)
        return trl.GRPOTrainer(policy(), twenty_words, args=args, **shared)
    if job.script == "online_dpo":
        from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

        args = OnlineDPOConfig(max_new_tokens=job.response_length, max_length=MAX_LENGTH, **config)
        return OnlineDPOTrainer(policy(), policy(frozen), scorer(frozen), args=args, **shared)
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    args = PPOConfig(
        total_episodes=job.updates * job.batch_size,
        num_ppo_epochs=PPO_EPOCHS,
        response_length=job.response_length,
        local_rollout_forward_batch_size=rollout_batch,
        stop_token="eos",
        num_sample_generations=0,
        **config,
    )
    tokenizer.padding_side = "left"
    prompts = Dataset.from_dict({"input_ids": tokenizer(list(dataset["prompt"]))["input_ids"]})
    trainer = PPOTrainer(
        args, tokenizer, policy(), policy(frozen), scorer(frozen), prompts, value_model=scorer(), eval_dataset=prompts
    )
    # Each of our batches is the last of its epoch, where accelerate would step after every micro-batch.
    trainer.accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
    return trainer


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    fields["setting"] = Setting(**fields["setting"])
    build_trainer(Job(**fields), output_dir=sys.argv[2]).train()
