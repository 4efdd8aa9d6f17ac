"""The batch handling of one update of the recurrent PPO example, against TensorDict."""

import torch
from tensordict import TensorDict

import transferable as tr
from docs.examples.workflows import recurrent_ppo as example
from docs.examples.workflows.recurrent_ppo import ENVS, MINIBATCHES, STEPS, WINDOW, Step
from tests.benchmarks.timing import micros, race_in_a_loop, table


class Ours:
    stack, take, unbind = map(staticmethod, (tr.stack, tr.take, tr.uncollate))

    @staticmethod
    def record(outcome, state, decision):
        observation, reward, done = tr.to_torch(outcome, "cpu", torch.float32)
        state = tr.where(done, 0, state, keep=tr.Axis(1))
        return Step(observation, state, *decision, reward, done)

    @staticmethod
    def fields(step):
        return vars(step)


class WithTensorDict:
    """A TensorDict's batch dimensions come first, so it stores the state transposed."""

    stack, take = staticmethod(torch.stack), staticmethod(TensorDict.__getitem__)

    @staticmethod
    def record(outcome, state, decision):
        observation, reward, done = outcome
        fields = dict(zip(("action", "log_prob", "value"), decision, strict=True))
        fields |= {"observation": observation, "reward": reward.astype("float32"), "done": done}
        step = TensorDict(fields, [ENVS])
        for key, part in zip("hc", state, strict=True):
            step[key] = torch.where(step["done"][:, None], 0, part).transpose(0, 1)
        return step

    @staticmethod
    def unbind(window):
        return window.unbind(0)

    @staticmethod
    def fields(step):
        fields = step.to_dict()
        state = tuple(fields.pop(key).transpose(0, 1) for key in "hc")
        return fields | {"state": state}


def _jobs(library, played, indices):
    def record():
        return [library.record(*values) for values in played]

    def draw(rollout):
        return [library.take(rollout, index) for index in indices]

    def unbind(windows):
        return [step for window in windows for step in library.unbind(window)]

    steps = record()
    rollout = library.stack(steps)
    windows = draw(rollout)
    return {
        f"convert, reset and record {STEPS} steps": record,
        "stack them": lambda: library.stack(steps),
        f"take {len(indices)} minibatches of windows": lambda: draw(rollout),
        "cut those into steps": lambda: unbind(windows),
        "the whole loop": lambda: unbind(draw(library.stack(record()))),
    }


def one_update():
    torch.manual_seed(0)
    rollout, _ = next(example.play(example.Agent(), example.make_envs()))
    played = [
        (
            tr.to_numpy((step.observation, step.reward.double(), step.done)),
            step.state,
            (step.action, step.log_prob, step.value),
        )
        for step in tr.uncollate(rollout)
    ]
    indices = [
        (windows // ENVS * WINDOW + torch.arange(WINDOW)[:, None], windows % ENVS)
        for _ in range(example.EPOCHS)
        for windows in torch.randperm(STEPS // WINDOW * ENVS).chunk(MINIBATCHES)
    ]
    ours, theirs = _jobs(Ours, played, indices), _jobs(WithTensorDict, played, indices)
    torch.testing.assert_close(
        [Ours.fields(step) for step in ours["the whole loop"]()],
        [WithTensorDict.fields(step) for step in theirs["the whole loop"]()],
        rtol=0,
        atol=0,
    )

    rows = []
    for job in ours:
        times = race_in_a_loop({"transferable": ours[job], "TensorDict": theirs[job]})
        rows.append([job, *map(micros, times.values())])
    yield "## The batch handling of one PPO update, in microseconds"
    yield table(["job", "transferable", "TensorDict"], rows)
    yield (
        f"A step has nine tensors for {ENVS} environments, and a window has {WINDOW} steps. The "
        "TensorDict stores the LSTM's state batch first, and its resets are written by hand."
    )
