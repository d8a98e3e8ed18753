"""Grid UCBVI against a pure-Python reference implementation."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest

import jaxq
from tests.agents.helpers import make_ambulance_env, make_cliff_env, train_and_record

H, POINTS = 3, 4


class ReferenceGridMB:
    """Stores every sample, and computes in the user's units."""

    def __init__(self, actions, low, span, running_minimum):
        self.span, self.running_minimum = span, running_minimum
        self.initial_q = [H * span + (H - h) * low for h in range(H)]
        self.q = np.tile(np.reshape(self.initial_q, (H, 1, 1)), (1, POINTS, actions)).astype(float)
        self.samples = defaultdict(list)

    def back_up_state(self, h, state):
        for action in range(self.q.shape[2]):
            if samples := self.samples[h, state, action]:
                q = np.mean([r + (0 if x is None else self.q[h + 1, x].max()) for r, x in samples])
                upper_bound = (
                    self.q[h, state, action] if self.running_minimum else self.initial_q[h]
                )
                self.q[h, state, action] = min(
                    upper_bound, q + 0.2 * self.span / math.sqrt(len(samples))
                )


def get_grid_index(value):
    return min(round(float(value[0]) * POINTS), POINTS - 1) if np.ndim(value) else int(value)


@pytest.mark.parametrize(
    ("planning", "env"),
    [("one-step", make_cliff_env()), ("full", make_ambulance_env(start=0.3))],
)
@pytest.mark.parametrize("running_minimum", [False, True])
def test_matches_reference_implementation(planning, env, running_minimum):
    agent = jaxq.agents.make(
        "grid-mb", bonus=0.2, planning=planning, running_minimum=running_minimum, points=POINTS
    )
    result, steps = train_and_record(agent, env, 150)
    spec = env.spec
    actions = result.state.memory.actions.size
    model = ReferenceGridMB(actions, spec.reward_floor, spec.reward_span, running_minimum)
    for step in steps:
        h, state, action = step.h, get_grid_index(step.obs), get_grid_index(step.action)
        if planning == "one-step":
            model.back_up_state(h, state)
        assert model.q[h, state, action] > model.q[h, state].max() - 1e-4
        is_last = step.terminated or h == H - 1
        model.samples[h, state, action].append(
            (step.reward, None if is_last else get_grid_index(step.next_obs))
        )
        if planning == "full" and is_last:
            for index in itertools.product(reversed(range(H)), range(POINTS)):
                model.back_up_state(*index)
    actual = np.reshape(result.state.memory.q[1:], model.q.shape)
    remaining_steps = H - np.arange(H)[:, None, None]
    np.testing.assert_allclose(spec.from_unit(actual, remaining_steps), model.q, atol=1e-4)


def test_plans_after_truncated_episode():
    agent = jaxq.agents.make("grid-mb", bonus=0, planning="full", points=1)
    state = agent.init(jaxq.envs.make("oil-laplace-1", horizon=2).spec, episodes=9)
    for h, reward in [(0, 0.0), (1, 0.5), (0, 0.5), (0, 0.0)]:
        state = agent.update(state, h, [0.0], [0.0], reward, [0.0])
    assert not state.memory.is_stale
    assert agent.value(state, 0, [0.0]) == 0.5
