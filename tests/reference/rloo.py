from statistics import mean

import torch

from .online import OnlineRun, clipped_loss, judged
from .plain import split


def leave_one_out(rewards):
    """A lone reward has no baseline, and so no advantage."""
    return [reward - mean(rewards[:i] + rewards[i + 1 :] or [reward]) for i, reward in enumerate(rewards)]


def train(args):
    run = OnlineRun(args, args.rloo_k, args.kl_coef, args.temperature)
    batch_size = args.per_device_train_batch_size * args.num_mini_batches

    def response_loss(episode):
        logprobs, entropy = run.read(episode)
        ratio = (logprobs.sum() - episode.old_logprobs.sum()).exp()
        policy_loss, metrics = clipped_loss(ratio, episode.advantage, args.cliprange, args.cliprange_high)
        loss = policy_loss - args.entropy_coef * entropy.mean()
        run.add(metrics | {"loss": loss, "loss/policy_avg": policy_loss, "policy/entropy_avg": entropy})
        return loss

    for episodes in run.rollouts(batch_size, batch_size // args.rloo_k):
        for group in map(judged, split(episodes, args.rloo_k)):
            rewards = [episode.score - args.kl_coef * episode.kl for episode in group]
            for episode, advantage in zip(group, leave_one_out(rewards), strict=True):
                episode.advantage = advantage
        if args.rloo_k == 1:
            rewards = [episode.score - args.kl_coef * episode.kl for episode in judged(episodes)]
            for episode, reward in zip(judged(episodes), rewards, strict=True):
                episode.advantage = reward - mean(rewards)
        for minibatch in run.minibatches(episodes):
            run.descend(torch.stack([response_loss(episode) for episode in minibatch]).mean())
    return run
