"""Compare frozen-q's methods: how fast they run and how well they learn.

With no options it compares the Q-network with the Q-table. Times are CPU seconds, and everything
that is timed is also scored. The baseline is the textbook loop: a Q-table as tutorials write it.

A function for --mine returns the array Q and the number of steps that it took. An Agent or a Table
starts at zero, and a Network at small random values, which can change a rule's score. For --peers
and --planning, first run `pip install ".[peers]"`.
"""

import argparse
import inspect
import json
import math
import multiprocessing
import os
import platform
import re
import runpy
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import metadata, util
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.vector.utils import CloudpickleWrapper
from numpy.typing import NDArray

import frozen_q as fq

Array = NDArray[Any]
Env = gym.Env[Any, Any]
Options = argparse.Namespace
Row = dict[str, Any]  # one row of the printed table
Rows = list[Row]
Function = Callable[[Env, int, int], tuple[Array, int]]  # (env, episodes, seed) -> (Q, steps)
Learner = Callable[..., fq.Run]  # (env, episodes, seeds, snapshot_interval=) -> a run of the seeds
Learners = dict[str, Learner]  # by name
Entry = tuple[Row, Learner]  # the labels of a row, and its learner
Entries = list[Entry]

MAX_IDENTITY_STATES = 100  # above this, `batch` skips the identity matrix, which is too slow
MIN_SECONDS = 0.05  # a faster call is repeated, so that the clock can measure it
REPEATS = 3
MAX_UNLIMITED_STEPS = 100_000  # as in `train`, the longest episode if there is no time limit
# A run of 0 episodes gives the shape of Q, and `simulated`.
get_untrained_run = lru_cache(1)(partial(fq.train, episodes=0))


class UsageError(Exception):
    """An invalid command line, which is reported in one line without a traceback."""


# ---- Learners ------------------------------------------------------------------------------------
#
# Everything that is timed or scored is a `Learner`, so ours and the user's are treated alike.


def train_method(method: Any, env: Env, episodes: int, seeds: range, **settings: Any) -> fq.Run:
    return fq.train_many(env, method, seeds=seeds, episodes=episodes, **settings)


def train_function(function: Function, env: Env, episodes: int, seeds: range, **_: Any) -> fq.Run:
    """Call a function for each seed. Its run has total `lengths`, and no returns or snapshots."""
    shape = get_untrained_run(env).Q.shape
    Q_by_seed, steps_by_seed = [], []
    for seed in seeds:
        match function(env, episodes, seed):
            case (Q, int() | np.integer() as steps) if (
                steps > 0 and np.shape(Q) == shape and np.isfinite(np.max(Q, 1)).all()
            ):
                Q_by_seed.append(np.array(Q, float))
                steps_by_seed.append([steps])
            case _:
                raise UsageError(f"--mine must return Q, shaped {shape} with no NaN, and its steps")
    return fq.make_run(env, Q_by_seed, lengths=steps_by_seed)


def train_wrapped(wrapper: Any, learner: Learner, env: Env, *args: Any, **options: Any) -> fq.Run:
    """Train under a wrapper. Any wrapper makes frozen-q step gymnasium, and not its simulator."""
    return learner(wrapper(env), *args, **options)


def load_definition(option: str, spec: str) -> Any:
    """The object that FILE.py:NAME refers to."""
    path, _, name = spec.rpartition(":")
    if not Path(path).is_file():
        raise UsageError(f"{option} takes FILE.py:NAME, and {path or name!r} is not such a file")
    sys.path.append(str(Path(path).resolve().parent))  # so that it can import modules beside it
    definitions = runpy.run_path(path)
    if name not in definitions:
        raise UsageError(f"{option}: {path} does not define {name!r}")
    return definitions[name]


@cache
def load_user_learner(spec: str) -> Any:
    learner = load_definition("--mine", spec)
    is_usable = issubclass(learner, fq.Agent) if isinstance(learner, type) else callable(learner)
    if not is_usable:
        raise UsageError(f"--mine: {spec} is not a frozen_q.Agent subclass or a function")
    return learner


def train_user_learner(spec: str, *args: Any, **options: Any) -> fq.Run:
    """The user's learner. It is loaded here, because it could not be pickled for a worker."""
    learner = load_user_learner(spec)
    train = train_method if isinstance(learner, type) else train_function
    return train(learner, *args, **options)


def make_user_entries(env: Env, specs: list[str]) -> Entries:
    """An entry for each --mine. Its label includes the file only if two have the same name."""
    names = [spec.rpartition(":")[2] for spec in specs]
    entries: Entries = []
    for spec, name in zip(specs, names, strict=True):
        method = f"your {name if names.count(name) == 1 else spec}"
        stepping = get_stepping(env) if isinstance(load_user_learner(spec), type) else "its own"
        entries.append(
            ({"method": method, "stepping": stepping}, partial(train_user_learner, spec))
        )
    return entries


def get_stepping(env: Env) -> str:
    """What frozen-q takes its steps on."""
    return "simulator" if get_untrained_run(env).simulated else "gymnasium"


def count_states(env: Env) -> int:
    return len(get_untrained_run(env).Q)


def is_small(env: Env) -> bool:
    """Whether training is as fast as on the 4x4 lake."""
    return get_untrained_run(env).simulated and count_states(env) <= 16


def make_method_entries(env: Env, method: str, with_identity: bool) -> Entries:
    """A method's entry. A one-hot network can have a second, which uses an identity matrix."""
    is_network = issubclass(fq.METHODS[method], fq.Network)
    labels = {"method": method, "stepping": get_stepping(env), "inputs": None}
    learner = partial(train_method, method)
    if not is_network:
        return [(labels, learner)]
    can_use_identity = count_states(env) <= MAX_IDENTITY_STATES
    if method == "batch" and can_use_identity:
        return [(labels | {"inputs": "identity"}, learner)]
    entries: Entries = [(labels | {"inputs": "one-hot"}, learner)]
    if with_identity and can_use_identity:
        identity_learner = partial(learner, features=np.identity(count_states(env)))
        entries.append((labels | {"inputs": "identity"}, identity_learner))
    return entries


class MatchedTable(fq.Table):
    """The Q-table with the default settings and the starting weights of `single`."""

    def __init__(self, n_states: int, n_actions: int, *, seed: int) -> None:
        network = fq.Single(n_states, n_actions, seed=seed)
        super().__init__(
            n_states,
            n_actions,
            seed=seed,
            weights=network.W,
            gamma=network.gamma,
            alpha=2 * network.lr,
            epsilon=compute_tutorial_epsilon,
        )


def compute_tutorial_epsilon(episode: int) -> float:
    """The default schedule of `single`."""
    return 1 / (10 + episode / 50)


def make_gymnasium_entry(entry: Entry) -> Entry:
    labels, learner = entry
    return labels | {"stepping": "gymnasium"}, partial(train_wrapped, gym.Wrapper, learner)


