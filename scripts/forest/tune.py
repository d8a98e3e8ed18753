"""Search for the forest's constants: python -m scripts.forest.tune --minutes 60

This is simultaneous perturbation (SPSA). Each round takes one problem, perturbs every constant up
or down at random, and trains with that perturbation and its opposite on one seed. The constants
then move towards the better of the two. It prints their running mean, to paste into `Constants`.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import time

import jax
import numpy as np
from scipy.special import expit, logit

from jaxq.agents.forest import Constants, forest
from jaxq.envs.operations import TUNING
from scripts.forest.evaluate import FIRST_SEED
from scripts.forest.tasks import CONTROL, PRACTICE, train_and_score

FIXED = {"discount", "coarsest"}
FRACTIONS = {"cut_chance", "bulge", "fade_power", "trace", "duelling", "gap_widening", "noise_drop"}
PERTURBATIONS = {"finest": 0.08, "margin": 0.15, "rate": 0.15}  # In logarithms or log odds.
DEFAULT_PERTURBATION = 0.3
STEP_SIZE = 0.05  # In perturbations, for a typical difference between the two scores.
FORGETTING = 0.02  # Of the running mean, in each round.
NAMES = [field.name for field in dataclasses.fields(Constants) if field.name not in FIXED]
IS_FRACTION = np.isin(NAMES, list(FRACTIONS))


def decode_constants(point):
    values = np.where(IS_FRACTION, expit(point), np.exp(point))
    return Constants(**dict(zip(NAMES, values.tolist(), strict=True)))


def search_constants(problems, seconds, rng):
    start = np.array([getattr(Constants, name) for name in NAMES])
    point = mean = np.where(IS_FRACTION, logit(start.clip(max=0.999)), np.log(start))
    sizes = np.array([PERTURBATIONS.get(name, DEFAULT_PERTURBATION) for name in NAMES])
    run, differences = jax.jit(train_and_score, static_argnums=0), {name: [] for name in problems}
    end = time.monotonic() + seconds
    for name in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(problems)):
        perturbation, seed = sizes * rng.choice([-1, 1], len(NAMES)), rng.integers(FIRST_SEED)
        up, down = (
            run(name, forest(constants=decode_constants(point + x)), seed)
            for x in (perturbation, -perturbation)
        )
        # Scores have different units, so each difference is divided by that problem's median.
        differences[name].append(abs(float(up - down)))
        typical = np.median(differences[name]) + 1e-9
        point = point + STEP_SIZE * np.clip(float(up - down) / typical, -3, 3) * perturbation
        mean = mean + FORGETTING * (point - mean)
    return decode_constants(mean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--problems", nargs="+")
    arguments = parser.parse_args()
    control = list(CONTROL) if importlib.util.find_spec("gymnax") else []
    problems = arguments.problems or [*PRACTICE, *control, *map(str, TUNING)]
    constants = search_constants(problems, 60 * arguments.minutes, np.random.default_rng(0))
    for name in NAMES:
        print(f"{name}: float | Array = {getattr(constants, name):.2g}")
