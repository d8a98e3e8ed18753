import jax
import pytest

import jaxq
from jaxq.agents.adaql import AdaQL

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


@jaxq.pytree
class Uncompensated(AdaQL):
    def revise(self, state, step, cell, target):
        uncompensated = cell._replace(data=cell.data._replace(remainder=0 * cell.data.remainder))
        return super().revise(state, step, uncompensated, target)


def test_float32_q_does_not_stall_in_ten_million_visits():
    agent = jaxq.agents.make("adaql", bonus=30.0, split_scale=1e9)
    env = jaxq.envs.make("ridge", horizon=1, relevant=0)  # Every reward is 1.

    def compute_final_q(agent):
        state = jaxq.train(agent, env, jax.random.key(0), episodes=10_000_000).state
        return float(agent.q_value(state, 0, [0.5], [0.5]))

    # The weights grow as t, and the bonus is 30 / sqrt(t).
    expected = 1 + 4 / 3 * 30 / 10_000_000**0.5
    assert compute_final_q(agent) == pytest.approx(expected, abs=1e-6)
    assert compute_final_q(Uncompensated(**vars(agent))) > expected + 0.005
