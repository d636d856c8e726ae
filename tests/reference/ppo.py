import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from .online import OnlineRun, clipped_loss, judged


class Critic(torch.nn.Module):
    """A copy of the reward model, or else the policy's backbone with a head of zeros."""

    def __init__(self, args):
        super().__init__()
        if args.reward_model_path:
            model = AutoModelForSequenceClassification.from_pretrained(args.reward_model_path)
            self.backbone, self.head = model.base_model, model.score
        else:
            self.backbone = AutoModel.from_pretrained(args.model_name_or_path)
            self.head = torch.nn.Linear(self.backbone.config.hidden_size, 1)
            for parameter in self.head.parameters():
                parameter.data.zero_()

    def forward(self, episode):
        """The value before each token."""
        hidden = self.backbone(torch.tensor([episode.prompt + episode.response])).last_hidden_state
        return self.head(hidden[0, len(episode.prompt) - 1 : -1])[:, 0]


def gae(rewards, values, gamma, lam):
    """A_t = Σ_l (γλ)^l δ_(t+l)."""
    deltas = [r + gamma * after - value for r, value, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    sums = [sum((gamma * lam) ** n * delta for n, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
    return torch.stack(sums)


def whiten(tensors, keep_mean=False):
    variance, mean = torch.var_mean(torch.cat(tensors), correction=0)
    return [(each - mean) / (variance + 1e-8).sqrt() + (mean if keep_mean else 0) for each in tensors]


@torch.no_grad()
def estimate_advantages(args, critic, episodes):
    rewards = [torch.zeros(len(episode.response)) for episode in episodes]
    for episode, own in zip(episodes, rewards, strict=True):
        own[episode.counted] -= args.kl_coef * (episode.old_logprobs - episode.ref_logprobs)
        own[-1] += episode.score
    for episode, own in zip(episodes, whiten(rewards, keep_mean=True) if args.whiten_rewards else rewards, strict=True):
        values = critic(episode)
        episode.advantages = gae(own, values, args.gamma, args.lam)[episode.counted]
        episode.old_values = values[episode.counted]
        episode.returns = episode.advantages + episode.old_values
    for episode, whitened in zip(episodes, whiten([episode.advantages for episode in episodes]), strict=True):
        episode.advantages = whitened


def train(args):
    critic, batch_size = Critic(args), args.per_device_train_batch_size * args.num_mini_batches
    run = OnlineRun(args, 1, args.kl_coef, args.temperature, critic.parameters())

    def token_losses(episode):
        logprobs, entropy = run.read(episode)
        ratio = (logprobs - episode.old_logprobs).exp()
        policy_loss, metrics = clipped_loss(ratio, episode.advantages, args.cliprange, args.cliprange)
        values = critic(episode)[episode.counted]
        near = values.clamp(episode.old_values - args.cliprange_value, episode.old_values + args.cliprange_value)
        error, near_error = (values - episode.returns) ** 2, (near - episode.returns) ** 2
        value_loss = torch.maximum(error, near_error) / 2
        losses = policy_loss + args.vf_coef * value_loss - args.entropy_coef * entropy
        run.add(metrics | {"loss": losses, "loss/policy_avg": policy_loss, "policy/entropy_avg": entropy})
        run.add({"loss/value_avg": value_loss, "val/clipfrac_avg": near_error > error})
        return losses

    for episodes in run.rollouts(batch_size, batch_size):
        estimate_advantages(args, critic, judged(episodes))
        returns = torch.cat([episode.returns for episode in judged(episodes)])
        errors = returns - torch.cat([episode.old_values for episode in judged(episodes)])
        run.add({"val/explained_variance": 1 - errors.var() / returns.var()})
        for minibatch in run.minibatches(episodes):
            run.descend(torch.cat([token_losses(episode) for episode in minibatch]).mean())
    return run
