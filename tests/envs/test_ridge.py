import jax
import numpy as np
import pytest

import jaxq
from jaxq.theory import solve


def test_rewards_stay_in_range_and_keep_their_mean():
    key = jax.random.key(0)
    states, actions = jax.random.uniform(key, (2, 20_000, 2)).round(1)

    def sample_rewards(noise):
        env = jaxq.envs.make("ridge", states=2, actions=2, steering=1.0, reward_noise=noise)
        steps = jax.vmap(env.step)(
            jax.random.split(key, 20_000), np.arange(20_000) % 5, states, actions
        )
        return np.asarray(steps.reward)

    means, samples = sample_rewards(0.0), sample_rewards(1.0)
    assert 0 <= means.min() < means.max() <= 1 + 1e-6
    assert set(samples.round(5)) == {0, 1}
    assert samples.mean() == pytest.approx(means.mean(), abs=0.01)


def test_with_steering_the_myopic_action_is_suboptimal():
    env, actions = jaxq.envs.make("ridge", steering=1.0), np.linspace(0, 1, 11)[:, None]
    rewards = jax.vmap(lambda a: env.step(jax.random.key(0), 0, np.array([0.5]), a).reward)(actions)
    assert (rewards.argmax(), solve(env).q_value(0, [0.5], actions).argmax()) == (0, 5)


def test_relevant_axes_must_exist():
    with pytest.raises(jaxq.SettingError, match="relevant must be between 0 and 2"):
        jaxq.envs.make("ridge", actions=2, relevant=3)