def run_textbook_loop(env: Env, episodes: int, seed: int) -> tuple[Array, int]:
    """The baseline: the `table` method as tutorials write it."""
    states, actions = fq.Numbering(env.observation_space), fq.Numbering(env.action_space)
    # Where the spaces are plain integers, a tutorial would spend no time converting them.
    is_plain = all(x.space == gym.spaces.Discrete(x.n) for x in (states, actions))
    number, element = (int, int) if is_plain else (states.number, actions.element)
    uses_masks = not isinstance(env.unwrapped, TaxiEnv)
    step_limit = sys.maxsize if env.has_wrapper_attr("_max_episode_steps") else MAX_UNLIMITED_STEPS
    np.random.seed(seed)
    Q = np.zeros((states.n, actions.n))
    steps = 0
    for i in range(episodes):
        observation, info = env.reset(seed=None if i else seed)
        state = number(observation)
        for _ in range(step_limit):
            if "action_mask" in info and uses_masks:
                Q[state, np.logical_not(actions.allowed(info["action_mask"]))] = -np.inf
            action: Any = np.argmax(Q[state] + np.random.randn(actions.n) / (i + 1))
            observation, reward, terminated, truncated, info = env.step(element(action))
            next_state = number(observation)
            target = reward + 0.95 * np.max(Q[next_state]) * (not terminated)
            Q[state, action] += 0.8 * (target - Q[state, action])
            state = next_state
            steps += 1
            if terminated or truncated:
                break
        else:
            suggestion = "set a time limit, with gym.wrappers.TimeLimit"
            raise UsageError(f"an episode reached {step_limit:,} steps: {suggestion}")
    return Q, steps


train_textbook: Learner = partial(train_function, run_textbook_loop)
TEXTBOOK: Entry = (
    {"method": "textbook loop", "stepping": "gymnasium", "inputs": None},
    train_textbook,
)

# ---- Timing and scoring --------------------------------------------------------------------------


def report_progress(items: Iterable[Any], total: int) -> Iterator[Any]:
    """Yield the items, and count them on stderr if that is a terminal."""
    for done, item in enumerate(items, 1):
        yield item
        if sys.stderr.isatty():
            print(f"{done} of {total}" if done < total else " " * 24, end="\r", file=sys.stderr)


def time_call(call: Any) -> tuple[Any, float]:
    """A call's result and its CPU seconds."""
    start_time = time.process_time()
    n_calls, seconds = 0, 0.0
    while seconds < MIN_SECONDS:
        result = call()
        n_calls += 1
        seconds = time.process_time() - start_time
    return result, seconds / n_calls


