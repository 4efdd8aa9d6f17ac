"""A small batch that several benchmarks share."""

import torch


def rollout(rows):
    """A nested dict of eight small tensors."""

    def observation():
        return {"position": torch.rand(rows, 8), "velocity": torch.rand(rows, 8)}

    return {
        "now": observation(),
        "next": observation(),
        "action": torch.randint(4, (rows,)),
        "log_prob": torch.rand(rows),
        "reward": torch.rand(rows),
        "done": torch.rand(rows) < 0.1,
    }
