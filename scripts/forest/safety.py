"""Look for failures of `auto` on the 21 benchmark problems: python -m scripts.forest.safety

Every figure is a fraction of the way from the random policy's return to the optimum.
"""

import argparse
import dataclasses
import functools

import jax
import numpy as np
import pandas as pd

import jaxq
from scripts.evaluate_zoom import read_best_peers
from scripts.forest.evaluate import FIRST_SEED

EPISODES, EVALUATION_EPISODES = 2000, 2000


@jaxq.pytree
class WideRewardRange(jaxq.envs.Environment):
    """A problem that declares a reward range 100 times as wide, around the same middle."""

    inner: object

    @property
    def spec(self):
        low, high = self.inner.spec.reward_range
        extra = 49.5 * (high - low)
        return dataclasses.replace(self.inner.spec, reward_range=(low - extra, high + extra))

    def reset(self, key):
        return self.inner.reset(key)

    def step(self, key, h, state, action):
        return self.inner.step(key, h, state, action)


@functools.partial(jax.jit, static_argnums=(2, 3))
def measure_returns(agent, env, episodes, seeds):
    """[seeds] each: the frozen policy's return, that of late training, and the first `value`."""

    def run_seed(seed):
        key = jax.random.key(FIRST_SEED + seed)
        result = jaxq.train(agent, env, key, episodes=episodes)
        frozen = jaxq.evaluate(
            agent, env, key, state=result.state, episodes=EVALUATION_EPISODES
        ).mean()
        late = result.returns[-episodes // 10 :].mean()
        return frozen, late, agent.value(result.state, 0, env.reset(key))

    return jax.lax.map(run_seed, np.arange(seeds))


def measure_rows(name, seeds):
    agent = jaxq.agents.make(name)
    for peer in read_best_peers():
        env = jaxq.envs.make(peer.problem)
        random_return = measure_returns(jaxq.agents.make("random"), env, 10, seeds)[0].mean()
        cases = (env, EPISODES), (env, 10 * EPISODES), (WideRewardRange(env), EPISODES)
        (frozen, late, value), longer, wide = (
            (np.array(measure_returns(agent, *case, seeds)) - random_return)
            / (peer.optimal_return - random_return)
            for case in cases
        )
        yield {
            "problem": peer.problem,
            "frozen": frozen.mean(),
            "most under late training": (late - frozen).max(),
            "error of value": abs(value - frozen).mean(),
            "gain from ten times the budget": (longer[0] - frozen).mean(),
            "loss from a wide range": (frozen - wide[0]).mean(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", default="auto")
    parser.add_argument("--seeds", type=int, default=16)
    arguments = parser.parse_args()
    table = (
        pd.DataFrame(measure_rows(arguments.agent, arguments.seeds))
        .set_index("problem")
        .astype(float)
    )
    print(pd.concat([table, table.agg(["min", "median", "max"])]).round(3).to_string())
