import random

import jax
import jax.numpy as jnp
import pytest

import jaxq
from jaxq.envs import Step
from jaxq.testing import check_env


@jaxq.pytree
class Tank(jaxq.envs.Environment):
    """The agent sees the level, and not the leak."""

    transition: object = jaxq.static(lambda state, action: Step(state, 0.5))
    level: object = 1.0

    @property
    def spec(self):
        return jaxq.Spec(jaxq.Box([0.0, 0.0], [2.0, 9.0]), jaxq.Discrete(3), horizon=4)

    def reset(self, key):
        return {"level": jnp.array([1, self.level]), "leak": jax.random.uniform(key)}

    def observe(self, state):
        return state["level"]

    def step(self, key, h, state, action):
        return self.transition(state, action)


def add_level(state, amount):
    return state | {"level": state["level"] + jnp.array([0.0, amount])}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (object(), "^spec: it is missing"),
        (Tank(level="high"), "^level: 'high' is not an array"),
        (Tank(level=10.0), r"^observations: reset gave .* \[0, 9\] on axis 1"),
        (Tank(lambda s, a: (s, 0.5)), "^step: it must return a jaxq.envs.Step"),
        (Tank(lambda s, a: Step(s, 1.0 if a else 0.0)), "^step: TracerBoolConversionError"),
        (Tank(lambda s, a: Step(s, s["level"])), "^reward: it must be one number"),
        (Tank(lambda s, a: Step(s["level"], 0.5)), "^state: .* structure"),
        (Tank(lambda s, a: Step(s | {"leak": jnp.ones(2)}, 0.5)), r"^state\['leak'\]"),
        (Tank(lambda s, a: Step(add_level(s, 3.0), 0.5)), r"^observations: step\(h=2.* axis 1"),
        (Tank(lambda s, a: Step(s, a / a)), r"^reward: step\(.*action=0\) gave nan"),
        (Tank(lambda s, a: Step(s, 1.0 * a)), "^reward_range: .* ran from 0 to 2"),
        (Tank(lambda s, a: Step(s, 0.5, a == 2)), "^ends_early"),
        (Tank(lambda s, a: Step(s, random.random())), "^key: .* another reward"),
    ],
)
def test_reports_faulty_field(env, message):
    with pytest.raises(jaxq.SettingError, match=message):
        check_env(env)


def test_env_with_hidden_state_passes_and_is_learned():
    env = Tank(lambda s, a: Step(add_level(s, s["leak"]), (a == 1) * s["leak"]))
    check_env(env)
    agent = jaxq.agents.make("adaql")
    state = jaxq.train(agent, env, jax.random.key(0), episodes=500).state
    assert agent.policy(state, 0, [1.0, 1.0]) == 1
