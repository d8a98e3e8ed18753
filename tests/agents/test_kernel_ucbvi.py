"""Kernel-UCBVI against a pure-Python reference implementation."""

import math

import jax
import numpy as np
import pytest

import jaxq
from tests.agents.helpers import make_ambulance_env, make_cliff_env, train_and_record

H, POINTS, BONUS, LATE_BONUS, BANDWIDTH, REGULARISER = 3, 5, 0.1, 0.3, 0.6, 0.02


class ReferenceKernelUCBVI:
    """Stores every sample with the representatives that existed when it was added."""

    def __init__(self, spec, actions, shared):
        self.spec, self.actions, self.shared = spec, actions, shared
        self.representatives, self.samples = [], []

    def add_representative(self, x):
        if all(abs(x - other) > 1 / POINTS for other in self.representatives):
            self.representatives.append(x)
        return min(self.representatives, key=lambda other: abs(x - other))

    def update(self, step):
        self.add_representative(step.obs.item())
        continues = not step.terminated and (self.shared or step.h < H - 1)
        next_representative = self.add_representative(step.next_obs.item()) if continues else None
        self.samples.append((step, next_representative, list(self.representatives)))

    def compute_weight(self, step, x, action):
        if isinstance(action, int) and action != step.action:
            return 0
        distance = math.hypot(x - step.obs.item(), action - step.action.item())
        return math.exp(-0.5 * (distance * POINTS / BANDWIDTH) ** 2)

    def compute_q(self):
        """Q by step, state and action, in the user's units."""
        q, values, span = {}, {}, self.spec.reward_span
        for h in reversed(range(H)):
            max_return = H - h  # Both problems pay at most 1 a step.
            for x in self.representatives:
                for action in self.actions:
                    n, total = (
                        REGULARISER,
                        REGULARISER * max_return + LATE_BONUS * span * max_return,
                    )
                    for step, next_representative, representatives in self.samples:
                        if x in representatives and (self.shared or step.h == h):
                            n += (weight := self.compute_weight(step, x, action))
                            total += weight * (step.reward + values.get(next_representative, 0))
                    q[h, x, action] = total / n + BONUS * span / math.sqrt(n)
            values = {
                x: min(max_return, max(q[h, x, action] for action in self.actions))
                for x in self.representatives
            }
        return q


@pytest.mark.parametrize(
    ("model_kind", "env", "actions"),
    [
        ("per-step", make_ambulance_env(), [0.1, 0.3, 0.5, 0.7, 0.9]),
        ("shared", make_cliff_env(), [0, 1, 2]),
    ],
)
def test_matches_reference_implementation(model_kind, env, actions):
    settings = {
        "bonus": BONUS,
        "late_bonus": LATE_BONUS,
        "bandwidth": BANDWIDTH,
        "regulariser": REGULARISER,
    }
    agent = jaxq.agents.make("kernel-ucbvi", model=model_kind, points=POINTS, **settings)
    result, steps = train_and_record(agent, env, 80)
    model = ReferenceKernelUCBVI(env.spec, actions, model_kind == "shared")
    for step in steps:
        model.update(step)
    assert agent.cell_count(result.state) == H * len(model.representatives) * len(actions)
    for (h, x, action), q in model.compute_q().items():
        np.testing.assert_allclose(
            agent.q_value(result.state, h, x, action), q, atol=1e-4, rtol=1e-4
        )


def test_representative_overflow_sets_full_status():
    agent = jaxq.agents.make("kernel-ucbvi", capacity=1, points=4)
    state = agent.init(make_ambulance_env().spec, episodes=9)
    update = jax.jit(lambda x: agent.update(state, 0, [0.5], [0.5], 1.0, [x]).status.full)
    assert (update(0.7), update(0.8)) == (0, 1)