def compute_sample_size(training_episodes: int) -> int:
    """The episodes for one sampled score: half of those for training, and from 2 to 1,000."""
    return min(max(training_episodes // 2, 2), 1000)


def score_policies(env: Env, Q: Array, episodes: int) -> Array:
    """The scores and the sampling errors, [2,N], of the greedy policies of Q [N,S,A].

    Where scores are sampled, each policy runs for half of `episodes`, its share of the training. So
    scoring takes less time than training.
    """
    sample_size = compute_sample_size(episodes)
    return np.array(fq.evaluate(env, fq.make_run(env, Q), episodes=sample_size))


def compute_mean_sampling_error(sampling_errors: Array) -> float:
    """The standard error of a mean of independent samples, given the standard error of each."""
    return float(np.linalg.norm(sampling_errors)) / len(sampling_errors)


def summarise_scores(scores: Array, sampling_errors: Array) -> Row:
    """The mean score over seeds, and the margin of its 95% confidence interval."""
    n = len(scores)
    margin = None
    if n > 1:
        t = np.polyval([3, 2.6, 2.8, 2.37, 1.96], 1 / (n - 1))  # Student's t, to within 2%
        # The spread over seeds includes the sampling error, but a few seeds can agree by chance.
        sampling_margin = 1.96 * compute_mean_sampling_error(sampling_errors)
        margin = max(t * scores.std(ddof=1) / n**0.5, sampling_margin)
    return {"score": scores.mean(), "+-95%": margin}


def time_learners(
    env: Env, episodes: int, repeats: int, entries: Entries
) -> list[tuple[Row, Array]]:
    """Each entry's row of times, and the Q [N,S,A] that it learned. The first is the baseline.

    The entries take turns, with new seeds in each repeat. Each ratio is taken within one repeat, so
    that variation in the machine's speed mostly cancels.
    """
    seconds, steps = np.zeros((2, len(entries), repeats))
    learned_Q: list[list[Array]] = [[] for _ in entries]
    for repeat, i in report_progress(np.ndindex(repeats, len(entries)), seconds.size):
        labels, learner = entries[i]
        seed_count = labels.get("seeds", 1)
        seeds = range(repeat * seed_count, (repeat + 1) * seed_count)
        run, seconds[i, repeat] = time_call(partial(learner, env, episodes, seeds))
        steps[i, repeat] = run.lengths.sum()
        learned_Q[i].append(run.Q)
    microseconds = 1e6 * seconds / steps
    results = []
    for i, (labels, _) in enumerate(entries):
        lower_quartile, upper_quartile = np.percentile(microseconds[i], [25, 75])
        times = {
            "seconds": np.median(seconds[i]),
            "us/step": np.median(microseconds[i]),
            "spread": upper_quartile - lower_quartile if repeats > 1 else None,
            "ratio": np.median(microseconds[0] / microseconds[i]),
        }
        results.append((labels | times, np.concatenate(learned_Q[i])))
    return results


def benchmark_learners(env: Env, episodes: int, repeats: int, entries: Entries) -> Rows:
    """Time the entries, and score the runs that were timed."""
    results = time_learners(env, episodes, repeats, entries)
    return [row | summarise_scores(*score_policies(env, Q, episodes)) for row, Q in results]


def restore_default_sigint() -> None:
    """Make Ctrl-C end this process at once, without a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def call_in_worker(function: Any, get_env: Callable[[], Env], learner: Learner) -> Any:
    return function(get_env(), learner)


def map_learners(function: Callable[[Env, Learner], Any], env: Env, learners: Learners) -> Row:
    """`function(env, learner)` for each learner, by name, computed on all the cores."""
    if isinstance(env.unwrapped, gym.utils.EzPickle):
        # A worker would rebuild it from its constructor's arguments, and lose any later edit.
        results = report_progress(map(partial(function, env), learners.values()), len(learners))
        return dict(zip(learners, results, strict=True))
    get_env = CloudpickleWrapper(lambda: env)  # which can pickle a class from the user's file
    # Ctrl-C ends a forked worker silently. Other start methods print a warning about semaphores.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    worker_count = min(len(learners), os.cpu_count() or 1)
    with ProcessPoolExecutor(worker_count, context, restore_default_sigint) as pool:
        # The slowest learners tend to be listed last, so they are started first.
        results = pool.map(partial(call_in_worker, function, get_env), reversed(learners.values()))
        ordered_results = list(report_progress(results, len(learners)))[::-1]
    return dict(zip(learners, ordered_results, strict=True))


def resolve_seed_count(env: Env, args: Options, lake_default: int) -> int:
    """Set `args.seeds`, if it was not given, to a default that is smaller for slower problems."""
    large_default = 16 if get_untrained_run(env).simulated else 5
    default = lake_default if is_small(env) else large_default
    args.seeds = args.seeds or default  # the report shows it
    check_result_size(env, args, args.seeds)
    return int(args.seeds)


def count_repeats(env: Env, args: Options) -> int:
    """How many times each row is timed."""
    if args.mode in ("grid", "peers"):
        return int(args.seeds)
    return 5 if args.mode == "timing" and is_small(env) else REPEATS


def check_result_size(env: Env, args: Options, seed_count: int) -> None:
    """Apply the size limit of `train_many` before any work, with room for two snapshots."""
    element_count = seed_count * (5 * get_untrained_run(env).Q.size + 2 * max(args.episodes))
    if element_count > fq.MAX_NUMBERS:
        raise UsageError(
            f"--seeds and --episodes give {element_count:,} numbers, which exceeds the limit of "
            f"{fq.MAX_NUMBERS:,}"
        )


# ---- Modes that measure speed --------------------------------------------------------------------

DESCRIPTIONS = {
    "textbook loop": "Q-table, as tutorials write it",
    "table": "Q-table, with its own defaults",
    "matched table": "Q-table, with single's settings",
    "single": "network, one state a step",
    "batch": "network, all states a step",
    "sarsa": "network, on-policy target",
    "double": "two networks",
    "model": "network, targets from a model",
    "optimistic": "plans in a model, and explores",
}
SLOW_METHODS = "model", "optimistic"  # these gain little or nothing from training seeds together


def learn_values(episodes: int, seeds: range, env: Env, learner: Learner) -> Array:
    return learner(env, episodes, seeds).Q


def make_timing_entries(env: Env, args: Options) -> Entries:
    (table,) = make_method_entries(env, "table", with_identity=False)
    entries = [TEXTBOOK, table]
    if get_untrained_run(env).simulated:
        entries.append(make_gymnasium_entry(table))
    entries.append((table[0] | {"method": "matched table"}, partial(train_method, MatchedTable)))
    entries += make_method_entries(env, "single", with_identity=True)
    for method in dict.fromkeys(args.methods):
        if method not in ("table", "single"):
            entries += make_method_entries(env, method, with_identity=False)
    return entries + make_user_entries(env, args.mine)


def run_timing_benchmark(env: Env, args: Options) -> Rows:
    """How the Q-network compares with the Q-table"""
    # These rows are scored on their timed runs alone. The others train more seeds for their scores.
    few_seed_methods = ["textbook loop", *(() if args.seeds else SLOW_METHODS)]
    seed_count = resolve_seed_count(env, args, lake_default=30)
    episodes, repeats = args.episodes[0], count_repeats(env, args)
    entries = make_timing_entries(env, args)
    timed = time_learners(env, episodes, repeats, entries)

    # A method learns the same values on gymnasium and with an identity matrix, and batch learns
    # those of single. So one set of seeds scores them all.
    names = ["single" if labels["method"] == "batch" else labels["method"] for labels, _ in entries]
    Q_by_name: dict[str, Array] = {}
    learners: Learners = {}
    for name, (_, learner), (_, Q) in zip(names, entries, timed, strict=True):
        Q_by_name.setdefault(name, Q[:seed_count])
        if name not in few_seed_methods:
            learners.setdefault(name, learner)
    if seed_count > repeats:
        learn_more = partial(learn_values, episodes, range(repeats, seed_count))
        for name, Q in map_learners(learn_more, env, learners).items():
            Q_by_name[name] = np.concatenate([Q_by_name[name], Q])
    scores_by_name = {name: score_policies(env, Q, episodes) for name, Q in Q_by_name.items()}

    table_row, _ = timed[names.index("table")]
    rows = []
    for name, (row, _) in zip(names, timed, strict=True):
        description = DESCRIPTIONS.get(row["method"], "")
        if row["method"] == "single" and row["inputs"] == "identity":
            description = "single, with identity features"
        row |= {"what": description, "vs table": row["us/step"] / table_row["us/step"]}
        rows.append(row | summarise_scores(*scores_by_name[name]) | {"seeds": len(Q_by_name[name])})
    return rows


def format_timing_answer(rows: Rows) -> str:
    """One sentence that compares `single` with the matched table."""
    table, network = (
        next(row for row in rows if row["method"] == name) for name in ("matched table", "single")
    )
    network_time, table_time = network["us/step"], table["us/step"]
    speed = f"takes {network_time / table_time:.2f} times as long per step as the table"
    if abs(network_time - table_time) <= max(network["spread"], table["spread"]):
        speed = "is as fast as the table, within the timing noise"
    score = f"scores {network['score']:.3f} against {table['score']:.3f}"
    if network["score"] == table["score"]:
        score = f"has the same score, {network['score']:.3f}"
    return f"With equal settings, the network {speed}, and {score}."


def run_grid_benchmark(env: Env, args: Options) -> Rows:
    """Every method, on the simulator and on gymnasium, with and without an identity matrix"""
    entries: Entries = []
    for method in args.methods:
        entries += make_method_entries(env, method, with_identity=True)
    entries += make_user_entries(env, args.mine)
    entries += [
        make_gymnasium_entry(entry) for entry in entries if entry[0]["stepping"] == "simulator"
    ]
    return benchmark_learners(env, args.episodes[0], args.seeds, [TEXTBOOK, *entries])


CONFIGS: dict[Any, Row] = {
    (lr, gamma, epsilon): {"lr": lr, "gamma": gamma, "epsilon": epsilon}
    for lr, gamma, epsilon in product([0.05, 0.1, 0.2, 0.4], [0.9, 0.95, 0.99], [0.05, 0.1, 0.2])
}


def train_grid(is_one_call: bool, env: Env, episodes: int, seeds: range) -> fq.Run:
    """Train `single` with each of `CONFIGS`, and join the runs."""
    options: Row = {"seeds": seeds, "episodes": episodes}
    if is_one_call:
        runs = list(fq.train_configs(env, configs=CONFIGS, **options).values())
    else:
        runs = [fq.train_many(env, **options, **config) for config in CONFIGS.values()]
    Q = np.concatenate([run.Q for run in runs])
    return fq.make_run(env, Q, lengths=np.concatenate([run.lengths for run in runs]))


def run_many_benchmark(env: Env, args: Options) -> Rows:
    """Whole calls of train_many and train_configs, which train many seeds together"""
    check_result_size(env, args, args.seeds or 1024)
    fewer_seeds = {"model": 128, "optimistic": 8}  # these are too slow for 1,024
    entries = [TEXTBOOK]
    for method in args.methods:
        ((labels, learner),) = make_method_entries(env, method, with_identity=False)
        if method == "batch":  # `train_many` gives it the array code of single
            labels["inputs"] = "one-hot"
        entries.append((labels | {"seeds": args.seeds or fewer_seeds.get(method, 1024)}, learner))
    rows = benchmark_learners(env, args.episodes[0], REPEATS, entries)
    if "single" not in args.methods:
        return rows

    # The loop over train_many is slow, so the grid is timed once, at the size of a usual search.
    episodes = min(args.episodes[0], 500)
    labels = {
        "stepping": get_stepping(env),
        "seeds": min(args.seeds or 30, 30),
        "episodes": episodes,
    }
    grid_entries: Entries = [
        (labels | {"method": f"{len(CONFIGS)} calls of train_many"}, partial(train_grid, False)),
        (labels | {"method": f"train_configs, {len(CONFIGS)} configs"}, partial(train_grid, True)),
    ]
    for row in benchmark_learners(env, episodes, 1, grid_entries):
        textbook_ratio = rows[0]["us/step"] / row["us/step"]
        rows.append(row | {"ratio": textbook_ratio, "speed-up": row["ratio"]})
    return rows


def run_hand_written_steps(W: Array, X: Array | None, states: list[int]) -> None:
    """Epsilon-greedy Q-learning with no validation, masks or tie-breaking. Each reward is 1."""
    rng = np.random.default_rng(0)
    for s, s2 in pairwise(states):
        values, next_values = (W[s], W[s2]) if X is None else (X[s] @ W, X[s2] @ W)
        a = rng.integers(len(values)) if rng.random() < 0.1 else values.argmax()
        change = 0.2 * (1.0 + 0.99 * next_values.max() - values[a])
        if X is None:
            W[s, a] += change
        else:
            W[:, a] += change * X[s]


def run_core_steps(W: Array, X: Array | None, states: list[int]) -> None:
    """The same steps by frozen-q's core."""
    rng = np.random.default_rng(0)
    for s, s2 in pairwise(states):
        a = fq.select_action(W[s] if X is None else X[s] @ W, 0.1, rng)
        fq.single_update(W, s, a, 1.0, s2, False, features=X)


STEP_SHAPES = [(4, None), (100, None), (2000, None), (4, 50), (50, 2000)]  # actions and features


def run_steps_benchmark(env: Env, args: Options) -> Rows:
    """One step of select_action and single_update, beside one in hand-written NumPy"""
    rng = np.random.default_rng(0)
    state_count = 200
    states = rng.integers(state_count, size=1001).tolist()
    rows = []
    for action_count, feature_count in STEP_SHAPES:
        X = rng.random((state_count, feature_count)) / feature_count if feature_count else None
        W = rng.random((feature_count or state_count, action_count))
        calls = [partial(run, W, X, states) for run in (run_hand_written_steps, run_core_steps)]
        seconds = [[time_call(call)[1] for call in calls] for _ in range(args.seeds)]
        by_hand, by_core = 1e6 * np.median(seconds, axis=0) / (len(states) - 1)
        times = {"us by hand": by_hand, "us by core": by_core, "core / hand": by_core / by_hand}
        rows.append({"actions": action_count, "features": feature_count} | times)
    return rows


# ---- Peers: the job of `single`, written for other tools -----------------------------------------


def make_numba_peer(env: Env) -> Function:
    """The agent and the lake in one compiled loop."""
    import numba

    read = env.get_wrapper_attr
    P, limit = read("P"), read("_max_episode_steps")
    # [S,4,3,4]: three equally likely outcomes for each pair. A certain outcome is repeated.
    table = np.array([[(P[s][a] * 3)[:3] for a in range(4)] for s in P], float)
    starts = np.flatnonzero(read("initial_state_distrib"))

    def run_loop(episodes: int, seed: int) -> Any:
        np.random.seed(seed)
        Q = np.random.random((len(table), 4)) * 0.01
        steps = 0
        for i in range(episodes):
            s = np.random.choice(starts)
            epsilon = 1 / (10 + i / 50)
            for _ in range(limit):
                a = np.random.randint(4) if np.random.random() < epsilon else int(Q[s].argmax())
                _, next_state, reward, terminated = table[s, a, int(3 * np.random.random())]
                s2 = int(next_state)
                best = max(Q[s2, 0], Q[s2, 1], Q[s2, 2], Q[s2, 3])
                Q[s, a] += 0.2 * (reward + 0.99 * best * (1 - terminated) - Q[s, a])
                s = s2
                steps += 1
                if terminated:
                    break
        return Q, steps

    compiled = numba.njit(run_loop)
    return lambda _, episodes, seed: compiled(episodes, seed)


def run_peer_episodes(env: Env, episodes: int, seed: int, act: Any, learn: Any) -> int:
    """Step gymnasium with `act(state, epsilon)` and `learn(*transition)`, and count the steps."""
    np.random.seed(seed)
    steps = 0
    for i in range(episodes):
        state, _ = env.reset(seed=None if i else seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = int(act(state, compute_tutorial_epsilon(i)))
            next_state, reward, terminated, truncated, _ = env.step(action)
            learn(state, action, float(reward), next_state, terminated)
            state = next_state
            steps += 1
    return steps


def make_tensorflow_peer(env: Env) -> Function:
    """The one-row network with automatic gradients, as two traced graphs."""
    import tensorflow as tf

    S = count_states(env)
    W = tf.Variable(tf.zeros((S, 4)))

    def predict_values(state: Any) -> Any:
        return tf.one_hot([state], S) @ W

    def descend(state: Any, action: Any, reward: Any, next_state: Any, terminated: Any) -> None:
        target = reward + tf.where(
            terminated, 0.0, 0.99 * tf.reduce_max(predict_values(next_state))
        )
        with tf.GradientTape() as tape:
            loss = (target - predict_values(state)[0, action]) ** 2
        W.assign_sub(0.1 * tape.gradient(loss, W))

    integer_spec, float_spec, bool_spec = (
        tf.TensorSpec((), kind) for kind in ("int32", "float32", "bool")
    )
    forward = tf.function(predict_values, input_signature=[integer_spec])
    learn = tf.function(
        descend, input_signature=[integer_spec, integer_spec, float_spec, integer_spec, bool_spec]
    )

    def act(state: int, epsilon: float) -> Any:
        explore = np.random.random() < epsilon
        return np.random.randint(4) if explore else forward(state).numpy().argmax()

    def run_training(env: Env, episodes: int, seed: int) -> tuple[Array, int]:
        W.assign(fq.Single(S, 4, seed=seed).W.astype("float32"))
        steps = run_peer_episodes(env, episodes, seed, act, learn)
        return W.numpy(), steps

    return run_training


def make_table_rl_peer(env: Env) -> Function:
    """table-rl's Q-learner, with the step and the epsilon of `single`."""
    import table_rl

    def run_training(env: Env, episodes: int, seed: int) -> tuple[Array, int]:
        explorer = table_rl.explorers.ConstantEpsilonGreedy(0.1, 4)
        step = table_rl.step_size_schedulers.ConstantStepSize(0.2)
        agent = table_rl.learners.QLearning(count_states(env), 4, step, explorer, 0.99)

        def act(state: int, epsilon: float) -> Any:
            explorer.epsilon = epsilon
            return agent.act(state, True)

        def learn(s: int, a: int, reward: float, next_state: int, terminated: bool) -> None:
            agent.observe(next_state, reward, terminated, False, True)

        steps = run_peer_episodes(env, episodes, seed, act, learn)
        return agent.q, steps

    return run_training


PEERS = {  # how to build each, and its stepping and inputs
    "tensorflow": (make_tensorflow_peer, "gymnasium", "identity"),
    "table_rl": (make_table_rl_peer, "gymnasium", "one-hot"),
    "numba": (make_numba_peer, "simulator", "one-hot"),
}


def run_peers_benchmark(env: Env, args: Options) -> Rows:
    """The single method, and the same job in other tools, whose start-up is timed apart"""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    own_entries = make_method_entries(env, "single", with_identity=True)
    entries = [TEXTBOOK, *own_entries, *map(make_gymnasium_entry, own_entries)]
    for name in filter(util.find_spec, PEERS):
        build, stepping, inputs = PEERS[name]
        start_time = time.process_time()
        function = build(env)
        function(env, 1, 0)  # the first call compiles
        startup_seconds = time.process_time() - start_time
        method = f"{name} {metadata.version(name)}"
        labels = {
            "method": method,
            "stepping": stepping,
            "inputs": inputs,
            "start-up s": startup_seconds,
        }
        entries.append((labels, partial(train_function, function)))
    rows = benchmark_learners(env, args.episodes[0], args.seeds, entries)
    return rows + list_missing_tools(PEERS)


def list_missing_tools(tools: Iterable[str]) -> Rows:
    return [{"method": f"{tool}: not installed"} for tool in tools if not util.find_spec(tool)]


# ---- Planning ------------------------------------------------------------------------------------

Table = list[Any]  # P[s][a] lists (probability, next_state, reward, terminated)


def make_maze(side: int) -> Table:
    """Each step costs 1. Each cell but the last has one door, which leads right or down."""
    last = side * side - 1
    down, right = 1, 2
    doors = np.random.default_rng(0).choice([down, right], (side, side))
    doors[:, -1] = down
    doors[-1] = right
    P: Table = []
    for s, door in enumerate(doors.flat[:last]):
        P.append([[(1, s, -1, False)]] * 4)  # a wall
        P[s][door] = [(1, s + (side if door == down else 1), -1, False)]
    return [*P, [[(1, last, 0, False)]] * 4]


def make_queue(S: int) -> Table:
    """No step terminates. Each queued customer costs 0.1 a step, and faster service costs more."""
    P: Table = [[] for _ in range(S)]
    for s, (rate, cost) in product(range(S), [(0.2, 0), (0.4, 0.5), (0.6, 2)]):
        moves = (0.3, min(s + 1, S - 1)), (rate, max(s - 1, 0)), (0.7 - rate, s)
        P[s].append([(p, length, -s / 10 - cost, False) for p, length in moves])
    return P


def run_planner(model: fq.Model, method: Any) -> tuple[Array, int]:
    """The optimal values and the number of iterations, which is what every planner returns."""
    Q, _, residuals = fq.solve(model, method=method)
    return Q.max(1), len(residuals)


def make_quantecon_planners(P: Table, accuracy: float) -> dict[str, Any]:
    """QuantEcon's sparse solvers. They have no `terminated`, but a lake's last cells absorb."""
    from quantecon.markov import DiscreteDP
    from scipy.sparse import csr_matrix

    S, A = len(P), len(P[0])
    outcomes = [(A * s + a, *outcome) for s, a in np.ndindex(S, A) for outcome in P[s][a]]
    pair, p, next_state, reward, _ = map(np.array, zip(*outcomes, strict=True))
    matrix = csr_matrix((p, (pair, next_state)), (A * S, S), float)
    problem = DiscreteDP(np.bincount(pair, p * reward), matrix, 0.99, *np.divmod(range(A * S), A))

    def run_quantecon(method: str, limit: int) -> Any:
        result = problem.solve(f"{method}_iteration", epsilon=accuracy, max_iter=limit)
        return result.v, result.num_iter

    planners = {}
    limits = {"value": 100_000, "policy": 250, "modified_policy": 10_000}  # ties can make it cycle
    for method, limit in limits.items():
        run_quantecon(method, 1)  # the first call compiles
        name = f"quantecon {metadata.version('quantecon')}, {method}"
        planners[name] = partial(run_quantecon, method, limit)
    return planners


def benchmark_planners(problem: str, P: Table, repeats: int) -> Iterator[Row]:
    model = fq.Model.from_env(fq.mdp(P))
    methods = {"default": None, "value iteration": "value", "policy iteration": "policy"}
    planners = {name: partial(run_planner, model, method) for name, method in methods.items()}
    exact_V = model.value(fq.solve(model).policy)
    scale = np.where(exact_V == 0, math.inf, abs(exact_V))  # errors are relative to each value
    if util.find_spec("quantecon"):  # its tolerance is absolute, so ask for the digits ours gives
        planners |= make_quantecon_planners(P, np.clip(1e-6 * scale.min(), 1e-14, 1))
    seconds = {}
    for name, planner in planners.items():
        results, times = zip(*(time_call(planner) for _ in range(repeats)), strict=True)
        V, iterations = results[0]
        seconds[name] = np.median(times)
        yield {
            "problem": problem,
            "method": name,
            "iterations": int(iterations),
            "ms": 1e3 * seconds[name],
            "times default": seconds[name] / seconds["default"],
            "error": np.max(abs(V - exact_V) / scale),
        }


def run_planning_benchmark(env: Env, args: Options) -> Rows:
    """The planners at gamma 0.99, on the lake, and on a maze and a queue of the same size"""
    P = env.get_wrapper_attr("P")
    problems = {
        "lake": P,
        "maze": make_maze(max(2, math.isqrt(len(P)))),
        "queue": make_queue(len(P)),
    }
    rows: Rows = []
    for name in report_progress(problems, 3):
        rows += benchmark_planners(name, problems[name], args.seeds)
    return rows + list_missing_tools(["quantecon"])


# ---- Modes that measure learning -----------------------------------------------------------------


class Progress(NamedTuple):
    """What a learner had achieved at each stage of training. The keys are numbers of episodes."""

    scores: dict[int, Array]  # the results of `score_policies`
    costs: dict[int, Row]  # the steps and the training reward, at each of --episodes
    run: fq.Run | None  # the longest run, if it is to be plotted


def select_snapshot_interval(env: Env, args: Options) -> int | None:
    """An interval that gives as many snapshots as are fast to score exactly, and fit in memory."""
    blank_run, episodes = get_untrained_run(env), max(args.episodes)
    if not blank_run.simulated:
        return None
    spare_elements = fq.MAX_NUMBERS // args.seeds - 2 * episodes
    count = min(200 if is_small(env) else 40, spare_elements // (4 * blank_run.Q.size))
    return math.ceil(int(episodes) / max(count, 1))


def measure_progress(args: Options, interval: int | None, env: Env, learner: Learner) -> Progress:
    """Train once with snapshots. A number of --episodes that has none needs a run of its own."""
    longest, seeds = max(args.episodes), range(args.seeds)
    run = learner(env, longest, seeds, snapshot_interval=interval)
    has_history = run.returns.size > 0  # a user's function reports only its final Q and its steps
    Q_by_episodes = {longest: run.Q}
    if interval is not None:
        Q_by_episodes |= {k * interval: Q for k, Q in enumerate(run.snapshots.swapaxes(0, 1))}
    costs = {}
    for episodes in args.episodes:
        shorter_run = run
        if episodes not in Q_by_episodes:
            shorter_run = learner(env, episodes, seeds)
            Q_by_episodes[episodes] = shorter_run.Q
        costs[episodes] = {
            "steps": round(shorter_run.lengths[:, :episodes].sum() / args.seeds),
            "training reward": run.returns[:, :episodes].mean() if has_history else None,
        }

    stage_count = len(Q_by_episodes)
    stacked_Q = np.concatenate(list(Q_by_episodes.values()))
    stacked_scores = score_policies(env, stacked_Q, longest // stage_count)
    scores = dict(zip(Q_by_episodes, np.split(stacked_scores, stage_count, axis=1), strict=True))
    return Progress(scores, costs, run if args.plot and has_history else None)


def find_episodes_to_target(scores_by_episodes: dict[int, Array], target: float) -> int | None:
    """The first stage from which the mean score stays on target, or None if the last one misses."""
    first_stage = None
    for episodes in sorted(scores_by_episodes, reverse=True):
        scores, _ = scores_by_episodes[episodes]
        if scores.mean() < target:
            break
        first_stage = episodes
    return first_stage


def time_ordinary_run(env: Env, learner: Learner, episodes: int) -> float:
    """The median CPU seconds of a run of one seed, with no snapshots and no scoring."""
    calls = (partial(learner, env, episodes, range(seed, seed + 1)) for seed in range(REPEATS))
    return float(np.median([time_call(call)[1] for call in calls]))


def compare_learners(env: Env, args: Options, learners: Learners) -> Rows:
    """Score each learner after each number of episodes, beside the planner if there is one."""
    resolve_seed_count(env, args, lake_default=80)
    measure = partial(measure_progress, args, select_snapshot_interval(env, args))
    progress_by_name: dict[str, Progress] = map_learners(measure, env, learners)
    reference_rows = []
    target = None
    if get_untrained_run(env).simulated:  # sampled scores are too noisy to compare with a target
        planner_score = fq.evaluate(env, fq.solve(env)).mean
        target = planner_score - 0.05 * abs(planner_score)
        reference_rows.append({"method": "planner", "score": planner_score})
        reference_rows.append({"method": "ceiling", "score": fq.ceiling(env)})
    else:
        with suppress(ValueError):  # the planner needs a table P
            sample_size = compute_sample_size(max(args.episodes) * args.seeds)
            mean, stderr = fq.evaluate(env, fq.solve(env), episodes=sample_size)
            reference_rows.append({"method": "planner", "score": mean, "+-95%": 1.96 * stderr})

    rows = []
    for name, progress in progress_by_name.items():
        target_columns: Row = {}
        if target is not None:
            reached = find_episodes_to_target(progress.scores, target)
            seconds = None if reached is None else time_ordinary_run(env, learners[name], reached)
            target_columns = {"episodes to target": reached, "seconds to target": seconds}
        for episodes in args.episodes:
            scores, errors = progress.scores[episodes]
            row = {"method": name, "episodes": episodes} | progress.costs[episodes]
            row |= summarise_scores(scores, errors)
            if target is not None:
                row["solved"] = np.mean(scores >= target)
            rows.append(row | target_columns)
    if args.plot:
        runs = {name: progress.run for name, progress in progress_by_name.items() if progress.run}
        save_plot(env, runs, args.plot)
    return rows + reference_rows


def save_plot(env: Env, runs: dict[str, Any], path: str) -> None:
    """Draw the scores where they are exact, or else the training returns."""
    panels = ["return"]
    if get_untrained_run(env).simulated:
        runs = runs | {"planner": fq.solve(env)}
        panels = ["score", "map"] if isinstance(env.unwrapped, FrozenLakeEnv) else ["score"]
    figure = fq.plot(env, runs, panels=panels)
    target_path = Path(path).resolve()
    try:  # an existing file is replaced only when the new one is complete
        with tempfile.TemporaryDirectory(dir=target_path.parent) as directory:
            temporary_path = Path(directory, Path(path).name)
            figure.savefig(temporary_path, dpi=100)
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror or error}") from None


def format_learning_answer(rows: Rows) -> str:
    """The first method to reach the target, or why there is no useful target."""
    if "episodes to target" not in rows[0]:
        return (
            "There is no target, because the scores are sampled. For exact scores and a target, "
            "write the problem as frozen_q.mdp(P, ...)."
        )
    return f"{format_planner_caveat(rows)} {format_first_to_target(rows)}".strip()


def format_planner_caveat(rows: Rows) -> str:
    """A warning if the planner is over 10% below the ceiling. On the 8x8 lake it is 5.5% below."""
    scores = {row["method"]: row["score"] for row in rows}
    planner, ceiling = scores.get("planner", 0), scores.get("ceiling", 0)
    if math.isclose(planner, ceiling, rel_tol=0.1, abs_tol=1e-12):
        return ""
    return (
        f"The planner scores {planner:.3g}, far below the ceiling of {ceiling:.3g}, because it "
        "discounts rewards and ignores the time limit. So a poor policy can reach the target: "
        "compare the scores too."
    )


def format_first_to_target(rows: Rows) -> str:
    reached = [row for row in rows if row.get("episodes to target") is not None]
    if not reached:
        return "No method reaches the target: try more --episodes."
    first = min(reached, key=lambda row: row["episodes to target"])
    fastest = min(reached, key=lambda row: row["seconds to target"])
    return (
        f"{first['method']} reaches the target in the fewest episodes "
        f"({first['episodes to target']:,}), and {fastest['method']} in the least time "
        f"({fastest['seconds to target']:.3f} s)."
    )


def compute_decaying_alpha(initial_alpha: float, halving_episode: int, episode: int) -> float:
    return initial_alpha / (1 + episode / halving_episode)


def make_tuned_table(env: Env) -> Learner:
    """The best Q-table that a grid search found for the 4x4 lake, or for the 8x8 on a larger one.

    It explores only through its high starting values, which suit a lake's reward of 1. The searches
    varied those values, epsilon, gamma and alpha's schedule, and confirmed the best on new seeds.
    """
    if count_states(env) <= 16:
        initial_value, gamma, alpha = 0.7, 0.99, partial(compute_decaying_alpha, 0.85, 40)
    else:
        initial_value, gamma, alpha = 1.0, 0.997, partial(compute_decaying_alpha, 0.8, 300)
    weights = np.full(get_untrained_run(env).Q.shape, initial_value)
    return partial(train_method, "table", weights=weights, epsilon=0, gamma=gamma, alpha=alpha)


def run_learning_benchmark(env: Env, args: Options) -> Rows:
    """Which method reaches a good policy first"""
    learners: Learners = {}
    for method in args.methods:
        learners[method] = partial(train_method, method)
        if method == "table" and isinstance(env.unwrapped, FrozenLakeEnv):
            learners["tuned table"] = make_tuned_table(env)
    learners |= {labels["method"]: learner for labels, learner in make_user_entries(env, args.mine)}
    return compare_learners(env, args, learners)


class NeverTerminates(gym.Wrapper[Any, Any, Any, Any]):
    """Reports each ending as a time limit, so that the learner bootstraps from holes and goals."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, False, terminated or truncated, info


def compute_softmax_target(model: fq.Model, Q: Array) -> Any:
    weights = np.exp(model.target(Q))
    return weights / weights.sum(1, keepdims=True)


class ModelFromRandomWeights(fq.ModelBased):
    """The `model` method, starting from the weights that `single` would have."""

    def __init__(self, n_states: int, n_actions: int, *, seed: int) -> None:
        weights = fq.Single(n_states, n_actions, seed=seed).W
        super().__init__(n_states, n_actions, seed=seed, weights=weights)


def run_ablation_benchmark(env: Env, args: Options) -> Rows:
    """One change to single or model at a time, scored as in --learning"""
    single, model = partial(train_method, "single"), partial(train_method, "model")
    learners: Learners = {
        "single": single,
        "single, bootstraps from terminals": partial(train_wrapped, NeverTerminates, single),
        "single, replay=4": partial(single, replay=4),
        "single, replay=16": partial(single, replay=16),
        "single, freeze=100": partial(single, freeze=100),
        "model": model,
        "model, random start": partial(train_method, ModelFromRandomWeights),
        # The blog's recursive target. It did not converge there because six rounds are too few.
        "model, sweeps=6": partial(model, sweeps=6),
        "model, softmax target": partial(model, target=compute_softmax_target),
    }
    chosen = {name: learners[name] for name in learners if name.split(",")[0] in args.methods}
    if not chosen:
        raise UsageError("--ablations changes single and model: name one in --methods")
    return compare_learners(env, args, chosen)


# ---- Command line --------------------------------------------------------------------------------


class Mode(NamedTuple):
    measure: Callable[[Env, Options], Rows]
    accepts: str  # which of --methods, --mine and --env it takes
    defaults: dict[str, Any]
    format_answer: Callable[[Rows], str] | None = None


# batch learns exactly what single does, so it is left out where only learning is measured.
SCORED_METHODS = ["single", "table", "sarsa", "double", "model", "optimistic"]
TIMED_METHODS = ["table", "single", "batch", "model", "optimistic"]
LEARNING_DEFAULTS = {"episodes": [100, 500, 2000], "methods": SCORED_METHODS}
MODES = {
    "timing": Mode(
        run_timing_benchmark,
        "methods mine env",
        {"episodes": [400], "methods": TIMED_METHODS},
        format_timing_answer,
    ),
    "grid": Mode(run_grid_benchmark, "methods mine env", {"episodes": [500], "seeds": REPEATS}),
    "many": Mode(run_many_benchmark, "methods", {"episodes": [2000]}),
    "steps": Mode(run_steps_benchmark, "", {"episodes": [1], "seeds": 9}),
    "peers": Mode(run_peers_benchmark, "", {"episodes": [200], "seeds": REPEATS}),
    "planning": Mode(run_planning_benchmark, "", {"episodes": [1], "seeds": REPEATS, "map": "30"}),
    "learning": Mode(
        run_learning_benchmark, "methods mine env", LEARNING_DEFAULTS, format_learning_answer
    ),
    "ablations": Mode(run_ablation_benchmark, "methods", {"episodes": [500], "seeds": 64}),
    "plot": Mode(
        run_learning_benchmark,
        "methods mine env",
        LEARNING_DEFAULTS | {"episodes": [1000]},
        format_learning_answer,
    ),
}
TIMING_COLUMNS = [
    "method", "what", "stepping", "seconds", "us/step", "spread", "score", "+-95%", "seeds",
]  # fmt: skip
TARGET_COLUMNS = "episodes to target", "seconds to target"

NUMBER_FORMATS = {
    "score": ".3f",
    "+-95%": ".3f",
    "seconds": ".3f",
    "us/step": ".3f",
    "spread": ".3f",
    "seconds to target": ".3f",
    "error": ".0e",
}
HEADINGS = {"what": "what it is", "stepping": "backend", "spread": "us IQR", "ratio": "speed"}
LEGENDS = {
    "what": "table and single use the same rule, but different defaults. Compare single with the\n"
    "  matched table, which has its step size, discount, exploration and starting weights.\n"
    "  single skips the product X W unless it has features. The textbook loop is table's\n"
    "  algorithm, so their scores differ only by their seeds: compare the margins.",
    "stepping": "backend: what the row steps on. The simulator samples from the transition table,\n"
    "  and is faster than gymnasium. Compare times only between rows with the same backend.",
    "seconds": "seconds: the CPU time of one whole call. Some runs take more steps than others.",
    "us/step": "us/step: CPU microseconds per step, as the median of {repeats} timed calls.",
    "spread": "us IQR: the interquartile range of those times, which shows the timing noise.",
    "ratio": "speed: steps per second, as a multiple of the textbook loop's.",
    "speed-up": "speed-up: the same, as a multiple of the calls of train_many. Each is timed once.",
    "score": "score: the greedy policy's expected return, {scoring}. It is the mean over\n"
    "  seeds, with its 95% margin. On a lake, it is the probability of reaching the goal.",
    "solved": "solved: the fraction of seeds within 5% of the planner.",
    "episodes to target": "episodes to target: the first snapshot from which the mean score stays\n"
    "  within 5% of the planner's. Snapshots are {interval} episodes apart, but a function from\n"
    "  --mine is scored only at --episodes. A method that ends below the target shows never.",
    "seconds to target": "seconds to target: one run's CPU time up to that point, without scoring.",
}


def get_system_info() -> Row:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "frozen-q": fq.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "gymnasium": gym.__version__,
        "CPU": model[1] if model else platform.processor() or platform.machine(),
    }


def format_cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return format(value, NUMBER_FORMATS.get(column, ".2f"))
    return "" if value is None else str(value)


def format_table(rows: Rows, columns: list[str]) -> str:
    padded_columns = []
    for column in columns:
        cells = [HEADINGS.get(column, column), *(format_cell(column, r.get(column)) for r in rows)]
        pad = str.ljust if column in ("problem", "method", "what") else str.rjust
        width = max(map(len, cells))
        padded_columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True))


def show_targets_once(rows: Rows) -> Rows:
    """The rows for printing, with a method's target columns only on the first of its rows."""
    shown_rows = []
    for _, method_rows in groupby(rows, key=lambda row: row.get("method")):
        first_row, *other_rows = method_rows
        missed = {name: "never" for name in TARGET_COLUMNS if first_row.get(name, 0) is None}
        shown_rows.append(first_row | missed)
        shown_rows += [row | dict.fromkeys(TARGET_COLUMNS) for row in other_rows]
    return shown_rows


def format_report(env: Env, args: Options, rows: Rows) -> str:
    """The rows and how they were measured, as text or as JSON."""
    mode = MODES[args.mode]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    problem = {"env": args.env} if args.env else {"map": args.map, "slippery": not args.no_slip}
    setup = {"mode": args.mode, **problem, "episodes": args.episodes, "seeds": args.seeds}
    is_exact = get_untrained_run(env).simulated
    answer = mode.format_answer(rows) if mode.format_answer else None
    if args.json:
        full_rows = [dict.fromkeys(columns) | row for row in rows]
        results = {"exact": is_exact, "rows": full_rows, "answer": answer}
        return json.dumps({"machine": get_system_info(), **setup, **results})

    title = str(mode.measure.__doc__)
    if args.mode == "timing":
        columns = TIMING_COLUMNS
        title += f", after {args.episodes[0]:,} episodes"
        if is_exact:
            title += f" (the best possible score is {fq.ceiling(env):.3f})"
    if args.mode == "steps":  # which uses no environment
        setup = {"mode": args.mode, "repeats": args.seeds}
    if "seeds" in columns:  # each row gives its own count
        del setup["seeds"]
    details = {
        "scoring": "computed exactly" if is_exact else "sampled",
        "repeats": count_repeats(env, args),
        "interval": select_snapshot_interval(env, args) if TARGET_COLUMNS[0] in columns else None,
    }
    notes = [LEGENDS[column].format(**details) for column in columns if column in LEGENDS]
    for facts in setup, get_system_info():
        notes.append(", ".join(f"{name} {value}" for name, value in facts.items()))
    table = format_table(show_targets_once(rows), columns)
    return "\n\n".join(filter(None, [title, table, answer, "\n".join(notes)]))


def parse_count(text: str) -> int:
    """A number of episodes or seeds."""
    if not 1 <= int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError("must be from 1 to 1,000,000")
    return int(text)


def parse_args(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser("bench.py", usage=argparse.SUPPRESS, description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    for name in "grid", "many", "steps", "peers", "planning", "learning", "ablations":
        text = MODES[name].measure.__doc__
        modes.add_argument(f"--{name}", action="store_const", const=name, dest="mode", help=text)
    modes.add_argument("--plot", metavar="FILE", help="As --learning, and draw the scores")
    add = parser.add_argument
    mine = "also run your Agent subclass, or your function (env, episodes, seed) -> (Q, steps)"
    add("--mine", action="append", default=[], metavar="FILE.py:NAME", help=mine + "; may repeat")
    env_help = "a finite gymnasium environment: an id such as Taxi, or FILE.py:NAME, where NAME is"
    add(
        "--env", metavar="ID", help=env_help + " a class, a function that makes one, or an instance"
    )
    add("--map", metavar="MAP", help="4x4, 8x8, rows, a file, or a random map's side, 2 to 999")
    add("--no-slip", action="store_true", help="make the moves deterministic")
    add("--methods", nargs="+", choices=fq.METHODS, metavar="M", help=", ".join(fq.METHODS))
    add(
        "--seeds",
        type=parse_count,
        metavar="N",
        help="how many; with --grid, --steps or --peers, one a repeat",
    )
    add("--episodes", type=parse_count, nargs="+", metavar="N", help="several only when scoring")
    add("--json", action="store_true", help="print one JSON object")

    # The defaults depend on the mode, so parse once to find it and check what was typed.
    given_args = parser.parse_args(argv)
    name = given_args.mode or ("timing" if given_args.plot is None else "plot")
    for option in "methods", "mine", "env":
        if getattr(given_args, option) and option not in MODES[name].accepts:
            parser.error(f"--{name} does not take --{option}")
    if given_args.env and (given_args.map is not None or given_args.no_slip):
        parser.error("--map and --no-slip go with a lake, not with --env")
    parser.set_defaults(mode=name, map="4x4", methods=list(fq.METHODS))
    parser.set_defaults(**MODES[name].defaults)
    args = parser.parse_args(argv)

    if len(args.episodes) > 1 and name not in ("learning", "ablations", "plot"):
        parser.error("--episodes takes one number when timing")
    return args


def load_user_env(spec: str) -> Env:
    definition = load_definition("--env", spec)
    env = definition() if callable(definition) else definition
    if not isinstance(env, gym.Env):
        raise UsageError(f"--env: {spec} is not a gymnasium.Env, and does not make one")
    return env


def make_env(args: Options) -> Env:
    """The environment, checked before any work starts."""
    warnings.filterwarnings("ignore", ".*latest versioned environment")
    is_side = re.fullmatch(r"[2-9]|[1-9]\d\d?", args.map)
    rows = generate_random_map(int(args.map), 0.9, seed=1) if is_side else args.map
    # This is outside the `try`, so that an error in the user's file keeps its traceback.
    env = load_user_env(args.env) if re.search(r"\.py(:|$)", args.env or "") else None
    try:
        if env is None:
            env = gym.make(args.env) if args.env else fq.lake(rows, slippery=not args.no_slip)
        get_untrained_run(env)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        raise UsageError(error) from None
    if not get_untrained_run(env).simulated:
        check_episode_ends(env)
    return env


def check_episode_ends(env: Env) -> None:
    """Train for one episode, so that `train` rejects an environment that never ends one."""
    try:
        fq.train(env, episodes=1)
    except ValueError as error:
        last_frame = traceback.extract_tb(error.__traceback__)[-1]
        if last_frame.filename != inspect.getfile(fq):
            raise  # an error in the user's code keeps its traceback
        raise UsageError(error) from None


def check_plot_path(path: Path) -> None:
    if not util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: run `pip install matplotlib`")
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: the name must end in .png, .jpg, .svg or .pdf")
    try:
        is_new = not path.exists()
        path.open("ab").close()  # which leaves an existing file unchanged
        if is_new:
            path.unlink()
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}") from None


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    try:
        if args.plot is not None:
            check_plot_path(Path(args.plot))
        env = make_env(args)
        rows = MODES[args.mode].measure(env, args)
        print(format_report(env, args, rows), flush=True)
    except BrokenPipeError:
        os._exit(141)  # an ordinary exit would try to flush again
    except UsageError as error:
        print(f"bench.py: error: {error}", file=sys.stderr)
        sys.exit(2)
    return 0


if __name__ == "__main__":
    restore_default_sigint()
    sys.exit(main())
