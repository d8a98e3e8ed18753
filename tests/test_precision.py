import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import Box, SettingError, Spec

AGENT, KEY, UNIT = jaxq.agents.make("random"), jax.random.key(0), Box.unit()
TIMESTAMP, YEAR = 1.8e9, 365 * 86_400


def make_timestamp_env():
    return jaxq.envs.from_functions(
        lambda key: TIMESTAMP,
        lambda key, h, time, action: (time + 1, 0.0),
        observations=Box(TIMESTAMP, TIMESTAMP + 10),
        actions=UNIT,
        horizon=3,
        reward_range=(0, 1),
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            Spec(Box([0, TIMESTAMP], [1, TIMESTAMP + YEAR]), UNIT, 1),
            "axis 1 of observations .* steps of 128",
        ),
        (Spec(Box(2**24, 2**24 + 10**5).scaled(1), UNIT, 1), "subtract the offset 16777216, or"),
        (Spec(UNIT, Box(5.4e6, 5.4e6 + 800), 1), "axis 0 of actions .* JAX_ENABLE_X64"),
        (Spec(UNIT, UNIT, 1, (-3e6 - 2, -3e6)), "reward_range runs from -3000002 to -3000000"),
        (Spec(Box(0, 1e-32), UNIT, 1), "use smaller units"),
    ],
)
def test_ranges_that_need_x64(spec, message):
    with pytest.raises(SettingError, match=message):
        spec.check_precision()
    with jax.enable_x64():
        spec.check_precision()


@pytest.mark.parametrize(
    "bounds", [(-76.55, -76.45), (2000, 2030), (0, 1e12), (2e7, 3e7), (0, 1e-9)]
)
def test_ordinary_ranges_tolerate_rounding_at_their_bounds(bounds, x64):
    spec, (low, high) = Spec(Box(*bounds), Box(*bounds), 1, bounds), bounds
    spec.check_precision()
    edge, outside_value = (
        np.nextafter(jnp.asarray([high], float), np.inf),
        high + (high - low) / 500,
    )
    for is_outside in (spec.observations.is_outside, spec.is_reward_outside):
        assert not is_outside(edge)
        assert is_outside(jnp.asarray([outside_value]))


def test_an_offset_does_not_widen_a_range_under_x64():
    with jax.enable_x64():
        spec = Spec(Box(TIMESTAMP, TIMESTAMP + 10), UNIT, 1, (TIMESTAMP, TIMESTAMP + 10))
        outside_value = jnp.array([TIMESTAMP + 10.01])
        assert spec.observations.is_outside(outside_value)
        assert spec.is_reward_outside(outside_value)


def test_precision_is_checked_at_use_not_at_construction():
    env = make_timestamp_env()
    with jax.enable_x64():
        observations = jaxq.train(AGENT, env, KEY, episodes=1, transitions=True).transitions.obs
        assert (observations.ravel() - TIMESTAMP).tolist() == [0, 1, 2]
        env = make_timestamp_env()
    log = {"h": [0], "obs": [TIMESTAMP], "action": [0.0], "reward": [0.0], "next_obs": [TIMESTAMP]}
    for run_entry_point in (
        lambda: jaxq.train(AGENT, env, KEY, episodes=1),
        lambda: jaxq.run(AGENT, env, seeds=1, episodes=1),
        lambda: AGENT.update(AGENT.init(env.spec, episodes=1), 0, TIMESTAMP, 0.0, 0.0, TIMESTAMP),
        lambda: jaxq.learn_from_log(env.spec, **log),
        lambda: jaxq.theory.solve(env),
        lambda: jaxq.testing.check_env(env, episodes=1),
    ):
        with pytest.raises(SettingError, match="subtract the offset"):
            run_entry_point()


def test_saved_state_loads_without_a_precision_check(tmp_path):
    spec = make_timestamp_env().spec
    jaxq.save(tmp_path / "state.npz", AGENT.init(spec, episodes=1), AGENT)
    assert jaxq.load(tmp_path / "state.npz", AGENT, spec).spec == spec
