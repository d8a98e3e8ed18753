"""Training throughput on a GPU, beside a CUDA baseline and the host's cores.

Each case has its own process, so that a crash or a timeout costs one row, and so that its device
memory is released. The processes compile concurrently, and are then timed one at a time.
Without a GPU the same cases run on the CPU with a few seeds, which checks this script.
"""

import contextlib
import itertools
import json
import math
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxq

SEED_COUNTS = 1024, 8192, 65_536
CPU_SEED_COUNTS = (32,)  # Replaces SEED_COUNTS if there is no GPU.
TOTAL_TIMEOUT_SECONDS = 285.0
COMPILE_TIMEOUT_SECONDS = 150.0
RUN_TIMEOUT_SECONDS = 40.0
MAX_REPEAT_COUNT = 3
REPEAT_BUDGET_SECONDS = 2.0  # No repeat starts after this time.
FINAL_FRACTION = 0.1  # Of the episodes. Their mean return is compared, as in pointer_tree.cu.
MAX_Z_SCORE = 4.0
# The device memory allowed for a seed, in multiples of its state. XLA's programs need up to 1.15.
STATE_MEMORY_FACTOR = 1.3
BASELINE_SOURCE = Path(__file__).parents[1] / "pointer_tree.cu"


class Workload(NamedTuple):
    label: str
    agent_name: str
    agent_settings: dict[str, Any]
    problem_name: str
    episode_count: int
    seeds_per_core: int  # For the host: about a second of work.

    def make_agent_and_env(self) -> tuple[Any, Any]:
        agent = jaxq.agents.make(self.agent_name, **self.agent_settings)
        return agent, jaxq.envs.make(self.problem_name)


ADAQL = Workload("`adaql`", "adaql", {"bonus": 0.5}, "ambulance-uniform-0.25", 2000, 1024)
ZOOM = Workload("`auto` as `zoom`", "auto", {}, "ambulance-uniform-0.25", 2000, 256)
FOREST = Workload("`auto` as `forest`", "auto", {}, "pricing", 500, 32)


class Measurement(NamedTuple):
    seconds: float
    final_returns: np.ndarray  # [seeds]


Benchmark = Callable[[], Measurement]


class Case(NamedTuple):
    workload: Workload
    program_label: str
    compile_program: Callable[["Case", Path], Benchmark]  # The path is a temporary directory.
    seed_count: int


def measure_training(train: Callable[[], np.ndarray]) -> Measurement:
    durations: list[float] = []
    while len(durations) < MAX_REPEAT_COUNT and sum(durations) < REPEAT_BUDGET_SECONDS:
        start = time.perf_counter()
        final_returns = np.asarray(train(), np.float64)
        durations.append(time.perf_counter() - start)
    return Measurement(min(durations), final_returns)


def compile_host_run(case: Case, directory: Path) -> Benchmark:
    """`jaxq.run` on every core. Its seed ids differ from a batch's, for an independent sample."""
    agent, env = case.workload.make_agent_and_env()

    def train(seed_count: int) -> np.ndarray:
        runs = jaxq.run(
            agent,
            env,
            seeds=range(max(SEED_COUNTS), max(SEED_COUNTS) + seed_count),
            episodes=case.workload.episode_count,
            devices=jax.devices("cpu"),
            progress=False,
        )
        return runs.average_tail(FINAL_FRACTION)[0]

    train(1)  # On a CPU, every seed count uses the same program.
    return lambda: measure_training(lambda: train(case.seed_count))


def compile_batch(case: Case, directory: Path) -> Benchmark:
    """`jit(vmap(train))` on the default device, with all seeds in one batch."""
    agent, env = case.workload.make_agent_and_env()
    episode_count = case.workload.episode_count

    def train(seed: jax.Array) -> tuple[jax.Array, Any]:
        key = jax.random.key(seed)
        result = jaxq.train(agent, env, key, episodes=episode_count, batching="parallel")
        return result.returns[-round(FINAL_FRACTION * episode_count) :].mean(), result.status

    seeds = np.arange(case.seed_count, dtype=np.uint32)
    executable = jax.jit(jax.vmap(train)).lower(seeds).compile()

    def run_executable() -> np.ndarray:
        final_returns, status = jax.device_get(executable(seeds))
        status.check()
        return final_returns

    return lambda: measure_training(run_executable)


def compile_baseline(case: Case, directory: Path) -> Benchmark:
    """pointer_tree.cu, which times itself."""
    has_gpu = jax.default_backend() == "gpu"
    compiler = ["nvcc", "-arch=native"] if has_gpu else ["c++", "-x", "c++"]
    executable = directory / "pointer_tree"
    subprocess.run([*compiler, "-O3", BASELINE_SOURCE, "-o", executable], check=True)

    def run_executable() -> Measurement:
        command = [executable, str(case.seed_count), str(case.workload.episode_count)]
        output = json.loads(subprocess.check_output(command))
        return Measurement(output["seconds"], np.array(output["final_returns"]))

    return run_executable


def serve_case(case: Case, directory: Path, connection: Connection) -> None:
    """Send the compile time, wait for the parent's message, then send the `Measurement`."""
    os.setpgid(0, 0)  # So that `Worker.stop` also stops a compiler or the baseline.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    start = time.perf_counter()
    benchmark = case.compile_program(case, directory)
    connection.send(time.perf_counter() - start)
    connection.recv()
    connection.send(benchmark())


