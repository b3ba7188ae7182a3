"""Updates worked out from each sequence run alone through transformers' model, with no code of the trainers."""

import statistics

import torch


class Rollouts:
    """A reward function that keeps what it scored: (prompt IDs, completion IDs, reward) for each row."""

    def __init__(self):
        self.rows = []

    def __call__(self, prompts, completion_ids, **kwargs):
        rewards = [float(sum(ids) % 11) for ids in completion_ids]
        self.rows += zip([list(map(int, text.split())) for text in prompts], completion_ids, rewards, strict=True)
        return rewards


def log_probabilities(model, prompt, completion, **inputs):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def gradient_of(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def policy_gradient(kind, model, rows, generations=4, inputs=None):
    """Of one on-policy step without a KL term: DAPO's loss for GRPO, and the leave-one-out estimator for RLOO."""
    loss = 0
    for start in range(0, len(rows), generations):
        group = rows[start : start + generations]
        rewards = [reward for _, _, reward in group]
        for row, (prompt, completion, reward) in enumerate(group, start):
            if kind == "grpo":
                advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                weight = advantage / sum(len(ids) for _, ids, _ in rows)
            else:
                weight = (reward - (sum(rewards) - reward) / (generations - 1)) / len(rows)
            loss = (
                loss
                - weight * log_probabilities(model.eval(), prompt, completion, **inputs[row] if inputs else {}).sum()
            )
    return gradient_of(model, loss)


def pair_loss(model, pairs):
    """Bradley-Terry, as a mean over (chosen IDs, rejected IDs)."""

    def score(ids):
        return model.eval()(torch.tensor([ids], device=model.device)).logits[0, 0]

    return sum(-(score(chosen) - score(rejected)).sigmoid().log() for chosen, rejected in pairs) / len(pairs)
