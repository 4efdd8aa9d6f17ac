"""Recurrent PPO on gymnasium's vector environments, for a task that needs a memory."""

from dataclasses import dataclass
from typing import Annotated

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import transferable as tr

STEPS, ENVS, WINDOW, LAYERS, WIDTH = 16, 32, 8, 1, 32
UPDATES, EPOCHS, MINIBATCHES, GAMMA, LAMBDA, CLIP = 20, 4, 2, 0.95, 0.9, 0.2


class Recall(gym.Env):
    """Shows a cue, and asks for it two to four steps later. A guess earns 0.5 on average."""

    observation_space = gym.spaces.Dict(cue=gym.spaces.Box(0, 1, (2,)), ask=gym.spaces.Discrete(2))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.wait = self.np_random.integers(2), self.np_random.integers(2, 5)
        return {"cue": np.eye(2, dtype=np.float32)[self.cue], "ask": 0}, {}

    def step(self, action):
        done, self.wait = self.wait == 0, self.wait - 1
        observation = {"cue": np.zeros(2, np.float32), "ask": int(self.wait == 0)}
        return observation, float(done and action == self.cue), done, False, {}


def make_envs():
    # By default an episode's end is followed by a step that ignores its action. This mode has none.
    return gym.vector.SyncVectorEnv([Recall] * ENVS, autoreset_mode="SameStep")


class Agent(tr.DeviceDtypeModuleMixin):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, WIDTH, LAYERS)
        self.actor, self.critic = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 1)

    def forward(self, observation, state):
        features = torch.column_stack([observation["cue"], observation["ask"]])
        (output,), state = self.lstm(features[None], state)
        return Categorical(logits=self.actor(output)), self.critic(output)[:, 0], state


@dataclass(frozen=True)
class Step:
    """One step of several environments, or many such steps: the state is [layers, T, N, width]."""

    observation: dict[str, Tensor]
    state: Annotated[tuple[Tensor, ...], tr.Axis(1)]
    action: Tensor
    log_prob: Tensor
    value: Tensor
    reward: Tensor
    done: Tensor


@torch.no_grad()
def play(agent, envs):
    """Yields rollouts of STEPS by ENVS, each with the value of what follows it."""
    observation = tr.to_torch(envs.reset(seed=0)[0], agent.device)
    state = tuple(torch.zeros(2, LAYERS, ENVS, WIDTH, device=agent.device))
    while True:
        steps = []
        for _ in range(STEPS):
            policy, value, next_state = agent(observation, state)
            action = policy.sample()
            outcome = envs.step(tr.to_numpy(action))[:3]  # Recall never truncates
            next_observation, reward, done = tr.to_torch(outcome, agent.device, agent.dtype)
            log_prob = policy.log_prob(action)
            steps.append(Step(observation, state, action, log_prob, value, reward, done))
            observation, state = next_observation, tr.where(done, 0, next_state, keep=tr.Axis(1))
        yield tr.stack(steps), agent(observation, state)[1]


def estimate_advantages(rollout, next_value):
    advantages, advantage = torch.zeros_like(rollout.value), 0
    for time in reversed(range(STEPS)):
        step = tr.take(rollout, time)
        future = GAMMA * ~step.done * (next_value + LAMBDA * advantage)
        advantages[time] = advantage = step.reward + future - step.value
        next_value = step.value
    return advantages


def minibatches(batch):
    """Shuffled windows of WINDOW steps, time first."""
    for windows in torch.randperm(STEPS // WINDOW * ENVS).chunk(MINIBATCHES):
        times = windows // ENVS * WINDOW + torch.arange(WINDOW)[:, None]
        yield tr.take(batch, (times, windows % ENVS))


def unroll(agent, window):
    """The policies and values of a window, from the state that its first step was played in."""
    outputs, state = [], tr.take(window, 0).state
    for step in tr.uncollate(window):
        policy, value, state = agent(step.observation, state)
        outputs.append((policy, value))
        state = tr.where(step.done, 0, state, keep=tr.Axis(1))
    return tr.stack(outputs)


def ppo_loss(policy, value, window, advantage):
    ratio = (policy.log_prob(window.action) - window.log_prob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    error = value - (window.value + advantage)
    return (0.5 * error.square() - gain - 0.01 * policy.entropy()).mean()


def main(device):
    torch.manual_seed(0)
    agent, rollouts = Agent().to(device), []
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2)
    player = play(agent, make_envs())
    for update in range(UPDATES):
        rollout, next_value = next(player)
        advantages = estimate_advantages(rollout, next_value)
        for _ in range(EPOCHS):
            for window, advantage in minibatches((rollout, advantages)):
                optimizer.zero_grad()
                policy, value = unroll(agent, window)
                ppo_loss(policy, value, window, advantage).backward()
                optimizer.step()
        rollouts.append(rollout)
        print(f"update {update:2}  mean return {rollout.reward[rollout.done].mean():.2f}")
    return agent, rollouts


if __name__ == "__main__":
    main(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