class Worker:
    """The process of one case. After a crash or a timeout, `failure` says which it was."""

    def __init__(self, case: Case) -> None:
        self.case, self.failure = case, ""
        self.directory = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")  # Neither JAX nor CUDA survives a fork.
        self.connection, child_connection = context.Pipe()
        arguments = case, Path(self.directory.name), child_connection
        self.process = context.Process(target=serve_case, args=arguments, daemon=True)
        self.process.start()
        child_connection.close()

    def receive_result(self, deadline: float) -> Any:
        try:
            if self.connection.poll(max(0, deadline - time.monotonic())):
                return self.connection.recv()
            self.failure = "timed out"
        except (EOFError, ConnectionError):
            self.failure = "failed"  # The process has printed its traceback.
        self.stop()
        return None

    def run_benchmark(self, deadline: float) -> Measurement | None:
        if self.failure:
            return None
        with contextlib.suppress(ConnectionError):  # `receive_result` reports a dead process.
            self.connection.send("start")
        measurement = self.receive_result(deadline)
        self.stop()
        return measurement

    def stop(self) -> None:
        if not self.connection.closed:
            with contextlib.suppress(ProcessLookupError):  # It has not created its group yet.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.directory.cleanup()


class Outcome(NamedTuple):
    case: Case
    compile_seconds: float | None
    measurement: Measurement | None
    failure: str


def run_cases(cases: list[Case], process_count: int) -> Iterator[Outcome]:
    """Yield each case's outcome in order, with at most `process_count` processes at a time."""
    total_deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS

    def get_deadline(timeout_seconds: float) -> float:
        return min(time.monotonic() + timeout_seconds, total_deadline)

    for group in itertools.batched(cases, process_count):
        with contextlib.ExitStack() as stack:
            workers = [Worker(case) for case in group]
            for worker in workers:
                stack.callback(worker.stop)
            deadline = get_deadline(COMPILE_TIMEOUT_SECONDS)
            compile_times = [worker.receive_result(deadline) for worker in workers]
            for worker, compile_seconds in zip(workers, compile_times, strict=True):
                measurement = worker.run_benchmark(get_deadline(RUN_TIMEOUT_SECONDS))
                yield Outcome(worker.case, compile_seconds, measurement, worker.failure)


def select_seed_counts(workload: Workload, device: Any) -> list[int]:
    """SEED_COUNTS, capped at the largest multiple of the smallest count that fits in memory."""
    if device.platform == "cpu":
        return list(CPU_SEED_COUNTS)
    agent, env = workload.make_agent_and_env()
    state = jax.eval_shape(lambda: agent.init(env.spec, episodes=workload.episode_count))
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    max_count = int(device.memory_stats()["bytes_limit"] / (STATE_MEMORY_FACTOR * state_bytes))
    if max_count > min(SEED_COUNTS):
        max_count -= max_count % min(SEED_COUNTS)
    return sorted({min(count, max_count) for count in SEED_COUNTS})


def list_cases(device: Any, core_count: int) -> Iterator[Case]:
    """Each workload's host case comes first, because the others are compared with it."""
    for workload in (ADAQL, ZOOM, FOREST):
        host_seed_count = core_count * workload.seeds_per_core
        yield Case(workload, f"`run`, {core_count} cores", compile_host_run, host_seed_count)
        seed_counts = select_seed_counts(workload, device)
        for count in seed_counts:
            yield Case(workload, f"`vmap(train)`, {device.device_kind}", compile_batch, count)
        for count in seed_counts if workload is ADAQL else ():
            yield Case(workload, f"Baseline, {device.device_kind}", compile_baseline, count)


def compute_z_score(sample: np.ndarray, reference: np.ndarray) -> float:
    """The distance between the means of two independent samples, in standard errors."""
    variance = sample.var(ddof=1) / len(sample) + reference.var(ddof=1) / len(reference)
    return float(abs(sample.mean() - reference.mean()) / math.sqrt(variance))


def format_rows(outcomes: Iterable[Outcome]) -> Iterator[dict[str, Any]]:
    """Yield a row for each outcome, then exit with an error if any failed or disagreed."""
    host_measurements: dict[str, Measurement] = {}
    errors = []
    for case, compile_seconds, measurement, failure in outcomes:
        workload = case.workload
        rate = speedup = final_return = z_score = ""
        if measurement:
            seconds, final_returns = measurement
            step_count = workload.episode_count * jaxq.envs.make(workload.problem_name).spec.horizon
            rate = case.seed_count * step_count / seconds / 1e6
            final_return = f"{final_returns.mean():.4g}"
            if case.compile_program is compile_host_run:
                host_measurements[workload.label] = measurement
            elif host := host_measurements.get(workload.label):
                speedup = (case.seed_count / seconds) / (len(host.final_returns) / host.seconds)
                z_score = compute_z_score(final_returns, host.final_returns)
                if not z_score <= MAX_Z_SCORE:  # This also catches NaN.
                    failure = f"has z = {z_score:.1f}, above the limit of {MAX_Z_SCORE}"
                z_score = f"{z_score:.1f}"
        if failure:
            errors.append(
                f"{workload.label}, {case.program_label}, {case.seed_count} seeds: {failure}"
            )
        yield {
            "Agent": workload.label,
            "Program": case.program_label,
            "Seeds": case.seed_count,
            "Compiling, s": "" if compile_seconds is None else round(compile_seconds),
            "Million steps a second": rate or failure,
            "Ratio to the host": speedup,
            "Final return": final_return,
            "z": z_score,
        }
    if errors:
        raise SystemExit("\n".join(errors))


def measure_gpu() -> Iterator[dict[str, Any]]:
    """Seeds as one batch on a GPU, beside the CUDA baseline and the host's cores."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    core_count = len(os.sched_getaffinity(0))
    cases = list(list_cases(jax.devices()[0], core_count))
    return format_rows(run_cases(cases, core_count))
