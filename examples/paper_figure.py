"""The comparison in Sinclair, Banerjee and Yu (2019): adaptive cells against a uniform grid.

Half of the seeds choose each agent's bonus, and the figures show the other half.
"""

import jax

import jaxq

BONUSES = [0.01, 0.1, 0.5, 1.0]
study = jaxq.study(
    ["oil-laplace-10", "ambulance-beta-0.25"],
    [{"name": "adaql", "bonus": BONUSES}, {"name": "grid-ql", "bonus": BONUSES}],
    seeds=100,
    episodes=2000,
).tuned()
print(study.summary()[["problem", "agent", "bonus", "regret", "cells"]])
jaxq.report.learning(study).savefig("learning.pdf")

agent, env = jaxq.agents.make("adaql", bonus=0.5), jaxq.envs.make("ambulance-beta-0.25")
state = jaxq.train(agent, env, jax.random.key(0), episodes=2000).state
jaxq.report.partition(agent.cells(state)).savefig("partition.pdf")
