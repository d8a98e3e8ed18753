"""Draw `auto` beside rejax's PPO and SAC on gymnax: python -m scripts.forest.deep_rl

It writes docs/images/deep-rl.png, and prints the CPU time in which each median curve reaches the
target return. It needs gymnax and rejax. PPO and SAC have rejax's defaults, but for what they
normalise: PPO depends much on that. Times leave out compiling and evaluating.
"""

import argparse
import time
from pathlib import Path

import gymnax
import jax
import numpy as np
import rejax
from gymnax.wrappers.purerl import GymnaxWrapper
from matplotlib.figure import Figure
from rejax.evaluate import evaluate as evaluate_policy

import jaxq
from jaxq.report import style
from scripts.forest.evaluate import FIRST_SEED
from scripts.forest.tasks import CONTROL, CONTROL_EPISODES, get_task

STAGE_STEPS = 4096  # Steps between evaluations: one of PPO's iterations.


def make_auto(name):
    """How to start, to train for a stage, and to evaluate."""
    env, agent = get_task(name).env, jaxq.agents.make("auto")
    return (
        lambda key: agent.init(env.spec, episodes=10**6),
        lambda state, key: jaxq.train(agent, env, key, state=state, steps=STAGE_STEPS).state,
        lambda state, key: jaxq.evaluate(agent, env, key, state=state, episodes=CONTROL_EPISODES),
    )


class SingleDoneFlag(GymnaxWrapper):
    """rejax expects one flag for an episode's end, where gymnax 1.1 gives two."""

    def step(self, key, state, action, params=None):
        *first, terminated, truncated, info = self._env.step(key, state, action, params)
        return *first, terminated | truncated, info

    def __deepcopy__(self, memo):  # rejax copies its settings, which gymnax's wrappers cannot be.
        return self


def make_rejax_learner(kind, name, normalised):
    env, params = gymnax.make(name)
    settings = {
        "total_timesteps": STAGE_STEPS,
        "eval_freq": STAGE_STEPS,
        "skip_initial_evaluation": True,
    }
    algorithm = kind.create(
        env=SingleDoneFlag(env), **{f"normalize_{normalised}": True}, **settings
    )
    silent = algorithm.replace(eval_callback=lambda *_: None)

    def evaluate(state, key):
        arguments = algorithm.env, params, CONTROL_EPISODES, params.max_steps_in_episode
        return evaluate_policy(algorithm.make_act(state), key, *arguments)[1]

    start = jax.jit(algorithm.init_state)  # Untraced, each call would make a new class of state.
    return start, lambda state, key: silent.train(train_state=state)[0], evaluate


def measure_curves(learner, steps, seeds):
    """[stages] the median return, and the mean CPU seconds so far."""
    start, stage, evaluate = learner
    keys = [jax.random.key(FIRST_SEED + seed) for seed in range(seeds)]
    stage, evaluate = jax.jit(stage), jax.jit(evaluate)
    jax.block_until_ready(stage(stage(start(keys[0]), keys[0]), keys[0]))
    returns, seconds = np.zeros((2, seeds, -(-steps // STAGE_STEPS)))
    for seed, key in enumerate(keys):
        state = start(key)
        for index in range(returns.shape[1]):
            before = time.process_time()
            state = jax.block_until_ready(stage(state, key))
            seconds[seed, index] = time.process_time() - before
            returns[seed, index] = evaluate(state, key).mean()
    return np.median(returns, axis=0), seconds.mean(axis=0).cumsum()


@style.use_style()
def main(arguments):
    ppo = arguments.ppo_steps, arguments.rival_seeds
    figure = Figure((12, 4.6), layout="constrained")
    for (top, bottom), name in zip(figure.subplots(2, 5, sharey="col").T, CONTROL, strict=True):
        runs = {
            "auto": (make_auto(name), arguments.steps, arguments.seeds),
            "PPO, normalised rewards": (make_rejax_learner(rejax.PPO, name, "rewards"), *ppo),
            "PPO, normalised observations": (
                make_rejax_learner(rejax.PPO, name, "observations"),
                *ppo,
            ),
            "SAC": (
                make_rejax_learner(rejax.SAC, name, "observations"),
                arguments.sac_steps,
                arguments.rival_seeds,
            ),
        }
        for label, run in runs.items():
            (returns, seconds), target = measure_curves(*run), CONTROL[name][2]
            top.semilogx(STAGE_STEPS * np.arange(1, len(returns) + 1), returns, label=label)
            bottom.semilogx(seconds, returns)
            reached = np.flatnonzero(returns >= target)
            outcome = (
                f"in {seconds[reached[0]]:.2f}" if len(reached) else f"not in {seconds[-1]:.2f}"
            )
            print(
                f"{name}, {label}: {target} {outcome} s; at the end {returns[-1]:.1f}", flush=True
            )
        for axes, unit in ((top, "steps"), (bottom, "CPU seconds")):
            axes.axhline(target, color="grey", linestyle=":")
            axes.set_xlabel(unit)
        top.set_title(name)
    figure.supylabel("median return")
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(Path(__file__).parents[2] / "docs/images/deep-rl.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--ppo-steps", type=int, default=400_000)
    parser.add_argument("--sac-steps", type=int, default=3 * STAGE_STEPS)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--rival-seeds", type=int, default=3)
    main(parser.parse_args())
