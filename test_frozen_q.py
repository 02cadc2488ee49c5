"""Tests, in the order of frozen_q.py's parts, followed by those of the README and bench.py.

Each is named test_<function or class>_<behaviour>, so `pytest -k solve` runs the tests of `solve`.
"""

import builtins
import collections
import copy
import dataclasses
import errno
import functools
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import pydoc
import re
import shlex
import signal
import subprocess
import symtable
import sys
import threading
import traceback
import tracemalloc
import types
import typing
import warnings
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import bench
import frozen_q as fq

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
pyplot.switch_backend("agg")
cases = pytest.mark.parametrize

HERE = Path(__file__).parent
LAKE = "FrozenLake-v1"
TAXI, CLIFF = (
    max(name for name in gym.registry if name.startswith(f"{stem}-"))
    for stem in ("Taxi", "CliffWalking")
)
ROWS = ["SFFF", "FHFH", "FFFH", "HFFG"]
BEST_POLICY = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
BIAS = np.c_[np.identity(16), np.ones(16)]
ZEROS = np.zeros((16, 4))
rngs = st.integers(0, 2**32).map(np.random.default_rng)


# ---- Helpers that several sections use -----------------------------------------------------------


@st.composite
def draw_lakes(draw):
    height, width = draw(st.integers(1, 4)), draw(st.integers(2, 4))
    rng = draw(rngs)
    cells = rng.choice(list("FFFFHS"), height * width)
    cells[rng.choice(len(cells), 2, replace=False)] = "S", "G"
    return fq.lake(cells.reshape(height, width), slippery=draw(st.booleans()), max_steps=30)


def make_lake_with_rewards(rewards, rows="4x4", **options):
    """A lake with these rewards for (goal, hole, ice), on any version of gymnasium."""
    env = fq.lake(rows, **options)
    letters = env.unwrapped.desc.astype(str).ravel()
    reward_by_letter = dict(zip("GHFS", (*rewards, rewards[2]), strict=True))
    for s, moves in env.unwrapped.P.items():
        for a, outcomes in moves.items():
            if letters[s] not in "GH":
                moves[a] = [
                    (p, s2, reward_by_letter[letters[s2]], end) for p, s2, _, end in outcomes
                ]
    return env


def make_random_model(rng):
    S, A = rng.integers(1, 6, 2)
    model, log = fq.Model(S, A), []
    for _ in range(rng.integers(0, 60)):
        log.append((*rng.integers([S, A]), rng.normal(), rng.integers(S), rng.random() < 0.3))
        model.add(*log[-1])
    return model, log


def assert_same_run(one, other, row=...):
    for name in "Q", "W", "policy", "returns", "lengths", "snapshots":
        assert_array_equal(getattr(one, name), getattr(other, name)[row], name)


def compute_scores(env, method, seeds, episodes, **options):
    runs = fq.train_many(env, method, seeds=range(seeds), episodes=episodes, **options)
    return fq.evaluate(env, runs.policy).mean


def compute_planner_score(env):
    return fq.evaluate(env, fq.solve(env).policy).mean


class TableEnv(gym.Env):
    """A user's own environment, which follows a table and raises on an action that it lacks."""

    def __init__(self, P, n_actions=None):
        self.P = P
        self.observation_space = spaces.Discrete(len(P))
        self.action_space = spaces.Discrete(n_actions or len(P[0]))

    def build_info(self):
        offered = [a in self.P[self.s] for a in range(self.action_space.n)]
        return {"action_mask": np.array(offered, np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s = 0
        return self.s, self.build_info()

    def step(self, action):
        outcomes = self.P[self.s][action]
        i = self.np_random.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
        _, self.s, reward, terminated = outcomes[i]
        return self.s, reward, terminated, False, self.build_info()


class RandomStepTable(fq.Agent):
    def learn(self, state, action, reward, next_state, terminated):
        target = fq.td_target(reward, self.Q[next_state], terminated, self.gamma)
        self.Q[state, action] += self.rng.uniform(0.1, 0.3) * (target - self.Q[state, action])


AGENTS = [*fq.METHODS.values(), RandomStepTable]


TEXT = "\n".join(ROWS)


class EchoEnv(gym.Env):
    """One step per episode, whose reward is 1 if the action equals the observation."""

    closed = False

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        flat_action, flat_observation = (
            spaces.flatten(self.action_space, x) for x in (action, self.observation)
        )
        return (
            self.observation,
            np.float32((flat_action == flat_observation).all()),
            np.True_,
            False,
            {},
        )

    def close(self):
        self.closed = True


def make_edited_lake():
    """Repeated successors, and an outcome that never happens."""
    env = fq.lake("SFG")
    outcomes = [(0.0, 2, 7, True), (0.33, 2, 1, True), (0.33, 2, 3, True), (0.34, 1, 0, True)]
    env.unwrapped.P[0] = dict.fromkeys(range(4), outcomes)
    return env


def make_forest(S):
    """Forest management: action 0 waits, and action 1 cuts. Arrays [A,S,S] and [S,A]."""
    P, R = np.zeros((2, S, S)), np.zeros((S, 2))
    P[0, range(S), np.minimum(np.arange(S) + 1, S - 1)] = 0.9
    P[:, :, 0] = [[0.1], [1]]
    R[1:, 1] = 1
    R[-1] = 4, 2
    return P, R


def make_gambler(smallest_stake):
    P, R = np.zeros((101, 51, 101)), np.zeros((101, 51, 101))
    P[0, 0, 0] = P[100, 0, 100] = R[1:100, :, 100] = 1
    for s in range(1, 100):
        for stake in range(smallest_stake, min(s, 100 - s) + 1):
            P[s, stake, s + stake] += 0.4
            P[s, stake, s - stake] += 0.6
    return fq.mdp(P, R, start=50)


def make_masked_table():
    """Every reward is negative, and each state lacks some actions. The best return is -5."""
    return [
        {1: [(1, 1, -1, False)], 2: [(1, 2, -2, False)]},
        {0: [(0.5, 3, -9, True), (0.5, 1, -9, False)]},
        {1: [(1, 3, -3, True)], 2: [(1, 0, -1, False)]},
        {},
    ]


def replace_entry(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def make_masked_corridor():
    """Twelve states, most with one of three actions available. Any other raises a KeyError."""
    P = [{s % 3: [(1, min(s + 1, 11), 1, s == 11)]} for s in range(12)]
    P[1] = dict.fromkeys(range(3), P[1][1])
    return TableEnv(P, 3)


class ActionSumEnv(gym.Env):
    """The reward is the sum of the parts of the action."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space, mask):
        self.action_space, self.mask = space, mask

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        return 0, sum(action.values() if isinstance(action, dict) else action), True, False, {}


def load_edited_module(old, new):
    """The module as it would be if a user made this edit in their copy of the file."""
    source = (HERE / "frozen_q.py").read_text(encoding="utf-8")
    assert old in source
    module = types.ModuleType("edited")
    module.__file__ = "edited.py"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "edited", module)
        exec(source.replace(old, new, 1), vars(module))
    return module


class TransitionRecorder(gym.Wrapper):
    def reset(self, **options):
        self.state, info = self.env.reset(**options)
        if options["seed"] is not None:
            self.log = []
        return self.state, info

    def step(self, action):
        result = self.env.step(action)
        self.log.append((self.state, action, result[1], result[0], result[2]))
        self.state = result[0]
        return result


class FailsIfUnpickled:
    def __reduce__(self):
        return pytest.fail, ("it unpickled",)


def serialise_array(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


def make_baird_problem(lr=0.005):
    """Baird's star, and the settings with which Q-learning diverges on it."""
    dashed, solid = [(1 / 6, s, 0, False) for s in range(6)], [(1, 6, 0, False)]
    X = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]]
    W = np.ones((8, 7))
    W[6, 0] = 10
    options = {"features": X, "weights": W, "epsilon": 1, "lr": lr}
    return fq.mdp([[solid] + [dashed] * 6] * 7), options


def catch_divergence(call, *args, **options):
    with warnings.catch_warnings(), pytest.raises(fq.DivergenceError) as caught:
        warnings.filterwarnings("ignore", ".*overshoots")
        call(*args, **options)
    return caught.value


def measure_peak_megabytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def run_cli(capsys, *args, main=fq.main):
    assert main([str(arg) for arg in args]) == 0
    out, err = capsys.readouterr()
    assert not err
    return json.loads(out) if "--json" in args else out


def get_error_line(capsys, *args, main=fq.main):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (2, "", 1)
    return err


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def start_python(*args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *args], **{"cwd": HERE, **pipes, **options})


# ==== Part 1. Core ====


def test_predict_loss_and_gradient_match_a_hand_calculation():
    X, W = np.array([[1.0, 2.0], [0.0, 3.0]]), np.array([[1.0, 0.0], [2.0, -1.0]])
    T = np.array([[4.0, 0.0], [6.0, -2.0]])
    assert fq.predict(X, W).tolist() == [[5, -2], [6, -3]]
    assert fq.loss(X, W, T) == 1 + 4 + 0 + 1
    assert fq.gradient(X, W, T).tolist() == [[2, -4], [4, -14]]


def test_predict_loss_and_gradient_take_lists_and_single_rows():
    assert fq.predict([[1, 2]], [[3], [4]]).tolist() == [[11]]
    X, W = np.array([[1.0, 0], [0, 1], [1, 1]]), np.array([[1.0], [2]])
    assert fq.loss(X, W, [1, 2, 3]) == 0 and not fq.gradient(X, W, [1, 2, 3]).any()
    assert fq.loss(X, W[:, 0], [[1], [2], [4]]) == 1
    G = fq.gradient(np.identity(4)[1], np.zeros((4, 4)), np.array([0, 0, 1.0, 0]))
    assert G[1, 2] == G.sum() == -2 and G.shape == (4, 4)


def test_predict_returns_a_copy():
    W = np.zeros((2, 2))
    T = fq.predict(None, W)
    T[0, 1] = 1
    assert not W.any()
    assert fq.gradient(None, W, T).tolist() == [[0, -2], [0, 0]]


@given(rngs)
def test_gradient_matches_finite_differences_on_dense_features(rng):
    B, F, A = rng.integers(1, 6, 3)
    X, W, T = rng.normal(size=(B, F)), rng.normal(size=(F, A)), rng.normal(size=(B, A))
    assert_allclose(fq.gradient(X, W, T), fq.numerical_gradient(X, W, T), atol=1e-8)


@cases("call", [fq.loss, fq.gradient, fq.numerical_gradient])
def test_loss_and_gradient_reject_a_target_of_another_shape(call):
    with pytest.raises(ValueError, match=r"T .*\(4,\)"):
        call(np.identity(16)[13], np.zeros((16, 4)), 0.495)
    with pytest.raises(ValueError, match=r"T .*\(2, 2\)"):
        call(np.identity(2), np.identity(2), [1, 2])


@given(rngs)
def test_numerical_gradient_checks_a_loss_that_is_not_quadratic(rng):
    X, W, T = rng.normal(size=(3, 4, 4))
    slopes = fq.numerical_gradient(X, W, T, loss=lambda X, W, T: np.log(np.cosh(X @ W - T)).sum())
    assert_allclose(slopes, X.T @ np.tanh(X @ W - T), atol=1e-7)


def test_td_target_takes_lists_arrays_and_batches():
    assert fq.td_target(1, [2, 4], False, 0.5) == fq.td_target(1, np.array([2, 4]), False, 0.5) == 3
    both = fq.td_target(np.ones(2), np.array([[2, 4], [8, 6]]), np.array([False, True]), 0.5)
    assert both.tolist() == [3, 1]
    assert fq.td_target(1.0, [-np.inf], True) == fq.td_target([1.0], [[-np.inf]], [True]) == 1


@cases("row", [[1.0, np.nan], [np.nan, 1.0], [[1.0, np.nan]] * 2])
def test_td_target_is_nan_if_any_next_value_is(row):
    assert np.isnan(fq.td_target(0.0, row, False)).all()


@cases("rewards", [np.zeros(2), [0, 0], np.zeros((2, 1)), 0])
def test_td_target_never_broadcasts_a_batch(rewards):
    assert fq.td_target(rewards, [[1.0, 5], [2, 0]], [[False], [False]], 1).tolist() == [5, 2]


def test_td_target_gives_a_number_for_the_one_row_batch_of_the_tutorial():
    X, W, T = np.identity(16), np.zeros((16, 4)), np.zeros((1, 4))
    W[14, 1] = 0.5
    T[0, 2] = fq.td_target(0.0, fq.predict(X[14:15], W), False)
    assert T[0, 2] == 0.495


@cases(
    "arguments, name",
    [
        ((0.0, 14, False), "next_values"),
        ((0.0, [0, 0.5], 0.99, False), "terminated"),
        ((0.0, [[0, 0.5]] * 2, 0.99, False), "terminated"),
        ((0.0, [0, 0.5], False, 99.0), "gamma"),
        ((0.0, [[0, 0.5]] * 2, False, 99.0), "gamma"),
        ((np.nan, [0, 0.5], False), "reward"),
        (([0, 1], [0, 0.5], False), "reward"),
    ],
)
def test_td_target_names_an_invalid_argument(arguments, name):
    with pytest.raises((ValueError, TypeError), match=name):
        fq.td_target(*arguments)


@cases(
    "values, epsilon, expected",
    [
        ([0, 2, 1, 0], 0, [0, 1, 0, 0]),
        ([0, 2, 1, 0], 0.4, [0.1, 0.7, 0.1, 0.1]),
        (np.zeros((1, 4)), 0, [0.25] * 4),
        ([2, -np.inf, 2, 0], 0.6, [0.4, 0, 0.4, 0.2]),
        ([2, -np.inf, 1, -np.inf], 1, [0.5, 0, 0.5, 0]),
    ],
)
def test_select_action_has_epsilon_greedy_probabilities(values, epsilon, expected):
    rng = types.SimpleNamespace(random=iter((np.arange(200) + 0.5) / 200).__next__)
    actions = [fq.select_action(values, epsilon, rng) for _ in range(200)]
    assert {type(action) for action in actions} == {int}
    assert_allclose(np.bincount(actions, minlength=4) / 200, expected)


@given(rngs, st.sampled_from([2, 15, 16, 300]), st.sampled_from([0, 0.3]))
def test_select_action_selects_by_its_draw_among_any_number_of_actions(rng, action_count, epsilon):
    values = rng.choice([-np.inf, *range(action_count // 3 + 1)], action_count)
    values[rng.choice([0, -1])] = max(values.max(), 0)
    for draw in rng.random(9):
        explores = draw < epsilon
        position = draw / epsilon if explores else (draw - epsilon) / (1 - epsilon)
        candidates = np.flatnonzero(values > -np.inf if explores else values == values.max())
        fixed_rng = types.SimpleNamespace(random=iter([draw]).__next__)
        expected = candidates[int(position * len(candidates))]
        assert fq.select_action(values, epsilon, fixed_rng) == expected


@cases(
    "name, invalid",
    [("values", np.zeros((3, 2))), ("values", 3), ("values", []), ("epsilon", 10), ("rng", 0)],
)
def test_select_action_names_an_invalid_argument(name, invalid):
    arguments = {"values": [0, 1], "epsilon": 0.1, "rng": np.random.default_rng(0)}
    with pytest.raises((ValueError, TypeError), match=name):
        fq.select_action(**arguments | {name: invalid})


@cases("values", [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
@cases("epsilon", [0, 1])
def test_select_action_reports_a_row_with_no_finite_maximum(values, epsilon):
    with pytest.raises(FloatingPointError):
        fq.select_action(values, epsilon, np.random.default_rng(0))


@given(rngs)
def test_build_tensor_target_is_the_mean_td_target(rng):
    Q, counts = rng.normal(size=(4, 3)), np.zeros((4, 3, 4), int)
    reward_sums, visits = np.zeros((2, 4, 3))
    expected = Q.copy()
    for _ in range(20):
        s, a, s2 = rng.integers([4, 3, 4])
        reward, terminated = rng.normal(), rng.random() < 0.3
        counts[s, a, s2] += not terminated
        reward_sums[s, a] += reward
        visits[s, a] += 1
        target = reward + 0.7 * Q[s2].max() * (not terminated)
        expected[s, a] += (target - expected[s, a]) / visits[s, a]
    assert_allclose(fq.build_tensor_target(Q, counts, reward_sums, visits, 0.7), expected)


def test_build_tensor_target_gives_an_unvisited_state_no_gradient():
    X, W = np.ones((2, 1)), np.zeros((1, 1))
    for _ in range(200):
        T = fq.build_tensor_target(fq.predict(X, W), np.zeros((2, 1, 2)), [[1], [0]], [[1], [0]])
        W -= 0.1 * fq.gradient(X, W, T)
    assert W.item() == pytest.approx(1)


def test_build_tensor_target_takes_fractional_visits_and_a_masked_Q():
    T = fq.build_tensor_target(
        [[4, -np.inf, 3]], [[[0.25], [0], [0]]], [[1, 0, 0]], [[0.5, 0, 0]], 1
    )
    assert T.tolist() == [[4, 0, 3]]


@cases(
    "name, invalid",
    [
        ("Q", np.zeros(3)),
        ("counts", np.zeros((3, 3, 2))),
        ("reward_sums", np.zeros((3, 2, 3))),
        ("visits", np.zeros((3, 1))),
        ("visits", [[1, 1], [1, -1], [1, 1]]),
        ("visits", [[1, 1], [1, np.nan], [1, 1]]),
        ("gamma", 99),
    ],
)
def test_build_tensor_target_names_an_invalid_argument(name, invalid):
    arguments = dict.fromkeys(["Q", "reward_sums", "visits"], np.zeros((3, 2)))
    with pytest.raises(ValueError, match=name):
        fq.build_tensor_target(**arguments | {"counts": np.zeros((3, 2, 3)), name: invalid})


@cases("terminated, expected", [(False, 1.4), (True, 0.6)])
@cases(
    "update, options",
    [
        (fq.table_update, {"alpha": 0.4}),
        (fq.single_update, {"lr": 0.2}),
        (fq.batch_update, {"lr": 0.2}),
    ],
)
def test_update_functions_match_a_hand_calculation(update, options, terminated, expected):
    W = np.array([[0.0, 1.0], [2.0, 4.0]])
    update(W, 0, 1, 0.0, 1, terminated, gamma=0.5, **options)
    assert_allclose(W, [[0, expected], [2, 4]])


@cases("dtype", [np.float64, np.float32])
@cases(
    "update, options",
    [
        (fq.table_update, {}),
        *itertools.product([fq.single_update, fq.batch_update], [{}, {"features": np.identity(2)}]),
    ],
)
def test_update_functions_return_the_loss_from_before_the_step(update, options, dtype):
    step_loss = update(np.array([[0, 1], [2, 4]], dtype), 0, 1, 2, 1, False, gamma=0.5, **options)
    assert type(step_loss) is float
    assert step_loss == (2 + 0.5 * 4 - 1) ** 2


@cases("update", [fq.single_update, fq.batch_update])
def test_update_functions_match_a_hand_calculation_on_shared_features(update):
    X = np.array([[1.0, 2.0], [0.0, 1.0]])
    W = np.array([[1.0, 0.0], [1.0, 4.0]])  # Q[0,0] = 3 against 0 + 0.5 * 4
    update(W, 0, 0, 0.0, 1, False, lr=0.1, gamma=0.5, features=X)
    assert_allclose(W, [[0.8, 0], [0.6, 4]])


@given(rngs)
def test_update_functions_agree_when_alpha_is_twice_lr(rng):
    Q = rng.normal(size=(5, 3))
    variants = list(itertools.product([fq.single_update, fq.batch_update], [None, np.identity(5)]))
    weights = [Q.copy() for _ in variants]
    for _ in range(20):
        transition = (*rng.integers([5, 3]), rng.normal(), rng.integers(5), rng.random() < 0.3)
        fq.table_update(Q, *transition, alpha=0.6, gamma=0.9)
        for W, (update, features) in zip(weights, variants, strict=True):
            update(W, *transition, lr=0.3, gamma=0.9, features=features)
            assert_array_equal(W, Q)


every_update = cases("update", [fq.table_update, fq.single_update, fq.batch_update])


@every_update
def test_update_functions_take_numbers_of_any_type(update):
    expected = np.zeros((2, 2))
    update(expected, 0, 1, 1.0, 1, True)
    update(W := np.zeros((2, 2)), 0.0, True, np.True_, np.int8(1), 1)
    assert_array_equal(W, expected)


VALID_TRANSITION = {"state": 0, "action": 1, "reward": 1.0, "next_state": 1, "terminated": False}


@every_update
@cases("name", VALID_TRANSITION)
@cases("invalid", [np.array([0, 1]), "1", np.nan])
def test_update_functions_reject_an_invalid_transition_and_change_nothing(update, name, invalid):
    with pytest.raises((ValueError, TypeError), match=name):
        update(W := np.zeros((2, 2)), **{**VALID_TRANSITION, name: invalid})
    assert not W.any()


@every_update
@cases("W", [np.zeros((2, 2), int), [[0.0, 0.0], [0.0, 0.0]]])
def test_update_functions_need_an_array_of_floats(update, W):
    with pytest.raises(TypeError, match="float"):
        update(W, **VALID_TRANSITION)


def get_step_size_name(update):
    return "alpha" if update is fq.table_update else "lr"


@every_update
def test_update_functions_reject_a_negative_step_size_and_a_gamma_above_one(update):
    for name, value in (get_step_size_name(update), -0.1), ("gamma", 99.0):
        with pytest.raises(ValueError, match=name):
            update(W := np.zeros((2, 2)), **VALID_TRANSITION, **{name: value})
        assert not W.any()


@every_update
def test_update_functions_warn_once_in_a_loop_that_overshoots(update):
    name = get_step_size_name(update)
    maximum = 1.0 if name == "alpha" else 0.5
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for fraction, warning_count in (0, 0), (1, 0), (1.6, 1), (1.2, 1):
            update(W := np.zeros((2, 2)), **VALID_TRANSITION, **{name: fraction * maximum})
            assert W[0, 1] == fraction
            assert len(caught) == warning_count


def test_single_update_scales_its_largest_step_size_to_the_features():
    X = np.array([[2.0], [1.0]])
    fq.single_update(np.zeros((1, 2)), **VALID_TRANSITION, features=X, lr=0.125)
    with pytest.warns(UserWarning, match=r"lr.*0\.125"):
        fq.single_update(np.zeros((1, 2)), **VALID_TRANSITION, features=X, lr=0.13)
    with pytest.raises(ValueError, match="features"):
        fq.single_update(np.zeros((2, 2)), **VALID_TRANSITION, features=X)


@cases("update", [fq.single_update, fq.batch_update])
@cases("value, maximum", [(True, "0.025"), (np.uint8(16), "9.76563e-05"), (np.float32(1), "0.025")])
def test_update_functions_warn_alike_for_features_of_any_type(update, value, maximum):
    with pytest.warns(UserWarning, match=f"lr exceeds {maximum}"):
        update(np.zeros((20, 2)), **VALID_TRANSITION, features=np.full((2, 20), value))


@every_update
def test_update_functions_say_that_they_take_one_transition(update):
    with pytest.raises(TypeError, match="one transition"):
        update(np.zeros((2, 2)), *(np.full(3, value) for value in VALID_TRANSITION.values()))


@every_update
def test_update_functions_reject_an_unavailable_action(update):
    with pytest.raises(ValueError, match="action 1 is unavailable"):
        update(np.array([[0, -np.inf], [0, 0]]), **VALID_TRANSITION)


def test_batch_update_rejects_infinite_weights():
    with pytest.raises(ValueError, match="W"):
        fq.batch_update(W := np.array([[0, -np.inf]]), 0, 0, 1.0, 0, True)
    assert W.tolist() == [[0, -np.inf]]


# ==== Part 2. Agents ====


@cases("method", [fq.Agent, fq.Network, *fq.METHODS.values()])
def test_agent_docstrings_list_every_setting(method):
    described = set(re.findall(r"(?m)^(\w+)  +\w", inspect.getdoc(method)))
    if "__init__" in vars(method):
        parameters = inspect.signature(method).parameters.values()
        assert described >= {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    with pytest.raises(TypeError, match="speed"):
        method(2, 2, speed=1)


def test_agent_subclass_learns_and_is_reproducible():
    env = fq.lake("SFFG")
    run = fq.train(env, RandomStepTable, episodes=80, seed=5)
    assert fq.evaluate(env, run.policy).mean > 0.95 and type(run.agent) is RandomStepTable
    assert_same_run(run, fq.train(gym.Wrapper(env), RandomStepTable, episodes=80, seed=5))
    assert_same_run(run, fq.train_many(env, RandomStepTable, episodes=80, seeds=range(50)), 5)
    assert_array_equal(
        fq.train(env, RandomStepTable, episodes=30, seed=5).lengths, run.lengths[:30]
    )
    assert fq.train(
        EchoEnv(spaces.MultiBinary(2)), RandomStepTable, episodes=200
    ).policy.tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_agent_subclass_may_replace_its_table_and_its_epsilon():
    class Replacing(fq.Agent):
        def learn(self, *transition):
            self.Q = np.tile([0.0, 0, 1, 0], (3, 1))

        def end_episode(self):
            super().end_episode()
            self.epsilon *= 0.0

    run = fq.train(fq.lake("SFG", slippery=False), Replacing, episodes=30, epsilon=1)
    assert set(run.lengths[1:]) == {2} and run.agent.epsilon == 0


@cases("method", ["__init__", "end_episode"])
def test_agent_subclass_must_call_its_base_class(method):
    with pytest.raises(TypeError, match=rf"super\(\).{method}"):
        fq.train(
            LAKE,
            type("SkipsSuperCall", (RandomStepTable,), {method: lambda *args, **options: None}),
        )


@cases("slots", [False, True])
def test_agent_subclass_may_be_a_dataclass(slots):
    @dataclasses.dataclass(slots=slots)
    class Declared(RandomStepTable):
        n_states: int
        n_actions: int
        seed: int = 0
        gamma: float = 0.5
        note: "OnlyForTypeCheckers" = None  # noqa: F821

        def __post_init__(self):
            RandomStepTable.__init__(
                self, self.n_states, self.n_actions, seed=self.seed, gamma=self.gamma
            )

    options = {"episodes": 50, "seed": 2, "gamma": 0.9}
    assert_same_run(fq.train(LAKE, Declared, **options), fq.train(LAKE, RandomStepTable, **options))


class ManualGradientNetwork(fq.Network):
    def learn(self, state, action, reward, next_state, terminated):
        x = self.inputs(state)
        target = fq.td_target(reward, self.values(next_state), terminated, self.gamma)
        self.W[:, action] -= self.lr * 2 * (x @ self.W[:, action] - target) * x


AGENTS_WITH_WEIGHTS = [
    fq.Table,
    fq.Single,
    fq.Batch,
    fq.Sarsa,
    fq.Double,
    fq.ModelBased,
    RandomStepTable,
    ManualGradientNetwork,
]


@cases("method", AGENTS_WITH_WEIGHTS)
@cases("name", ["Q", "W"])
@cases("table", [np.full((16, 4), 1), np.ones((16, 4)), [[1] * 4] * 16])
def test_agent_copies_assigned_weights_as_floats(table, method, name):
    expected = fq.train(LAKE, method, episodes=20, weights=np.ones((16, 4)))
    setattr(agent := method(16, 4), name, table)
    assert_same_run(expected, fq.train(LAKE, agent, episodes=20))
    assert np.all(np.equal(table, 1))
    setattr(agent, name, np.full((16, 4), 1))
    agent.learn(0, 0, 0.0, 1, True)
    assert 0 < agent.Q[0, 0] < 1


@cases("method", [fq.Table, fq.Single, fq.Double, fq.ModelBased])
def test_agent_combines_its_masks_with_those_of_assigned_weights(method):
    agent = method(2, 2, weights=[[0, -np.inf], [0, 0]])
    agent.W = [[1, 2], [-np.inf, 3]]
    assert agent.Q.tolist() == [[1, -np.inf], [-np.inf, 3]]
    assert [list(agent.values(s)) for s in (0, 1)] == agent.Q.tolist()


@cases(
    "name, value",
    [
        ("gamma", 2),
        ("epsilon", None),
        ("lr", -0.1),
        ("W", np.ones((2, 3))),
        ("Q", [[np.nan] * 2] * 2),
    ],
)
def test_agent_rejects_an_invalid_assignment_and_changes_nothing(name, value):
    agent = fq.Single(2, 2)
    before = copy.deepcopy(getattr(agent, name))
    with pytest.raises((ValueError, TypeError), match=f"{name}|weights"):
        setattr(agent, name, value)
    assert_array_equal(getattr(agent, name), before)


@cases("method", fq.METHODS.values())
def test_agent_learn_rejects_an_invalid_transition_and_changes_nothing(method):
    agent = method(4, 3)
    before = pickle.dumps(agent)
    for name, invalid in itertools.product(VALID_TRANSITION, [np.nan, None, (0, {})]):
        with pytest.raises((ValueError, TypeError), match=name):
            agent.learn(**VALID_TRANSITION | {name: invalid})
    for name in "state", "action", "next_state":
        with pytest.raises(ValueError, match=name):
            agent.learn(**VALID_TRANSITION | {name: -1})
    assert pickle.dumps(agent) == before


@cases("method", [fq.Table, fq.Single, fq.Sarsa])
@cases("state", [-1, None, (0, {}), np.identity(4)[1]])
def test_agent_act_and_restrict_reject_an_invalid_state(method, state):
    with pytest.raises((ValueError, TypeError), match="state"):
        method(4, 3).act(state)
    with pytest.raises((ValueError, TypeError), match="state"):
        method(4, 3).restrict(state, [1, 1, 0])


@cases("available", [[0, 2], [0, 1, 2], [0, 0, 0], [0, 0, 1], True])
def test_agent_restrict_rejects_an_invalid_mask_and_changes_nothing(available):
    agent = fq.Table(1, 3, weights=[[1, 2, -np.inf]])
    with pytest.raises(ValueError, match="available"):
        agent.restrict(0, available)
    with pytest.raises(ValueError, match="unavailable"):
        agent.learn(0, 2, 0.0, 0, True)
    assert agent.Q.tolist() == [[1, 2, -np.inf]]


@cases(
    "base, name, value, other",
    [
        (fq.Table, "alpha", 0.1, 0.2),
        (fq.Table, "gamma", 0.5, 0.95),
        (fq.Table, "epsilon", 0.3, 0.1),
        (fq.Table, "weights", np.ones((3, 4)), np.zeros((3, 4))),
        (fq.Single, "lr", 0.3, 0.1),
        (fq.Single, "seed", 5, 0),
        (fq.Single, "replay", 2, 0),
        (fq.Single, "freeze", 9, 1),
        (fq.Sarsa, "features", np.tri(3), np.identity(3)),
        (fq.ModelBased, "sweeps", 3, 1),
        (fq.Optimistic, "gamma", 0.5, 0.99),
    ],
)
def test_agent_subclass_sets_a_default_with_a_class_attribute(base, name, value, other):
    subclass = type("WithAttribute", (base,), {name: value})
    train = functools.partial(fq.train, fq.lake("SFG"), episodes=9)
    assert_same_run(train(subclass), train(base, **{name: value}))
    assert_same_run(train(subclass, **{name: other}), train(base, **{name: other}))


@cases(
    "base, attributes, keywords",
    [
        (fq.Single, {"lr": -0.001}, {}),
        (fq.Table, {"alpha": 0.1}, {"alpha": -1}),
        (fq.Table, {"epsilon": 2}, {}),
        (fq.Optimistic, {"gamma": 0.5}, {"gamma": 99}),
    ],
)
def test_agent_subclass_has_its_class_attributes_checked(base, attributes, keywords):
    with pytest.raises(ValueError, match=min(attributes)):
        type("WithAttribute", (base,), attributes)(2, 2, **keywords)


def test_agent_subclass_is_warned_of_a_class_attribute_that_overshoots():
    class Base(fq.Single):
        lr = 0.7

    class Halved(Base):
        lr = Base.lr / 2

    assert Halved(2, 2).lr == 0.35
    with pytest.warns(UserWarning, match="lr exceeds") as caught:
        Base(2, 2)
    assert len(caught) == 1


@cases("order", [1, -1])
def test_agent_subclass_takes_every_setting_from_a_mixin(order):
    values = {"lr": 0.03, "gamma": 0.5, "epsilon": 0.4, "replay": 2, "features": BIAS, "seed": 4}
    subclass = type("Mixed", (fq.Single, type("Settings", (), values))[::order], {})
    assert_same_run(fq.train(LAKE, subclass, episodes=9), fq.train(episodes=9, **values))


@cases(
    "options, names",
    [({"replay": 4}, "replay"), ({"replay": 4, "freeze": 1000}, "replay and freeze")],
)
def test_single_subclass_is_warned_once_of_settings_that_have_no_effect(options, names):
    subclass = type("OwnRule", (fq.Single,), {"learn": ManualGradientNetwork.learn})
    with pytest.warns(UserWarning, match=rf"applies {names}\.") as caught:
        fq.train(LAKE, subclass, episodes=3)
        fq.train(LAKE, type("Empty", (fq.Single,), {}), episodes=3, **options)
        agent = fq.train(LAKE, subclass, episodes=3, **options).agent
        fq.train(LAKE, agent, episodes=3)
    assert len(caught) == 1


@cases("method", fq.METHODS.values())
def test_agent_learn_rejects_a_masked_action_and_changes_nothing(method):
    agent = method(2, 3)
    agent.restrict(0, [1, 1, 0])
    before = pickle.dumps(agent)
    with pytest.raises(ValueError, match="action 2 is unavailable in state 0"):
        agent.learn(0, 2, 1.0, 1, False)
    assert pickle.dumps(agent) == before


@cases("method", fq.METHODS.values())
def test_agent_signature_requires_both_sizes(method):
    with pytest.raises(TypeError, match="n_actions"):
        inspect.signature(method).bind(2)


def test_agent_subclass_is_told_to_pass_a_schedule_as_a_keyword():
    with pytest.raises(TypeError, match="pass epsilon="):
        type("WithSchedule", (fq.Table,), {"epsilon": lambda i: 0.1})(2, 2)


class DiscardsKeywords(fq.Single):
    def __init__(self, S, A, **settings):
        super().__init__(S, A)


def test_agent_subclass_that_discards_its_seed_is_reseeded():
    assert_each_seed_matches_train(LAKE, DiscardsKeywords, [1, 2], episodes=9)
    one, other = fq.train_many(LAKE, DiscardsKeywords, seeds=[1, 2], episodes=9).lengths
    assert not np.array_equal(one, other)


@cases("name, value", [("gamma", 0.5), ("lr", 0.3), ("epsilon", lambda i: 0.5)])
def test_agent_subclass_must_not_discard_a_setting(name, value):
    with pytest.raises(TypeError, match=name):
        fq.train(LAKE, DiscardsKeywords, **{name: value})


def test_agent_subclass_may_convert_a_setting_that_it_names():
    class HalvesLr(fq.Single):
        def __init__(self, *shape, lr, **settings):
            super().__init__(*shape, lr=lr / 2, **settings)

    assert fq.train(LAKE, HalvesLr, lr=0.6, episodes=0).agent.lr == 0.3


def test_agent_subclass_changes_its_policy_by_overriding_Q_as_values_documents():
    class Biased(fq.Table):
        Q = property(lambda self: self.W + np.array([0, 0, 9, 0]))

    assert "override the property `Q`" in inspect.getdoc(fq.Single.values)
    assert Biased(16, 4).act(0) == 2
    assert set(fq.train(LAKE, Biased, episodes=2).policy) == {2}


@cases("method", ["table", "single", "batch", "sarsa", "double", "model"])
@cases("form", [float, lambda size: lambda i: size - i / 1000])
def test_agent_runs_with_one_warning_if_its_step_size_overshoots(method, form):
    name, size = ("alpha", 1.2) if method == "table" else ("lr", 0.6)
    with pytest.warns(UserWarning, match=name) as caught:
        run = fq.train(fq.lake("SG"), method, episodes=9, **{name: form(size)})
    assert [warning.filename for warning in caught] == [__file__]
    assert run.Q.max() > 0.5


@cases("method, name", [("table", "alpha"), ("single", "lr")])
def test_agent_with_a_step_size_of_zero_keeps_its_policy_without_a_warning(method, name):
    Q = fq.solve(LAKE).Q
    run = fq.train(LAKE, method, episodes=20, weights=Q, epsilon=0, **{name: 0})
    assert run.returns.any()
    assert_array_equal(run.Q, Q)


def test_schedule_of_epsilon_is_clipped():
    agent, epsilons = fq.Single(1, 1, epsilon=lambda i: 1.5 - i), []
    for _ in range(3):
        epsilons.append(agent.epsilon)
        agent.end_episode()
    assert epsilons == [1, 0.5, 0]


@cases("name", ["Q", "W"])
@cases("method", [*AGENTS_WITH_WEIGHTS, fq.Optimistic])
def test_agent_weights_can_be_edited_in_place_or_are_read_only(method, name):
    agent = method(1, 1)
    if method in (fq.Double, fq.Optimistic):
        with pytest.raises(ValueError, match="read-only"):
            getattr(agent, name)[:] = 8.0
    else:
        getattr(agent, name)[:] = 8.0
        agent.learn(0, 0, 4.0, 0, True)
        assert 4 < agent.Q.item() < 8


@cases("agent", [fq.Single(16, 4, features=np.identity(16)), fq.Optimistic(16, 4)])
def test_agent_rejects_assignment_to_a_computed_Q(agent):
    with pytest.raises(ValueError, match="W"):
        agent.Q = np.ones((16, 4))


def test_agent_uses_an_assigned_epsilon_and_assigned_weights():
    table = fq.Table(1, 4, weights=[[0, 0, 10, 0]])
    table.act(0)
    table.epsilon = 1
    assert {table.act(0) for _ in range(50)} == {0, 1, 2, 3}
    double = fq.Double(1, 1, lr=0.5)
    double.W = np.array([[8.0]])
    double.learn(0, 0, 0.0, 0, True)
    assert double.W.item() == 4


@cases("agent, name, step", [(fq.Table(1, 1), "alpha", 1), (fq.Batch(1, 1), "lr", 0.5)])
def test_agent_uses_an_assigned_step_size(agent, name, step):
    env = fq.mdp([[[(1, 0, 1, True)]]])
    setattr(agent, name, step)
    assert fq.train(env, agent, episodes=1).Q.item() == 1


def test_table_draws_one_stream_when_it_switches_between_epsilon_and_noise():
    table = fq.Table(1, 50, seed=3)
    rng = np.random.default_rng(np.random.SeedSequence(3, spawn_key=[1]))
    for _ in range(3):
        table.epsilon = 1
        assert table.act(0) == int(50 * rng.random())
        table.epsilon = None
        assert table.act(0) == rng.normal(size=50).argmax()


@cases("method", ["table", "single", "batch", "sarsa", "model"])
def test_schedule_follows_the_episode_and_is_not_called_past_the_last(method):
    env = fq.mdp([[[(1, 0, 1, True)]]])
    halves = [0.5, 0.25, 0.0, 0.125]
    step = {"alpha": halves.__getitem__} if method == "table" else {"lr": lambda i: halves[i] / 2}
    options = {"episodes": 4, "weights": [[0]], "epsilon": halves.__getitem__, **step}
    assert fq.train(env, method, **options).Q.item() == 1 - 0.5 * 0.75 * 0.875
    assert set(fq.train_many(env, method, seeds=range(50), **options).Q.flat) == {0.671875}


def test_schedule_is_checked_in_each_episode():
    env = fq.mdp([[[(1, 0, 1, True)]]])
    with pytest.raises(ValueError, match=r"lr\(3\)"):
        fq.train(env, lr=lambda i: 0.5 - i / 4)
    agent = fq.Agent(1, 1)
    agent.end_episode()
    assert agent.epsilon == 1 / (10 + 1 / 50)


def test_epsilon_greedy_breaks_ties_at_random_and_so_finds_the_goal():
    options = {"alpha": 0.7, "epsilon": lambda i: max(0.01, 0.9 - 0.89 * i / 20)}
    assert (
        fq.train_many(LAKE, "table", seeds=range(50), episodes=600, **options).Q.any((1, 2)).all()
    )


def test_table_and_model_agree_with_their_equivalent_forms():
    same = {"episodes": 150, "epsilon": 0.2, "gamma": 0.9, "weights": np.zeros((16, 4))}
    assert_same_run(fq.train(LAKE, "table", alpha=0.6, **same), fq.train(LAKE, lr=0.3, **same))
    reference = fq.train(LAKE, "model", sweeps=2, **same)
    assert reference.Q.any()
    assert_same_run(reference, fq.train(LAKE, "model", sweeps=2, features=np.identity(16), **same))
    assert_same_run(
        reference, fq.train(LAKE, "model", target=lambda m, Q: m.target(Q, 0.9, 2), **same)
    )


@cases("masked", [False, True])
@cases("dense", [False, True])
def test_network_subclass_with_a_hand_written_gradient_matches_single(masked, dense):
    env, S = (TableEnv(make_masked_table(), 3), 4) if masked else (fq.lake(), 16)
    X = np.random.default_rng(0).random((S, 5)) if dense else None
    options = {"episodes": 60, "features": X, "gamma": 0.8, "lr": lambda i: 0.1 / (1 + i / 9)}
    custom, single = (
        fq.train(env, method, **options) for method in (ManualGradientNetwork, "single")
    )
    assert_array_equal(custom.lengths, single.lengths)
    assert_allclose(custom.Q, single.Q, atol=1e-12)
    assert np.isinf(custom.Q).any() == masked and np.isfinite(custom.agent.W).all()


def test_network_subclass_that_overwrites_one_predicted_value_matches_single():
    class OverwritesPrediction(fq.Network):
        def learn(self, state, action, reward, next_state, terminated):
            T = self.values(state)
            T[action] = fq.td_target(reward, self.values(next_state), terminated, self.gamma)
            self.W -= self.lr * fq.gradient(self.inputs(state), self.W, T)

    assert_same_run(fq.train(LAKE, OverwritesPrediction, episodes=60), fq.train(episodes=60))


@cases("method", AGENTS)
def test_agent_values_returns_a_copy(method):
    agent = method(2, 2)
    agent.values(0)[:] = 7
    assert agent.values(0).max() < 1


def test_network_subclass_has_no_step_size_limit():
    env = fq.mdp([[[(1, 0, 1, True)]]])
    run = fq.train(env, ManualGradientNetwork, episodes=1, lr=0.9, weights=[[0]])
    assert run.Q.item() == 1.8


def test_network_Q_is_read_only_with_features():
    with pytest.raises(ValueError, match="read-only"):
        fq.train(
            LAKE, type("Editor", (fq.Single,), {"learn": RandomStepTable.learn}), features=BIAS
        )


@cases("method", ["single", "batch", "model"])
def test_network_scales_its_default_lr_and_weights_to_the_features(method):
    reference, scaled = (fq.train(LAKE, method, episodes=60, features=k * BIAS) for k in (1, 64))
    assert_allclose(reference.Q, scaled.Q, atol=1e-12)
    limit = 0.5 / 17 if method == "model" else 0.25
    fq.train(LAKE, method, episodes=1, features=BIAS, lr=limit)
    with pytest.warns(UserWarning, match=f"lr.*{limit:g}"):
        fq.train(LAKE, method, episodes=1, features=BIAS, lr=1.01 * limit)


@cases("options", [{}, {"replay": 2, "freeze": 7}])
def test_single_and_batch_match_a_literal_identity_matrix(options):
    options = {"episodes": 150, **options}
    literal = fq.train(LAKE, "batch", features=np.identity(16), **options)
    assert literal.returns.any()
    assert_same_run(literal, fq.train(LAKE, "batch", **options))
    assert_same_run(literal, fq.train(LAKE, "single", **options))
    assert_same_run(literal, fq.train(LAKE, "single", features=np.identity(16), **options))
    assert_same_run(literal, fq.train_many(LAKE, "batch", seeds=[0, 1], **options), 0)


@cases(
    "method, update, options",
    [
        ("table", fq.table_update, {"alpha": 0.3}),
        *((fq.Single, fq.single_update, {"lr": 0.1, "features": X}) for X in (None, BIAS)),
        *((fq.Batch, fq.batch_update, {"lr": 0.1, "features": X}) for X in (None, BIAS)),
    ],
)
def test_agent_takes_the_same_steps_as_its_update_function(method, update, options):
    env = TransitionRecorder(fq.lake())
    W = np.random.default_rng(0).random((16 if options.get("features") is None else 17, 4))
    run = fq.train(env, method, episodes=9, weights=W, gamma=0.9, **options)
    for transition in env.log:
        update(W, *transition, gamma=0.9, **options)
    assert_allclose(run.W, W, rtol=1e-12)


def test_single_learns_the_lake_with_a_bias_feature():
    assert np.median(compute_scores(LAKE, "single", 5, 1500, features=BIAS)) > 0.7


@cases("episodes, largest", [(1, 14), (5, 150)])
def test_single_diverges_on_bairds_star(episodes, largest):
    env, options = make_baird_problem()
    runs = fq.train_many(env, "single", episodes=episodes, seeds=range(10), **options)
    assert np.median(runs.W.max((1, 2))) == pytest.approx(largest, rel=0.25)


@cases("features", [None, BIAS])
@cases("freeze", [1, 5])
def test_single_freeze_matches_a_scalar_loop(features, freeze):
    env, X = TransitionRecorder(fq.lake()), np.identity(16) if features is None else features
    W = np.random.default_rng(0).random((X.shape[1], 4))
    run = fq.train(env, episodes=10, lr=0.1, freeze=freeze, features=features, weights=W)
    for step, (s, a, r, s2, ended) in enumerate(env.log):
        if step % freeze == 0:
            frozen = W.copy()
        W[:, a] -= 0.1 * 2 * X[s] * (X[s] @ W[:, a] - fq.td_target(r, X[s2] @ frozen, ended))
    assert_allclose(run.W, W)


def test_single_replay_draws_evenly_from_its_memory():
    env, start = TransitionRecorder(fq.lake("8x8")), np.ones((64, 4))
    run = fq.train(env, episodes=1, replay=2000, lr=1e-4, gamma=0, epsilon=1, weights=start)
    expected = np.zeros((64, 4))
    for seen in range(1, len(env.log) + 1):
        for s, a, *_ in env.log[:seen]:
            expected[s, a] += 2000 / seen
    updates = np.log(run.Q) / np.log(1 - 2e-4)  # each one shrinks a weight by that factor
    assert len(env.log) > 5
    assert_allclose(updates, expected, rtol=0.1, atol=30)


def test_single_replay_keeps_the_last_ten_thousand_transitions():
    agent = fq.Single(2, 1, replay=1)
    for state in [0] * 10_000 + [1] * 10_000:
        agent.learn(state, 0, 0.0, state, True)
    agent.W[0] = 9
    for _ in range(100):
        agent.learn(1, 0, 0.0, 1, True)
    assert agent.W[0] == 9


def test_single_replay_applies_its_updates_in_sequence():
    run = fq.train(
        fq.lake("GSG", max_steps=1), episodes=1, replay=3, gamma=0, weights=[[5] * 4] * 3
    )
    assert run.Q.min() == pytest.approx(run.returns[0] + (5 - run.returns[0]) * 0.8**4)


@cases("env, n_states", [(LAKE, 16), (TAXI, 500), (fq.mdp(make_masked_table()), 4)])
@cases("call", [fq.train, functools.partial(fq.train_many, seeds=[0])])
def test_batch_steps_on_every_row(call, env, n_states, monkeypatch):
    rows, gradient = set(), fq.gradient
    monkeypatch.setattr(fq, "gradient", lambda X, W, T: rows.add(len(T)) or gradient(X, W, T))
    call(env, "batch", episodes=1)
    assert rows == {n_states}


def test_batch_and_batch_update_run_the_matrix_product_of_the_chain_rule():
    edited = load_edited_module("X.T.dot(dL_dQ)", "X.T[::-1].dot(dL_dQ)")
    edited.batch_update(W := np.zeros((3, 2)), 0, 1, 1.0, 1, True)
    assert W.tolist() == [[0, 0], [0, 0], [0, 0.2]]
    agent = edited.Batch(3, 2, weights=np.zeros((3, 2)))
    agent.learn(0, 1, 1.0, 1, True)
    assert_array_equal(agent.W, W)


def test_sarsa_takes_the_action_that_it_bootstraps_from():
    agent = fq.Sarsa(2, 3, epsilon=1, lr=0.5, gamma=1, weights=[[0, 0, 0], [10, 20, 30]])
    taken = set()
    for _ in range(30):
        agent.learn(0, 0, 1.0, 1, False)
        taken.add(action := agent.act(1))
        assert agent.Q[0, 0] == 1 + agent.Q[1, action]
    assert taken == {0, 1, 2}


def test_sarsa_discards_a_next_action_that_is_then_masked():
    agent = fq.Sarsa(2, 3, epsilon=0, weights=[[0, 0, 0], [1, 2, 3]])
    agent.learn(0, 0, 0.0, 1, False)
    agent.restrict(1, [1, 1, 0])
    assert agent.act(1) == 1


def test_sarsa_follows_an_overridden_act():
    agent = type("ConstantActionSarsa", (fq.Sarsa,), {"act": lambda self, state: 0})(
        2, 2, lr=0.5, gamma=1
    )
    agent.W = np.array([[0.0, 0], [1, 9]])
    agent.learn(0, 0, 0.0, 1, False)
    assert agent.Q[0, 0] == 1


@cases("method, expected", [("sarsa", -27), ("single", -50)])
def test_sarsa_avoids_the_cliff_as_in_example_6_6(method, expected):
    options = {"seeds": range(12), "episodes": 500, "epsilon": 0.1, "gamma": 1, "lr": 0.25}
    returns = fq.train_many(CLIFF, method, **options).returns
    assert returns[:, 200:].mean() == pytest.approx(expected, abs=4)


@cases("method", ["sarsa", "double"])
def test_sarsa_and_double_match_a_literal_identity_matrix(method):
    reference = fq.train(LAKE, method, episodes=150)
    assert reference.returns.any()
    assert_same_run(reference, fq.train(LAKE, method, episodes=150, features=np.identity(16)))


def test_double_calls_an_overridden_descend():
    class DoublesTarget(fq.Double):
        def descend(self, state, action, target):
            super().descend(state, action, 2 * target)

    agent = DoublesTarget(1, 1, weights=[[0]], lr=0.5)
    agent.learn(0, 0, 3.0, 0, True)
    assert sorted([agent.W1.item(), agent.W2.item()]) == [0, 6]


@cases("method, peak, later", [("single", 0.94, 0.29), ("double", 0.49, 0.08)])
def test_double_has_no_maximisation_bias_as_in_example_6_7(method, peak, later):
    random_rewards = [(0.5, 1, 0.9, True), (0.5, 1, -1.1, True)]
    env = fq.mdp([[[(1, 0, 0, True)], [(1, 1, 0, False)]], [random_rewards] * 10])
    options = {"episodes": 300, "epsilon": 0.1, "gamma": 1, "lr": 0.05}
    continued = (fq.train_many(env, method, seeds=range(400), **options).lengths == 2).mean(0)
    assert continued.max() == pytest.approx(peak, abs=0.06)
    assert continued[50:].mean() == pytest.approx(later, abs=0.02)


@given(rngs, st.booleans(), st.booleans())
def test_explain_matches_single_update(rng, dense, terminated):
    W, X = rng.normal(size=(3, 2)), rng.normal(size=(4, 3)) if dense else None
    before, transition = W.copy(), (1, 0, 0.5, 2, terminated)
    step = fq.explain(W, *transition, lr=0.05, features=X)
    assert_array_equal(W, before)
    fq.single_update(W, *transition, lr=0.05, features=X)
    assert_allclose(step.weights, W)
    assert_allclose(before - 0.05 * step.gradient, W)
    assert step.loss == pytest.approx((step.target - step.prediction) ** 2)
    printed = [float(x) for x in re.findall(r"numerical.* = (\S+)", str(step))]
    assert_allclose(printed, step.gradient[:, 0] if dense else step.gradient[1, :1], rtol=1e-4)


def test_explain_names_weights_that_do_not_fit_the_features():
    with pytest.raises(ValueError, match=r"W .*\(3, m\)"):
        fq.explain(np.zeros((2, 2)), 0, 0, 0.0, 1, False, features=np.ones((4, 3)))


@cases("masked", [False, True])
@cases("dense", [False, True])
def test_explain_matches_each_step_of_training(masked, dense):
    env, S = (fq.mdp(make_masked_table()), 4) if masked else (fq.lake(), 16)
    X, steps = np.c_[np.identity(S), np.ones(S)] if dense else None, []

    def watch(agent, transition):
        if steps:
            assert_allclose(agent.W, steps[-1].weights)
        names = "lr", "gamma", "features", "available"
        steps.append(fq.explain(agent.W, *transition, **{n: getattr(agent, n) for n in names}))

    options = {"lr": lambda i: 0.2 / (1 + i), "gamma": 0.5, "features": X}
    run = fq.train(env, "single", episodes=5, watch=watch, **options)
    assert len(steps) == run.lengths.sum()


# ---- Checkpoints ---------------------------------------------------------------------------------


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "agent.npz"


class TraceNetwork(fq.Network):
    """It has an array, numbers of three types, an assigned epsilon, and draws from `rng`."""

    step_count = 0

    def __init__(self, *shape, **settings):
        super().__init__(*shape, **settings)
        self.traces = np.zeros_like(self.W)
        self.decay = np.float32(0.9)
        self.label, self.activation, self.unused = "traces", np.tanh, None

    def learn(self, state, action, reward, next_state, terminated):
        target = fq.td_target(reward, self.values(next_state), terminated, self.gamma)
        self.traces *= self.decay * self.gamma
        self.traces[:, action] += self.inputs(state) * self.rng.integers(2, dtype=np.uint32)
        self.W += self.lr * (target - self.values(state)[action]) * self.traces
        self.step_count += 1
        self.decay *= np.float32(1 - 0.1 / self.step_count)
        self.epsilon *= 0.99


def decay_rate(episode):
    return 0.2 / (1 + episode / 9)


SHARED = np.random.default_rng(0).random((4, 3)) / 2
RESUMED_AGENTS = [
    *((method, {}) for method in AGENTS),
    *((method, {"features": SHARED}) for method in (fq.Batch, fq.Sarsa, fq.Double, fq.ModelBased)),
    (fq.Table, {"epsilon": decay_rate, "alpha": decay_rate}),
    (fq.Single, {"replay": 2, "freeze": 7, "lr": decay_rate, "features": SHARED}),
    (fq.Sarsa, {"epsilon": 1}),
    (fq.ModelBased, {"sweeps": 2}),
    (TraceNetwork, {"epsilon": 0.5}),
    (type("WithAttributes", (TraceNetwork,), {"epsilon": 0.5, "gamma": 0.9}), {}),
]


def make_noisy_masked_env():
    """A real environment of 4 states and 3 actions, with masks and rewards of both signs."""
    P = [
        {a: [(0.5, (s + a) % 4, a - 0.7, False), (0.3, 3 - s, -1, False), (0.2, 0, 2, True)]
         for a in range(3) if a != s}
        for s in range(4)
    ]  # fmt: skip
    return TableEnv(P, 3)


def resume_agent(index, path):
    method, options = RESUMED_AGENTS[index]
    agent = method(4, 3, **options)
    agent.load_checkpoint(path)
    return agent


def resume_training(index, path):
    run = fq.train(make_noisy_masked_env(), resume_agent(index, path), episodes=10)
    return run.W, run.returns


def test_checkpoint_continues_exactly_in_another_process(executor, checkpoint_path):
    for index, (method, options) in enumerate(RESUMED_AGENTS):
        agent = fq.train(make_noisy_masked_env(), method, episodes=10, seed=2**70, **options).agent
        agent.save_checkpoint(checkpoint_path)
        W, returns = executor.submit(resume_training, index, checkpoint_path).result()
        expected = fq.train(make_noisy_masked_env(), agent, episodes=10)
        assert_array_equal(W, expected.W)
        assert_array_equal(returns, expected.returns)


def run_events(agent, steps):
    """Drive an agent on random events. Each depends on the action, and 1 in 9 ends an episode."""
    actions = []
    for step in steps:
        state, next_state = step**2 % 7 % 4, (step + 1) ** 2 % 7 % 4
        if step == 20:
            agent.restrict(1, [1, 0, 1])
        actions.append(action := agent.act(state))
        agent.learn(state, action, np.float32(math.sin(step * action)), next_state, step % 9 == 8)
        if step % 9 == 8 and step < 100:  # after that, the task is continuing
            agent.end_episode()
    return actions


@cases("index", range(len(RESUMED_AGENTS)))
def test_checkpoint_continues_exactly_from_any_step(index, checkpoint_path, monkeypatch):
    monkeypatch.setattr(fq, "_REPLAY_CAPACITY", 25)
    monkeypatch.setattr(fq, "_REPLAN_INTERVAL", 15)
    method, options = RESUMED_AGENTS[index]
    uninterrupted, agent = (method(4, 3, seed=5, **options) for _ in range(2))
    expected_actions, actions = run_events(uninterrupted, range(160)), []
    interruptions = np.sort(np.random.default_rng(index).choice(160, 5)).tolist()
    for start, stop in itertools.pairwise([0, *interruptions, 160]):
        agent.save_checkpoint(checkpoint_path)
        agent = resume_agent(index, checkpoint_path)
        actions += run_events(agent, range(start, stop))
    assert actions == expected_actions
    assert_array_equal(agent.Q, uninterrupted.Q)
    assert_array_equal(agent.values(0), uninterrupted.values(0))


def test_checkpoint_leaves_the_saved_agent_alone_and_rolls_it_back(checkpoint_path):
    agent, unsaved = (fq.train(episodes=9, replay=1).agent for _ in range(2))
    agent.save_checkpoint(checkpoint_path)
    expected = fq.train(LAKE, unsaved, episodes=9)
    assert_same_run(fq.train(LAKE, agent, episodes=9), expected)
    agent.load_checkpoint(checkpoint_path)
    assert_same_run(fq.train(LAKE, agent, episodes=9), expected)


def test_checkpoint_keeps_which_masks_are_known(checkpoint_path):
    env = make_masked_corridor()
    run = fq.train(env, episodes=2, max_steps=3)
    run.agent.save_checkpoint(checkpoint_path)
    (agent := fq.Single(12, 3)).load_checkpoint(checkpoint_path)
    loaded = fq.train(env, agent, episodes=0)
    assert [loaded.act(s) for s in range(4)] == [run.act(s) for s in range(4)]
    with pytest.raises(ValueError, match="action_mask"):
        loaded.act(5)


@cases("method", fq.METHODS.values())
def test_checkpoint_adds_its_masks_to_those_already_set(method, checkpoint_path):
    saved, agent = method(2, 3), method(2, 3)
    saved.restrict(0, [1, 1, 0])
    saved.learn(1, 0, 1.0, 0, False)
    saved.save_checkpoint(checkpoint_path)
    only_action = 1 - saved.act(0)
    agent.restrict(0, [only_action == 0, only_action == 1, True])
    agent.load_checkpoint(checkpoint_path)
    assert agent.act(0) == only_action
    assert np.isfinite(agent.Q).sum(1).tolist() == [1, 3]


def test_checkpoint_gives_current_weights_to_an_agent_that_adds_freeze(checkpoint_path):
    saved = fq.Single(2, 1, weights=[[0], [0]], lr=0.5)
    saved.learn(1, 0, 8.0, 1, True)
    saved.save_checkpoint(checkpoint_path)
    agent = fq.Single(2, 1, lr=0.5, freeze=1000)
    agent.load_checkpoint(checkpoint_path)
    agent.learn(0, 0, 0.0, 1, False)
    assert agent.Q[0, 0] == 0.99 * 8


@cases("method", [fq.Table, type("WithAttribute", (fq.Table,), {"epsilon": 0.5, "alpha": 0.1})])
def test_checkpoint_restores_an_assigned_rate_unless_the_setting_differs(method, checkpoint_path):
    saved = method(1, 1, epsilon=0.5, alpha=0.1)
    saved.epsilon *= 0.5
    saved.save_checkpoint(checkpoint_path)
    for epsilon, expected in (0.5, 0.25), (None, 0.25), (0, 0):
        agent = method(1, 1, epsilon=epsilon, alpha=0.3)
        agent.load_checkpoint(checkpoint_path)
        assert (agent.epsilon, agent.alpha) == (expected, 0.3)


class AssignsEpsilon(RandomStepTable):
    """It has an alias of Q, and its constructor assigns epsilon, which decays to the default."""

    def __init__(self, *shape, initial_epsilon=1.0):
        super().__init__(*shape, epsilon=0.1)
        self.epsilon, self.table = initial_epsilon, self.Q

    def end_episode(self):
        super().end_episode()
        self.epsilon = max(0.1, self.epsilon / 20)


@cases("initial_epsilon, expected", [(1.0, 0.1), (0, 0)])
def test_checkpoint_follows_what_a_subclasss_constructor_assigns(
    initial_epsilon, expected, checkpoint_path
):
    saved, agent = AssignsEpsilon(1, 1), AssignsEpsilon(1, 1, initial_epsilon=initial_epsilon)
    saved.end_episode()
    saved.save_checkpoint(checkpoint_path)
    agent.load_checkpoint(checkpoint_path)
    assert agent.epsilon == expected
    assert agent.table is agent.Q


def test_checkpoint_keeps_the_types_of_a_subclasss_attributes(checkpoint_path):
    class WithSlots(fq.Table):
        __slots__ = ("count",)

    values = {"count": 3, "file": True, "model": 0.5, "small": np.int8(2), "log": np.ones((0, 2))}
    values["bonus"] = None
    saved, agent = WithSlots(1, 1), WithSlots(1, 1)
    for name, value in values.items():
        setattr(saved, name, value)
        setattr(agent, name, 9)
    saved.save_checkpoint(checkpoint_path)
    agent.load_checkpoint(checkpoint_path)
    for name, value in values.items():
        assert repr(getattr(agent, name)) == repr(value)


def test_checkpoint_warns_once_of_the_attributes_that_it_omits(checkpoint_path):
    agent = TraceNetwork(2, 2)
    agent.log, agent.model, agent.noise = [], fq.Model(2, 2), np.random.default_rng(0)
    agent.objects, agent.rng = np.array([FailsIfUnpickled()]), np.random.RandomState(0)
    with pytest.warns(UserWarning, match=": log, model, noise, objects, rng$") as caught:
        agent.save_checkpoint(checkpoint_path)
    assert [warning.filename for warning in caught] == [__file__]
    TraceNetwork(2, 2).load_checkpoint(checkpoint_path)


def test_checkpoint_keeps_the_divergence_bound(checkpoint_path):
    env = fq.mdp([[[(1, 1, 0, False)]], [[(1, 1, 0, True)]]], max_steps=1)  # w -> 2w
    make_agent = functools.partial(fq.Single, 2, 1, features=[[1], [2]], weights=[[1]], lr=0.1)
    make_agent().save_checkpoint(checkpoint_path)
    with pytest.raises(fq.DivergenceError):
        for _ in range(20):
            (agent := make_agent()).load_checkpoint(checkpoint_path)
            fq.train(env, agent, episodes=10).agent.save_checkpoint(checkpoint_path)


@cases("fault", ["NaN", "-inf", "too large", "overflow", "frozen NaN", "full disk", "interrupt"])
def test_checkpoint_keeps_the_old_file_if_saving_fails(fault, checkpoint_path, monkeypatch):
    def fail_to_sync(descriptor):
        raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.ENOSPC, "No space")

    env, options = make_baird_problem(0.02)
    agent = fq.Single(7, 7, **options)
    agent.save_checkpoint(checkpoint_path)
    old_content = checkpoint_path.read_bytes()
    expected_error = {"full disk": OSError, "interrupt": KeyboardInterrupt}.get(fault, ValueError)
    if fault == "too large":
        catch_divergence(fq.train, env, agent, episodes=6)
    elif fault == "frozen NaN":
        agent.freeze, agent._frozen_W = 2, agent.W * np.nan
    elif fault == "-inf":
        (agent := fq.Single(7, 7)).W[0, 0] = -np.inf
    elif expected_error is ValueError:
        agent.W[0, 0] = {"NaN": np.nan, "overflow": 1e308}[fault]
    else:
        monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(expected_error, match=None if fault == "interrupt" else "agent.npz"):
        agent.save_checkpoint(checkpoint_path)
    assert [path.read_bytes() for path in checkpoint_path.parent.iterdir()] == [old_content]


def assert_load_fails(agent, path, cause):
    before = pickle.dumps(agent)
    with pytest.raises(ValueError, match=rf"{path.name}.*{cause}"):
        agent.load_checkpoint(path)
    assert pickle.dumps(agent) == before


@cases(
    "agent, cause",
    [
        (fq.Batch(2, 2), "class is Single.*Batch"),
        (DiscardsKeywords(2, 2), "class is Single.*DiscardsKeywords"),
        (fq.Single(3, 2), r"shape is \(2, 2\).*\(3, 2\)"),
        (fq.Single(2, 2, features=np.ones((2, 5))), "feature count is 2.*5"),
        (fq.Single(2, 2, gamma=0.5), r"gamma is 0\.99.*0\.5"),
        (fq.Single(2, 2, weights=[[0, 0], [-np.inf, 0]]), "no action in state 1"),
    ],
)
def test_checkpoint_names_a_mismatch_and_changes_nothing(agent, cause, checkpoint_path):
    fq.Single(2, 2, weights=[[0, 0], [0, -np.inf]]).save_checkpoint(checkpoint_path)
    assert_load_fails(agent, checkpoint_path, cause)


@cases(
    "content, cause",
    [
        (b"", "not a checkpoint"),
        (pickle.dumps(FailsIfUnpickled()), "not a checkpoint"),
        (serialise_array(ZEROS), r"weights=np\.load"),
        (serialise_array(ZEROS, np.savez), "not a checkpoint.*format"),
        (serialise_array(np.array([FailsIfUnpickled()]), np.savez), "not a checkpoint"),
    ],
    ids=["empty", "a pickle", "weights", "another archive", "objects"],
)
def test_checkpoint_rejects_a_file_of_another_kind(content, cause, checkpoint_path):
    checkpoint_path.write_bytes(content)
    assert_load_fails(fq.Single(16, 4), checkpoint_path, cause)


def test_checkpoint_leaves_the_rates_unchanged_if_its_last_attribute_fails(checkpoint_path):
    stored = STORED_AGENT | STORED_TABLE | {"class": "Table", "attribute.Q": [1.0]}
    np.savez(checkpoint_path, **stored)
    assert_load_fails(fq.Table(2, 2, gamma=0.5), checkpoint_path, "weights")


def test_checkpoint_rejects_a_truncated_or_damaged_file(checkpoint_path):
    fq.Table(2000, 1, weights=np.full((2000, 1), 7.0)).save_checkpoint(checkpoint_path)
    content = checkpoint_path.read_bytes()
    damaged = [content[:length] for length in (2, 100, len(content) // 2, len(content) - 1)]
    damaged.append(content.replace(np.float64(7).tobytes(), np.float64(8).tobytes(), 1))
    damaged.append(
        content.replace(
            b"<f8', 'fortran_order': False, 'shape': (2000",
            b"<f2', 'fortran_order': False, 'shape': (2000",
        )
    )
    for each in damaged:
        checkpoint_path.write_bytes(each)
        assert_load_fails(fq.Table(2000, 1), checkpoint_path, "truncated or damaged")


# Format 3, written out. Users have stored such files, so never edit these arrays.
STORED_RNG = (
    '{"bit_generator": "PCG64", "state": {"state": 12345678901234567890123456789012345678, '
    '"inc": %d}, "has_uint32": 0, "uinteger": 0}'
)
STORED_AGENT = {
    "format": 3,
    "gamma": 0.5,
    "weights": [[1.0, 2.0], [4.0, 3.0]],
    "available": [[True, True], [True, False]],
    "visited_states": [0, 1],
    "has_received_mask": True,
    "episode": 7,
    "seed": "1180591620717411303424",
    "acting_rng": STORED_RNG % 3,
    "learning_rng": STORED_RNG % 5,
    "value_scale": 2.0,
    "value_size": 4.0,
}
STORED_SINGLE = {
    "step_count": 5,
    "frozen_weights": [[0.0, 0.0], [8.0, 9.0]],
    "replay_buffer": [[1.0, 0.0, 6.0, 0.0, 1.0]],
}
STORED_MODEL = {
    "visits": [[2.0, 0.0], [1.0, 0.0]],
    "rewards": [[3.0, 0.0], [6.0, -np.inf]],
    "nonterminal_counts": [[0.0, 0.0, 1.0, 2.0]],
    "terminal_counts": [[1.0, 0.0, 0.0, 1.0]],
    "reward_sums": [[0.0, 0.0, 1.0, 3.0], [1.0, 0.0, 0.0, 6.0]],
}
STORED_PLAN = {
    "weights": [[1.0, 2.0], [4.0, -np.inf]],
    "optimistic_V": [2.0, 4.0],
    "visits_for_replan": [[2.2, 0.0], [1.1, 0.0]],
    "steps_until_replan": 9,
    "max_abs_reward": 6.0,
    "max_abs_step_reward": 2.0,
    "max_step_reward": 1.5,
}
STORED_TABLE = {"weights": [[1.0, 2.0], [4.0, -np.inf]], "alpha": 0.25, "initial_alpha": [0.8, 0.5]}
STORED_ATTRIBUTES = {"attribute.visits": [1, 2], "none_attributes": ["bonus"]}
# The class, its settings, its keys, and Q[:, 0] after one more transition.
STORED_CHECKPOINTS = [
    (fq.Table, {}, STORED_TABLE, [2, 4]),
    (fq.Single, {"freeze": 9, "lr": 0.5}, STORED_SINGLE, [7, 4]),
    (fq.Batch, {"freeze": 9, "lr": 0.5, "replay": 9}, STORED_SINGLE, [7, 6]),
    (fq.Sarsa, {"lr": 0.5}, {"next_action": [[0, 0]]}, [5, 4]),
    (fq.Double, {"lr": 0.5}, {"second_weights": [[1.0, 0.0], [4.0, 0.0]]}, [3, 4]),
    (fq.ModelBased, {"lr": 0.5}, STORED_MODEL, [4, 6]),
    (fq.Optimistic, {}, STORED_MODEL | STORED_PLAN, [5, 6]),
    (type("Mine", (fq.Table,), {"bonus": 1.0}), {}, STORED_TABLE | STORED_ATTRIBUTES, [2, 4]),
]


@cases("method, options, own_arrays, expected", STORED_CHECKPOINTS)
def test_checkpoint_opens_format_3_whole(method, options, own_arrays, expected, checkpoint_path):
    stored = STORED_AGENT | own_arrays | {"class": method.__name__}
    np.savez(checkpoint_path, **stored)
    agent = method(2, 2, gamma=0.5, **options)
    agent.load_checkpoint(checkpoint_path)
    assert (agent.episode, agent.seed) == (7, 2**70)
    agent.save_checkpoint(checkpoint_path)
    with np.load(checkpoint_path) as saved:
        assert set(saved) == set(stored)
        for key, value in stored.items():
            assert_array_equal(saved[key], value, key)
            assert re.sub(r"\..*|(?<=initial_).*", "", key) in fq.Agent.save_checkpoint.__doc__
    agent.learn(0, 0, 3.0, 1, False)
    assert_allclose(agent.Q[:, 0], expected)
    assert agent.Q[1, 1] == -np.inf


@cases(
    "index, key, invalid, cause",
    [
        (0, "format", 4, "format 4.*format 3"),
        (0, "weights", [[np.nan, 0], [0, 0]], "weights"),
        (0, "alpha", -1, "alpha"),
        (1, "replay_buffer", [[9, 0, 0, 0, 0]], "state"),
        (3, "next_action", [[0, 2]], "next_action"),
        (4, "second_weights", [0, 0], "second_weights"),
        (5, "terminal_counts", [[0, 0, -1, 1]], "terminal_counts"),
        (6, "episode", -1, "episode"),
    ],
)
def test_checkpoint_names_an_invalid_array(index, key, invalid, cause, checkpoint_path):
    method, options, own_arrays, _ = STORED_CHECKPOINTS[index]
    np.savez(
        checkpoint_path, **STORED_AGENT | own_arrays | {"class": method.__name__, key: invalid}
    )
    assert_load_fails(method(2, 2, gamma=0.5, **options), checkpoint_path, cause)


# ==== Part 3. Environments ====

# ---- Maps ----------------------------------------------------------------------------------------


SPELLINGS = [
    TEXT.lower(),
    TEXT.replace("\n", "\r\n"),
    TEXT.replace("\n", "\r"),
    "\ufeff" + TEXT,
    "\n\n  " + TEXT.replace("\n", "  \n\n\t") + " \n",
    *("\n".join(gap.join(row) for row in ROWS) for gap in (" ", "\t", ",", ";", ", ", "\xa0")),
    *(gap.join(ROWS) for gap in (",", " ", "; ")),
    ";".join(",".join(row) for row in ROWS),
    ", ".join(" ".join(row) for row in ROWS),
    repr(ROWS),
    repr(tuple(ROWS)),
    json.dumps(ROWS, indent=4),
    repr([list(row) for row in ROWS]),
    "\n".join(",".join(f'"{cell}"' for cell in row) for row in ROWS) + "\n,,,\n",
    "# my lake, v1.2\n" + TEXT + "  # the goal",
    "##########\n#\n# SFFF\n#HHHH\n" + TEXT + " # G",
]


def get_map_rows(env):
    return ["".join(row) for row in env.unwrapped.desc.astype(str)]


@cases("text", SPELLINGS)
@cases("form", ["text", Path, str])
def test_lake_reads_maps_as_people_type_and_save_them(text, form, tmp_path):
    (tmp_path / "lake").write_bytes(text.encode())
    assert get_map_rows(fq.lake(text if form == "text" else form(tmp_path / "lake"))) == ROWS


@cases("source", ["4x4", ROWS, map(list, ROWS), np.array(ROWS), gym.make(LAKE).unwrapped.desc])
def test_lake_reads_maps_from_python_objects(source):
    assert get_map_rows(fq.lake(source)) == ROWS


@cases("rows", [["SFG"], ["S", "F", "G"]])
@cases("form", range(5))
def test_lake_reads_one_row_or_one_column(rows, form):
    cells = [list(row) for row in rows]
    sources = rows, cells, repr(rows), repr(cells), "\n".join(map(",".join, rows))
    env = fq.lake(sources[form], slippery=False)
    assert get_map_rows(env) == rows and compute_planner_score(env) == 1


@cases(
    "content, cause",
    [
        (b"SF\n\nFX\nFG", "line 3: 'X'"),
        (b"My lake\nSF\nFG", "line 1: 'M'"),
        (b"SF\nFFG", "line 2: rows of unequal length"),
        (b"SFFF\n#F#F\nFFFG", "line 2: # is not a cell"),
        (b"SFG#F\nFFF#F", "line 1: # is not a cell"),
        (b"# walls\nS F G\n# # #", "line 3: # is not a cell"),
        (b"SG,#F", "line 1: # is not a cell"),
        (b"FF\nFG", "no start"),
        (b"SF\nFF", "no goal"),
        (b"# nothing\n", "empty"),
        ("SF\nFG".encode("utf-16"), "line 1: not UTF-8"),
        ("SF\nF\xe9G".encode("latin-1"), "line 2: not UTF-8"),
    ],
)
def test_lake_names_the_error_in_an_invalid_map(content, cause, tmp_path):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.txt.*{cause}"):
        fq.lake(tmp_path / "bad.txt")


@cases("text", ["SFFFHFFFFFFFFFFG", "sfffhffffffffffg\n", "S F F F H F F F F F F F F F F G"])
@cases("saved", [False, True])
def test_lake_suggests_two_readings_of_a_square_map_on_one_line(saved, text, tmp_path):
    (tmp_path / "map").write_text(text)
    source = tmp_path / "map" if saved else text
    with pytest.raises(ValueError, match="map") as error_info:
        fq.lake(source)
    square, row = re.search(r"write (\S+), or else (\S+)", str(error_info.value)).groups()
    assert [len(get_map_rows(fq.lake(each))) for each in (square, row, [row[1:-1]])] == [4, 1, 1]


def test_lake_sets_its_time_limit_by_the_longer_side():
    limits = [fq.lake(m).spec.max_episode_steps for m in ("SG", "4x4", "8x8", "S" * 9 + "G")]
    assert limits == [100, 100, 200, 250]


# ---- Spaces --------------------------------------------------------------------------------------


def test_numbering_is_row_major_and_follows_the_order_of_a_dict():
    parts = {"b": spaces.Discrete(2, start=5), "a": spaces.MultiBinary(2)}
    states = fq.Numbering(spaces.Dict(**parts))
    assert (states.n, states.number({"a": [1, 0], "b": 6})) == (8, 6)
    assert fq.Numbering(spaces.Dict(parts)).number({"a": [1, 0], "b": 6}) == 5
    assert [states.number(states.element(i)) for i in range(8)] == list(range(8))


def test_numbering_of_blackjack_is_row_major():
    weights = np.zeros((32 * 11 * 2, 2))
    weights[np.ravel_multi_index((11, 10, 0), (32, 11, 2)), 1] = 1
    run = fq.train("Blackjack-v1", weights=weights, episodes=0)
    assert (run.act((11, 10, 0)), run.act((11, 10, 1))) == (1, 0)
    assert -1 < fq.train("Blackjack-v1", episodes=100).returns.mean() < 0.2


def test_numbering_gives_the_order_of_the_rows_of_features():
    cards = gym.make("Blackjack-v1")
    hands = fq.Numbering(cards.observation_space)
    X = [[1, total / 21, ace] for total, _, ace in map(hands.element, range(hands.n))]
    run = fq.train(cards, features=X, lr=0.02)
    assert (run.act((8, 10, 0)), run.act((20, 10, 0))) == (1, 0)


@cases("invalid", [{"a": [1, 0]}, {"a": [1, 2], "b": 5}, {"a": [1, 0], "c": 5}, 3, None, "ab"])
def test_numbering_rejects_what_is_outside_the_space(invalid):
    states = fq.Numbering(spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Discrete(2, start=5)))
    with pytest.raises(ValueError, match="outside"):
        states.number(invalid)


@cases(
    "space",
    [
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([2, 3], start=[1, -1]),
        spaces.MultiDiscrete([[2, 1], [1, 2]]),
        spaces.MultiBinary(2),
        spaces.Box(np.array([100, -1]), np.array([101, 0]), dtype=np.int8),
        spaces.Box(0, 2, (), dtype=int),
        spaces.Tuple([spaces.Discrete(2, start=1), spaces.Tuple([spaces.Discrete(2)])]),
        spaces.Dict(a=spaces.Box(0, 1, (1,), dtype=int), b=spaces.Discrete(3)),
    ],
    ids=str,
)
def test_numbering_lets_any_finite_space_be_trained_scored_and_shown(space):
    env = EchoEnv(space)
    run = pickle.loads(pickle.dumps(fq.train(env, "optimistic", episodes=150)))
    assert_array_equal(run.policy, range(len(run.policy)))
    assert fq.evaluate(env, run.policy, episodes=20) == (1, 0)
    assert env.step(run.act(env.reset()[0]))[1] == 1
    assert "best actions" in fq.show(env, run.Q)
    assert not run.simulated and not env.closed


def test_numbering_gives_a_valid_suggestion_for_a_continuous_space():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="not finite") as error_info:
        fq.train(env)
    suggested_env = eval(re.search(r"gym\.wrappers.*", str(error_info.value))[0])
    run = fq.train(suggested_env, episodes=30)
    assert run.Q.shape == (256, 2) and np.count_nonzero(run.Q.max(1) > 0.1) > 10


TWO_BY_THREE = spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3))


@cases(
    "space, mask, best",
    [
        (spaces.MultiDiscrete([2, 2]), ([1, 0], [1, 1]), [0, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([1, 1, 0])), [0, 1]),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 0, 1, 1, 0]), [0, 1]),
        (spaces.MultiDiscrete([2, 3]), [[1, 1, 0], [1, 0, 0]], [0, 1]),
        (spaces.MultiDiscrete([2, 3]), (1, 0, 0, 0, 1, 0), [1, 1]),
        (TWO_BY_THREE, {"a": [1, 1, 0], "b": [1, 0]}, {"a": 1, "b": 0}),
        *((spaces.MultiDiscrete([2, 2]), form([1, 0, 1, 1]), None) for form in (tuple, np.array)),
        (spaces.MultiDiscrete([2, 2]), np.array([[1, 0], [1, 1]]), None),
    ],
)
def test_numbering_allowed_reads_the_mask_of_a_compound_action(space, mask, best):
    if best is None:
        with pytest.raises(ValueError, match="action_mask"):
            fq.train(ActionSumEnv(space, mask))
    else:
        run = fq.train(ActionSumEnv(space, mask), "optimistic", episodes=30)
        assert_array_equal([run.act(0), run.act(0, mask)], [best, best])


# ---- Tables and arrays ---------------------------------------------------------------------------


def to_object_array(matrices):
    held = np.empty(len(matrices), object)
    held[:] = list(matrices)
    return held


def to_table(P, R):
    S = range(len(R))
    return [[[(P[a, s, t], t, R[s, a], False) for t in S] for a in (0, 1)] for s in S]


def broadcast_rewards(P, R):
    return np.broadcast_to(R.T[..., None], P.shape)


LAYOUTS = {
    "[A,S,S]": lambda P, R: (P, R),
    "[S,A,S]": lambda P, R: (P.swapaxes(0, 1), R),
    "[S,S,A]": lambda P, R: (np.moveaxis(P, 0, 2), R),
    "lists, R like P": lambda P, R: (P.tolist(), broadcast_rewards(P, R)),
    "[S,A,S], R like P": lambda P, R: (P.swapaxes(0, 1), broadcast_rewards(P, R).swapaxes(0, 1)),
    "[S,S,A], R like P": lambda P, R: (
        np.moveaxis(P, 0, 2),
        np.moveaxis(broadcast_rewards(P, R), 0, 2),
    ),
    "table": lambda P, R: [to_table(P, R)],
    "dicts": lambda P, R: [{s: dict(enumerate(row)) for s, row in enumerate(to_table(P, R))}],
    "objects": lambda P, R: (to_object_array(P), R),
    "csr": lambda P, R: ([sparse.csr_matrix(m) for m in P], R),
    "lil and dense": lambda P, R: ((sparse.lil_matrix(P[0]), P[1]), broadcast_rewards(P, R)),
    "coo arrays, R sparse": lambda P, R: (
        to_object_array([sparse.coo_array(m) for m in P]),
        [sparse.csc_array(m) for m in broadcast_rewards(P, R)],
    ),
}


@cases("layout", LAYOUTS)
def test_mdp_reads_every_layout(layout):
    env = fq.mdp(*LAYOUTS[layout](*make_forest(3)))
    assert_allclose(fq.solve(env, 0.9).Q.max(1), [26.244, 29.484, 33.484])


@cases("axis", [0, 1, 2])
def test_mdp_follows_action_axis_when_the_axes_are_equal(axis):
    P, R = make_forest(2)
    cube = fq.mdp(np.moveaxis(P, 0, axis), R, action_axis=axis)
    assert_allclose(fq.Model.from_env(cube).target([[0, 0], [1, 1]], 1), [[0.9, 0], [4.9, 2]])


def test_mdp_keeps_sparse_matrices_sparse():
    S = 20_000
    P = [sparse.eye(S, k=1), sparse.csr_matrix((S, S))]  # the last state has rows of zeros
    Q, peak = measure_peak_megabytes(lambda: fq.solve(fq.mdp(P, np.ones(S)), 0.5).Q)
    assert Q[[0, -2, -1]].tolist() == [[pytest.approx(2), -np.inf], [1.5, -np.inf], [1, 1]]
    assert peak < 30


def test_mdp_reads_a_dense_array_in_under_15_times_its_memory():
    P = np.full((10, 150, 150), 1 / 150)
    env, peak = measure_peak_megabytes(lambda: fq.mdp(P, np.ones(150)))
    assert peak < 15 * P.nbytes / 1e6
    assert fq.evaluate(env, [0] * 150, max_steps=3).mean == pytest.approx(3)


@cases("limit, cause", [("MAX_PAIRS", "n_states"), ("MAX_OUTCOMES", "non-zero")])
@cases("form", [np.array, sparse.csr_matrix])
def test_mdp_applies_its_limits_to_arrays(limit, cause, form, monkeypatch):
    monkeypatch.setattr(fq, limit, 5)
    with pytest.raises(ValueError, match=f"{cause}.*limit of 5"):
        fq.mdp([form(np.identity(3))] * 2, np.ones(3))


@cases("R, V", [([3, 0], [3, 0]), ([3, 5], [8, 5]), ([[[0, 3], [0, 3]]], [3, 0])])
def test_mdp_ends_the_episode_in_a_state_whose_rows_are_zeros(R, V):
    env = fq.mdp([[[0, 1], [0, 0]]], R)
    assert fq.solve(env, 1).Q[:, 0].tolist() == V
    assert fq.train(env, episodes=1).returns.tolist() == V[:1]


def test_mdp_takes_None_in_a_table_as_an_unavailable_action():
    assert fq.solve(fq.mdp([[None, [(1, 0, -1, True)]]])).Q.tolist() == [[-np.inf, -1]]


THIRDS = [[[(0.33, 0, reward, True) for reward in (-100, 0, 100)]]]


@cases("env", [TableEnv(THIRDS), fq.mdp(THIRDS), fq.mdp(np.full((6, 1, 6), 0.17), np.zeros(6))])
def test_mdp_normalises_rounded_probabilities(env):
    assert_allclose(fq.solve(env).Q, 0, atol=1e-12)


def test_mdp_loses_no_reward_to_rounded_probabilities():
    assert fq.ceiling(fq.mdp([[[(0.33, 0, 100, True)] * 3]])) == pytest.approx(100)


def test_mdp_follows_its_start_distribution():
    env = fq.mdp(*make_forest(3), start=[0.25, 0, 0.75], max_steps=1)
    assert fq.evaluate(env, [0, 0, 0]) == (3, 0) and fq.ceiling(env) == 3
    assert fq.train(
        env, episodes=400, epsilon=0, weights=[[9, 0]] * 3
    ).returns.mean() == pytest.approx(3, abs=0.3)


@cases(
    "env",
    [fq.mdp(*make_forest(3), start=[0.5, 0, 0.5]), fq.mdp(make_masked_table()), make_gambler(1)],
)
@pytest.mark.filterwarnings("error")
def test_mdp_passes_gymnasiums_checker(env):
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == 1000


FOREST_P, FOREST_R = make_forest(3)


@cases(
    "args, options, cause",
    [
        (
            (replace_entry(FOREST_P, (1, 2, 0), 0.9), FOREST_R),
            {},
            "state 2, action 1: .* sum to 0.9",
        ),
        (
            (replace_entry(FOREST_P, (1, 2), [1.5, -0.5, 0]), FOREST_R),
            {},
            "state 2, action 1: -0.5 is not a prob",
        ),
        (
            (replace_entry(FOREST_P, (1, 2), np.nan), FOREST_R),
            {},
            "state 2, action 1: nan .* row of zeros",
        ),
        ((replace_entry(FOREST_P.astype(object), (1, 2), None), FOREST_R), {}, "P .* row of zeros"),
        (([[[0, 1], None], [[0, 1], [0, 1]]], [0, 0]), {"action_axis": 1}, "P .* row of zeros"),
        (
            (FOREST_P, replace_entry(FOREST_R, (2, 1), np.nan)),
            {},
            "state 2, action 1: the reward is nan",
        ),
        (
            (FOREST_P, replace_entry(FOREST_R, (2, 1), np.inf)),
            {},
            "state 2, action 1: the reward is inf",
        ),
        (
            (FOREST_P, replace_entry(FOREST_R, 2, -np.inf)),
            {},
            "state 1, action 0: .*state 2, which has no",
        ),
        ((FOREST_P.T, FOREST_R), {}, "sum to .*next state.*transpose"),
        ((FOREST_P, FOREST_R.T), {}, r"R .*\(3, 2\)"),
        ((FOREST_P, 3), {}, r"\bR\b"),
        (([sparse.eye(3), sparse.eye(2)], FOREST_R), {}, r"\bP\b"),
        ((FOREST_P[0], FOREST_R), {}, r"P is \(3, 3\)"),
        ((FOREST_P, FOREST_R), {"action_axis": 1}, "action_axis"),
        (make_forest(2), {}, "action_axis"),
        ((FOREST_P,), {}, r"\bR\b"),
        ((FOREST_P, FOREST_R), {"start": 3}, "start"),
        ((FOREST_P, FOREST_R), {"start": [0.5, 0.1, 0]}, "start"),
        ((FOREST_P, FOREST_R), {"max_steps": 0}, "max_steps"),
        ((make_masked_table(),), {"start": 3}, "state 3, has no available action"),
        ((make_masked_table()[:3],), {}, "state 1, action 0.* 3 is outside"),
        (([[[(1, 0, 0, "False")]]],), {}, "state 0, action 0"),
        (([[[(1, 0, 0, np.nan)]]],), {}, "state 0, action 0: terminated"),
        (({"0": {}},), {}, r"\bP\b"),
        (([{10**9: []}],), {}, "limit"),
        (([[[]]],), {}, "no transitions"),
    ],
)
def test_mdp_names_the_error_in_an_invalid_problem(args, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as error_info:
        fq.mdp(*args, **options)
    assert "\n" not in str(error_info.value) and len(str(error_info.value)) < 160


# ---- The simulator -------------------------------------------------------------------------------


@cases("method", fq.METHODS)
@cases("name", [LAKE, TAXI, CLIFF])
def test_simulator_gives_the_same_run_as_gymnasium(name, method):
    env, episodes = gym.make(name, max_episode_steps=40), 60 if name == LAKE else 6
    fast, real = (fq.train(e, method, episodes=episodes, seed=7) for e in (env, gym.Wrapper(env)))
    assert fast.simulated and not real.simulated
    assert_same_run(fast, real)


@given(draw_lakes(), st.sampled_from(list(fq.METHODS)), st.integers(0, 2**70))
def test_simulator_gives_the_same_run_as_gymnasium_on_random_maps(env, method, seed):
    assert_same_run(*(fq.train(e, method, episodes=8, seed=seed) for e in (env, gym.Wrapper(env))))


def test_simulator_follows_an_edited_P():
    assert fq.evaluate(make_edited_lake(), [0, 0, 0]).mean == pytest.approx(0.33 * 4)
    run = fq.train(make_edited_lake(), episodes=500)
    assert run.simulated and set(run.returns) == {0, 1, 3}
    assert_same_run(run, fq.train(gym.Wrapper(make_edited_lake()), episodes=500))


@cases(
    "outcomes",
    [
        [(1.5, 1, 0, False), (-0.5, 4, 0, False)],
        [(0.99, 1, 0, False)],
        [(1.0, 16, 0, False)],
        [(1.0, 1, np.nan, False)],
        [(1.0, 1)],
    ],
)
@cases("call", [fq.solve, fq.train, fq.ceiling])
def test_simulator_and_solve_reject_an_impossible_P(call, outcomes):
    env = fq.lake()
    env.unwrapped.P[2][1] = outcomes
    with pytest.raises(ValueError, match="state 2, action 1"):
        call(env)


def add_hole_penalty(step):
    def step_with_penalty(*args):
        state, reward, ended, truncated, info = step(*args)
        return state, -1 if ended and not reward else reward, ended, truncated, info

    return step_with_penalty


class HolePenaltyWrapper(gym.Wrapper):
    step = add_hole_penalty(gym.Wrapper.step)


class HolePenaltyLake(FrozenLakeEnv):
    step = add_hole_penalty(FrozenLakeEnv.step)


@cases("how", ["wrapper", "subclass", "instance", "layer", "class"])
def test_simulator_and_solve_are_not_used_when_step_is_changed(how, monkeypatch):
    env = {"wrapper": HolePenaltyWrapper(fq.lake()), "subclass": HolePenaltyLake()}.get(
        how, fq.lake()
    )
    if patched := {"instance": env.unwrapped, "layer": env, "class": FrozenLakeEnv}.get(how):
        monkeypatch.setattr(patched, "step", add_hole_penalty(patched.step))
    runs = fq.train_many(env, seeds=range(45), episodes=2)
    assert not runs.simulated and runs.returns.min() == -1
    assert fq.evaluate(env, [1] * 16, episodes=50).mean < -0.5
    with pytest.raises(ValueError, match=r"P leaves out.*pass"):
        fq.solve(env)


def test_simulator_handles_rain_but_not_a_fickle_passenger():
    if gym.__version__ < "1.2":
        pytest.skip("this gymnasium has no rain and no fickle passenger")
    rainy, fickle = gym.make(TAXI, is_rainy=True), gym.make(TAXI, fickle_passenger=True)
    assert_same_run(fq.train(rainy, episodes=3), fq.train(gym.Wrapper(rainy), episodes=3))
    assert not fq.train(fickle, episodes=1).simulated
    assert fq.evaluate(fickle, fq.solve(TAXI).policy, episodes=50).stderr > 0
    with pytest.raises(ValueError, match="fickle_passenger"):
        fq.solve(fickle)


def test_simulator_is_not_used_when_steps_are_recorded_or_rendered(monkeypatch):
    env = gym.wrappers.RecordEpisodeStatistics(fq.lake())
    assert fq.train(env, episodes=5).lengths.tolist() == list(env.length_queue)
    assert fq.solve(env).policy.tolist() == BEST_POLICY
    frames = []
    monkeypatch.setattr(FrozenLakeEnv, "render", lambda self: frames.append(self.s))
    assert fq.train(fq.lake(render_mode="human"), episodes=2).lengths.sum() + 2 == len(frames)


def test_simulator_is_not_used_when_watch_may_render():
    env, frames = fq.lake(render_mode="ansi"), []
    run = fq.train(env, episodes=3, watch=lambda *_: frames.append((env.unwrapped.s, env.render())))
    assert not run.simulated and len(set(frames)) > 3
    assert fq.train(env, episodes=1).simulated
    assert fq.train(LAKE, episodes=1, watch=lambda *_: None).simulated


# ---- Any gymnasium environment -------------------------------------------------------------------


def test_train_closes_an_environment_that_it_made(monkeypatch):
    env = EchoEnv(spaces.Discrete(2))
    spec = gym.envs.registration.EnvSpec("Echo-v0", lambda: env, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Echo-v0", spec)
    fq.train("Echo-v0", episodes=1)
    assert env.closed


@cases("form", [lambda r: np.array([r]), lambda r: np.array(r, np.float32), np.int8, bool])
def test_train_takes_a_reward_of_any_type(form):
    env = gym.wrappers.TransformReward(fq.lake("SFG"), form)
    assert_same_run(fq.train(env, episodes=9), fq.train(fq.lake("SFG"), episodes=9))


@cases("action", [-1, 4, 0.5, None, True])
@cases("env", [fq.lake(), gym.Wrapper(fq.lake())])
def test_train_rejects_an_impossible_action(env, action):
    agent_class = type(
        "InvalidActionAgent", (RandomStepTable,), {"act": lambda self, state: action}
    )
    with pytest.raises((ValueError, TypeError), match="action"):
        fq.train(env, agent_class, episodes=1)


def test_train_replaces_the_limit_of_an_id_and_bootstraps_after_truncation():
    assert fq.train(TAXI, episodes=1, max_steps=np.int64(250), epsilon=1).lengths[0] == 250
    env = fq.lake("SFG", slippery=False, max_steps=1)
    run = fq.train(env, "table", episodes=1, alpha=1, gamma=0.5, weights=np.ones((3, 4)))
    assert run.Q.min() == 0.5
    env = fq.lake("GSG", slippery=False, max_steps=1)  # terminated and truncated at once
    run = fq.train(env, "table", episodes=30, alpha=1, epsilon=1, weights=np.full((3, 4), 9))
    assert run.Q[1, 0] == run.Q[1, 2] == 1


@cases("inner, outer", [(3, 9), (9, 3)])
def test_train_obeys_the_smallest_time_limit(inner, outer):
    env = gym.wrappers.TimeLimit(gym.make(CLIFF, max_episode_steps=inner), outer)
    assert set(fq.train(env, episodes=5).lengths) == {3}


class SelfTruncating(TableEnv):
    def __init__(self, steps):
        super().__init__([{0: [(1, 0, 1, False)]}])
        self.steps, self.clock = steps, itertools.count(1)

    def step(self, action):
        return 0, 1, False, next(self.clock) % self.steps == 0, {}


def test_train_lets_an_environment_with_no_limit_end_itself(monkeypatch):
    assert fq.train(SelfTruncating(2000), "table", episodes=2).lengths.tolist() == [2000, 2000]
    assert fq.evaluate(SelfTruncating(2000), [0], episodes=2).mean == 2000
    assert fq.evaluate(gym.Wrapper(gym.make(CLIFF)), [0] * 48, episodes=1).mean == -1000
    monkeypatch.setattr(fq, "_MAX_UNLIMITED_STEPS", 3000)
    with pytest.raises(ValueError, match="max_steps"):
        fq.train(SelfTruncating(10**9), "table", episodes=1)


@cases(
    "method, options",
    [
        *((method, {}) for method in AGENTS),
        *(
            (method, {"features": np.identity(4)})
            for method in ("batch", "sarsa", "double", "model")
        ),
        ("table", {"epsilon": 1}),
        ("single", {"replay": 2, "freeze": 5}),
    ],
)
@cases("env", [TableEnv(make_masked_table(), 3), fq.mdp(make_masked_table())])
def test_train_never_takes_nor_bootstraps_from_an_unavailable_action(env, method, options):
    expected_Q = fq.solve(fq.mdp(make_masked_table()), 0.9).Q
    options = {"episodes": 300, "gamma": 0.9, **options}
    run = fq.train(env, method, **options)
    assert run.policy[:3].tolist() == [2, 0, 1]
    assert_array_equal(np.isinf(run.Q), np.isinf(expected_Q))
    assert run.Q[0, 2] == pytest.approx(expected_Q[0, 2], abs=0.6)  # a leak would make it -2
    assert fq.evaluate(env, run.policy, episodes=3).mean == -5
    assert_same_run(run, fq.train(gym.Wrapper(env), method, **options))


def test_train_keeps_masks_in_saved_weights_and_across_seeds(tmp_path):
    env = make_gambler(1)
    run = fq.train(env, "table", episodes=5, seed=3)
    assert_same_run(run, fq.train(gym.Wrapper(env), "table", episodes=5, seed=3))
    assert_same_run(run, fq.train_many(env, "table", episodes=5, seeds=range(50)), 3)
    assert run.policy[1:100].min() > 0 and "best actions" in fq.show(env, run.Q)
    run = fq.train(TableEnv(make_masked_table(), 3), episodes=50)
    np.save(tmp_path / "W.npy", run.W)
    loaded = fq.train(
        TableEnv(make_masked_table(), 3), episodes=0, weights=np.load(tmp_path / "W.npy")
    )
    assert_array_equal(loaded.Q, run.Q)
    assert fq.explain(run.W, 0, 2, -2, 2, False).target == -2 + 0.99 * run.Q[2, 1]


@cases(
    "masks, cause",
    [([[1, 1], [1, 0]], "changed"), ([[0, 0]], ""), ([[1]], ""), ([[0, -np.inf]], "")],
)
def test_train_rejects_an_invalid_mask(masks, cause):
    env, cycle = TableEnv([dict.fromkeys((0, 1), ((1, 0, 0, False),))]), itertools.cycle(masks)
    env.build_info = lambda: {"action_mask": next(cycle)}
    with pytest.raises(ValueError, match=f"action_mask.*{cause}"):
        fq.train(env, episodes=1, max_steps=5)


def test_train_follows_masks_through_a_wrapper_that_renumbers_the_states():
    class Swapped(gym.Wrapper):
        def reset(self, **options):
            state, info = self.env.reset(**options)
            return 1 - state, info

    env = Swapped(fq.mdp([[[(1, 0, 0, True)], [(1, 0, 1, True)]], [[(1, 1, 0, True)], []]]))
    assert fq.evaluate(env, fq.train(env, "optimistic", episodes=20)).mean == 1


@cases("make", [fq.mdp, lambda P: TableEnv(P, 2)])
@cases("held", [True, False])
def test_train_rejects_weights_that_mask_an_offered_action(held, make):
    run = fq.train(fq.mdp([[[(1, 0, 1, True)], []]]), episodes=9)
    env = make([{0: [(1, 0, 1, True)], 1: [(1, 0, 5, True)]}])
    options = {"method": run.agent} if held else {"weights": run.W}
    with pytest.raises(ValueError, match="unavailable") as error_info:
        fq.train(env, **options)
    W = eval(str(error_info.value).partition("weights=")[2], {"np": np, "W": run.W})
    assert_allclose(fq.train(env, weights=W, episodes=200, epsilon=1).Q, [[1, 5]], 1e-3)


def test_train_loads_weights_for_an_environment_that_has_only_spaces():
    stub = gym.Env()
    stub.observation_space = stub.action_space = spaces.Discrete(2)
    run = fq.train(stub, weights=[[0, 1], [1, 0]], episodes=0)
    assert (run.act(0), run.act(0, [1, 0])) == (1, 0)


# ==== Part 4. Models and planning ====

# ---- The transition tensor -----------------------------------------------------------------------


@cases("invalid", ["False", np.nan, 2, None])
def test_model_add_rejects_an_invalid_transition_and_counts_nothing(invalid):
    model = fq.Model(2, 2)
    model.add(1, 0, 1.0, 0, False)
    model.add(1.0, np.float64(0), 3, 0.0, 0)
    model.add(1.0, 1.0, 5.0, 1.0, 1.0)
    with pytest.raises(TypeError, match="terminated"):
        model.add(1, 0, 1.0, 0, invalid)
    with pytest.raises(ValueError, match="reward"):
        model.add(1, 0, np.inf, 0, False)
    assert model.visits.tolist() == [[0, 0], [2, 1]]
    assert model.target(np.ones((2, 2)), 1).tolist() == [[0, 0], [3, 5]]


def test_model_stays_consistent_if_add_is_interrupted():
    def interrupt_after(line_count):
        def trace_line(frame, event, _):
            if event == "line" and next(counter) == line_count:
                raise KeyboardInterrupt
            return trace_line

        counter = itertools.count()
        is_traced = "find_entry", "_extend_with_zeros"
        return lambda frame, *_: trace_line if frame.f_code.co_name in is_traced else None

    previous_trace = sys.gettrace()
    for line_count in range(20):
        model = fq.Model(3, 1)
        with pytest.raises(KeyboardInterrupt):
            try:
                sys.settrace(interrupt_after(line_count))
                model.add(0, 0, 2.0, 1, False)
            finally:
                sys.settrace(previous_trace)
        model.add(1, 0, 3.0, 2, False)
        model.add(0, 0, 2.0, 1, False)
        assert model.target([[0], [10], [100]], 1).tolist() == [[12], [103], [0]]
        assert model.tensor()[1].sum() == 5


@given(rngs, st.integers(1, 4))
def test_model_target_matches_the_dense_formula(rng, sweeps):
    model, log = make_random_model(rng)
    S, A = model.n_states, model.n_actions
    N, reward_sums, continued = np.zeros((3, S, A, S))
    for s, a, r, s2, ended in log:
        N[s, a, s2] += 1
        reward_sums[s, a, s2] += r
        continued[s, a, s2] += not ended
    visits = np.maximum(N.sum(-1, keepdims=True), 1)
    P, R, C = N / visits, reward_sums / np.maximum(N, 1), continued / visits
    assert_allclose(model.tensor(), (P, R, C))
    Q = T = rng.normal(size=(S, A))
    for _ in range(sweeps):
        T = (P * R).sum(-1) + 0.9 * C @ T.max(-1)
    assert_allclose(model.target(Q, 0.9, sweeps), T, atol=1e-12)


@cases("gamma", [0, 0.5, 0.99, 1])
def test_model_target_and_solve_match_a_closed_form(gamma):
    model = fq.Model(2, 1)
    for transition in (0, 0, 1, 0, False), (0, 0, 0, 1, False), (1, 0, 3, 1, True):
        model.add(*transition)
    assert model.target([[2], [4]], gamma).tolist() == [[0.5 + 3 * gamma], [3]]
    assert_allclose(fq.solve(model, gamma).Q[:, 0], [(1 + 3 * gamma) / (2 - gamma), 3], rtol=1e-6)


def test_model_from_env_returns_an_independent_copy():
    env = fq.mdp(*make_forest(3))
    before = fq.solve(env).Q
    fq.Model.from_env(env).add(0, 0, 100.0, 0, True)
    assert_array_equal(fq.solve(env).Q, before)


def test_modelbased_gives_an_unavailable_action_no_gradient():
    agent = fq.ModelBased(2, 2, features=[[1], [1]], weights=[[0, 5]])
    agent.restrict(0, [1, 0])
    agent.learn(1, 1, 5.0, 1, True)
    assert agent.W.tolist() == [[0, 5]]


@cases("features", [None, np.identity(16)])
def test_modelbased_keeps_the_loaded_values_of_unvisited_pairs(features):
    Q = fq.solve(LAKE).Q
    run = fq.train(LAKE, "model", weights=Q, features=features, episodes=5)
    is_unvisited = run.agent.model.visits == 0
    assert Q[is_unvisited].any()
    assert_array_equal(run.Q[is_unvisited], Q[is_unvisited])


def test_modelbased_never_bootstraps_from_an_unavailable_action_in_a_later_sweep():
    agent = fq.ModelBased(2, 2, weights=[[0, 0], [-8, -np.inf]], sweeps=3, lr=0.5, gamma=0.5)
    agent.learn(0, 0, 1.0, 1, False)
    assert agent.Q[0, 0] == -3


def test_modelbased_bootstraps_from_an_unvisited_pair_in_every_sweep():
    agent = fq.ModelBased(2, 1, weights=[[0], [8]], sweeps=3, lr=0.5, gamma=0.5)
    agent.learn(0, 0, 1.0, 1, False)
    assert agent.Q.tolist() == [[5], [8]]


# ---- Planning ------------------------------------------------------------------------------------


@cases(
    "name, value, score, best",
    [
        (LAKE, 0.542026, 0.740165, 0.744190),
        ("FrozenLake8x8-v1", 0.414640, 0.862955, 0.913220),
        (TAXI, 6.327464, 7.93, 7.93),
        (CLIFF, -12.247898, -13, -13),
    ],
)
def test_solve_evaluate_and_ceiling_match_known_values(name, value, score, best):
    env = gym.make(name)
    Q, policy, _ = fq.solve(env)
    assert env.unwrapped.initial_state_distrib @ Q.max(1) == pytest.approx(value, abs=1e-6)
    assert fq.evaluate(env, policy) == (pytest.approx(score, abs=1e-6), 0)
    assert fq.ceiling(env) == pytest.approx(best, abs=1e-6)


def compute_exact_values(table, policy, gamma):
    """V of a policy by elimination in fractions. At gamma = 1, an unbounded value is about 1e40."""
    S, gamma = len(table), Fraction(gamma) - Fraction(gamma == 1, 10**40)
    rows = [[Fraction(i == j) for j in range(S + 1)] for i in range(S)]
    for s, row in enumerate(rows):
        for p, s2, reward, terminated in table[s][policy[s]]:
            row[S] += p * Fraction(reward)
            row[s2] -= p * gamma * (not terminated)
    for i, j in itertools.permutations(range(S), 2):
        factor = rows[j][i] / rows[i][i]
        rows[j] = [x - factor * y for x, y in zip(rows[j], rows[i], strict=True)]
    return np.array([float(row[S] / row[i]) for i, row in enumerate(rows)])


def make_small_problem(rng, learned, integer_rewards=False, cost=0):
    """A model and its table, with gains, losses, zero-reward cycles and absorbing states."""
    S, A = rng.integers(2, 5), rng.integers(1, 4)
    model, table = fq.Model(S, A), [[[] for _ in range(A)] for _ in range(S)]
    absorbing, zero_reward_rate = rng.random(S) < 0.2, rng.random()
    for s, a in np.ndindex(S, A):
        n = 1 if absorbing[s] else int(rng.integers(1, 4))
        has_zero_reward = absorbing[s] or rng.random() < zero_reward_rate / 2
        if not learned and a and rng.random() < 0.15:
            continue  # unavailable
        for _ in range(n):
            s2 = s if absorbing[s] else int(rng.integers(S))
            reward = (
                0.0
                if has_zero_reward
                else rng.integers(-1, 2).item()
                if integer_rewards
                else rng.normal(-0.4)
            )
            reward -= cost * (not absorbing[s])
            terminated = not has_zero_reward and rng.random() < (0.1 if integer_rewards else 0.35)
            table[s][a].append((Fraction(1, n), s2, reward, terminated))
            model.add(s, a, reward, s2, terminated)
    return model if learned else fq.Model.from_env(fq.mdp(table)), table


def compute_all_policy_values(table, gamma):
    choices = [[a for a, outcomes in enumerate(moves) if outcomes] for moves in table]
    return {
        policy: compute_exact_values(table, policy, gamma) for policy in itertools.product(*choices)
    }


def check_planner(seed, gamma, integer_rewards=False, cost=0):
    model, table = make_small_problem(np.random.default_rng(seed), seed % 2, integer_rewards, cost)
    values = compute_all_policy_values(table, gamma)
    best = np.max(list(values.values()), 0)
    slow = gamma == 0.999999 or abs(best).max() > 1e20
    for method in (None, "policy") if slow else (None, "policy", "value"):
        if abs(best).max() > 1e20:
            with pytest.raises(ValueError, match="without bound"):
                fq.solve(model, gamma, method=method)
            continue
        Q, policy, _ = fq.solve(model, gamma, method=method)
        assert_array_equal(Q.argmax(1), policy)
        for V in Q.max(1), values[tuple(policy)], model.value(policy, gamma):
            assert_allclose(
                V,
                best,
                rtol=1e-6,
                atol=1e-6 if integer_rewards else 1e-12,
                err_msg=f"seed {seed}, {method}",
            )


@cases("cost", [0, 1])
@cases("gamma", [0, 0.9, 0.999999, 1])
def test_solve_finds_the_best_values_and_a_policy_that_attains_them(gamma, cost):
    for seed in range(60):
        check_planner(seed, gamma, cost=cost)


def renumber_states(table, order):
    """The same problem with state s as order[s]. A random order leaves no blocks to invert."""
    moves = [[[(p, order[t], r, end) for p, t, r, end in each] for each in row] for row in table]
    return [moves[s] for s in np.argsort(order)]


@cases(
    "gamma, integer_rewards, cost, states, shuffled",
    [
        (0.9, False, 0, 4100, True),  # too large for the linear solver
        (0.999, False, 1, 600, True),  # one block
        (0.999999, False, 0, 1500, False),  # many blocks
        (1, False, 1, 1500, False),
        (1, False, 0, 4100, False),
        (1, True, 0, 1500, False),  # loops whose rewards cancel
    ],
)
@cases("method", [None, "policy"])
def test_solve_matches_exact_values_on_many_small_problems_joined_together(
    method, gamma, integer_rewards, cost, states, shuffled
):
    rng, parts, table, best = np.random.default_rng(states), [], [], []
    while len(parts) < 60:
        _, part = make_small_problem(rng, False, integer_rewards, cost)
        V = np.max(list(compute_all_policy_values(part, gamma).values()), 0)
        parts += [(part, V)] * bool(abs(V).max() < 1e20)
    while len(table) < states:
        part, V = parts[rng.integers(60)]
        table += renumber_states(part, len(table) + np.arange(len(part)))
        best += V.tolist()
    order = rng.permutation(len(table)) if shuffled else np.arange(len(table))
    model = fq.Model.from_env(fq.mdp(renumber_states(table, order)))
    Q, policy, _ = fq.solve(model, gamma, method=method)
    for V in Q.max(1), model.value(policy, gamma):
        assert_allclose(V[order], best, rtol=1e-6, atol=1e-6 if integer_rewards else 1e-12)


@cases("method", [None, "value", "policy"])
@cases("smallest_stake", [0, 1])
def test_solve_matches_the_gamblers_problem(smallest_stake, method):
    env = make_gambler(smallest_stake)
    Q, policy, _ = fq.solve(env, 1, method=method)
    assert_allclose(Q.max(1)[[25, 50, 75]], [0.16, 0.4, 0.64])
    assert policy[1:100].min() > 0 and Q[10, 11] == -np.inf
    assert fq.evaluate(env, policy).mean == pytest.approx(0.4) == fq.ceiling(env)


def test_solve_matches_the_four_by_three_world():
    cells = [(x, y) for x in range(4) for y in range(3) if (x, y) != (1, 1)]
    exits, moves = {(3, 2): 1, (3, 1): -1}, [(0, 1), (1, 0), (0, -1), (-1, 0)]
    P, R = np.zeros((12, 4, 12)), [exits.get(cell, -0.04) for cell in cells] + [0]
    P[11, :, 11] = 1
    for (s, (x, y)), a in itertools.product(enumerate(cells), range(4)):
        for turn, p in (-1, 0.1), (0, 0.8), (1, 0.1):
            dx, dy = moves[(a + turn) % 4]
            there = cells.index((x + dx, y + dy)) if (x + dx, y + dy) in cells else s
            P[s, a, 11 if (x, y) in exits else there] += p
    env = fq.mdp(P, R)
    V = fq.solve(env, 1).Q.max(1)
    assert_allclose(V[[0, cells.index((2, 2))]], [0.705, 0.918], atol=5e-4)
    assert fq.train(env, "optimistic", episodes=30).lengths[-1] < 1000  # the last state ends it


def test_solve_reads_a_users_own_P():
    env = EchoEnv(spaces.Discrete(2, start=5))
    env.P = {s: {a: [(1.0, 6, s * (a == 6), s == 6)] for a in (5, 6)} for s in (5, 6)}
    assert fq.solve(env, 0.5).Q.tolist() == [[3, 8], [0, 6]]


def test_solve_gives_one_residual_for_each_iteration():
    model = fq.Model.from_env(LAKE)
    value, policy = (fq.solve(model, method=method) for method in ("value", "policy"))
    assert_allclose(value.Q, model.target(np.zeros((16, 4)), sweeps=len(value.residuals)))
    assert_allclose(value.Q, policy.Q, rtol=1e-6)
    assert len(policy.residuals) < 10 < 400 < len(value.residuals)
    slow = fq.solve(fq.mdp([[[(1, 0, 1, False)]]]), 0.9999999, method="value")
    assert slow.Q.item() == pytest.approx(1e7, rel=1e-6)


@pytest.fixture
def planner_calls(monkeypatch):
    """A count of the planner's sweeps and inverses."""
    counts = collections.Counter()
    for name in "_compute_bellman_backup", "_make_solver":
        call = getattr(fq, name)
        monkeypatch.setattr(fq, name, lambda *a, n=name, f=call: counts.update([n]) or f(*a))
    return counts


@cases("gamma", [0.999, 1])
@cases("probability", [1, 0.2])
def test_solve_needs_few_sweeps_and_solves_on_a_corridor_with_step_costs(
    gamma, probability, planner_calls
):
    on = [
        [(probability, min(s + 1, 999), -1, s == 999), (1 - probability, s, -1, False)]
        for s in range(1000)
    ]
    Q, policy, _ = fq.solve(
        fq.mdp([[[(1, max(s - 1, 0), -1, False)], on[s]] for s in range(1000)]), gamma
    )
    cells, each = np.arange(1000, 0, -1), probability * gamma / (1 - (1 - probability) * gamma)
    assert_allclose(
        Q.max(1), -cells / probability if gamma == 1 else (each**cells - 1) / (1 - gamma), 1e-6
    )
    assert (
        policy.all()
        and planner_calls["_compute_bellman_backup"] < 3000 / probability
        and planner_calls["_make_solver"] < 20
    )


def test_solve_needs_fewer_full_sweeps_than_value_iteration_on_a_lake(planner_calls):
    model = fq.Model.from_env(fq.lake(generate_random_map(30, 0.9, seed=1)))
    default, reference = (fq.solve(model, method=method) for method in (None, "value"))
    assert_allclose(default.Q, reference.Q, rtol=1e-6)
    assert (
        len(default.residuals) < len(reference.residuals) / 4 and planner_calls["_make_solver"] <= 1
    )


def test_solve_keeps_the_relative_accuracy_of_tiny_values():
    corridor = fq.lake(["HS" + "F" * 399 + "G"], slippery=False)
    assert fq.solve(corridor, 0.9).Q[1].max() == pytest.approx(0.9**399, rel=1e-6, abs=0)
    assert fq.evaluate(corridor, fq.solve(corridor, 0.9).policy).mean == 1
    Q, policy, _ = fq.solve(make_lake_with_rewards((1e-20, 0, 0)))
    assert_allclose(Q, 1e-20 * fq.solve(LAKE).Q, rtol=1e-6)
    assert policy.tolist() == BEST_POLICY


def test_solve_handles_a_long_cycle_with_gamma_near_one():
    cycle = fq.mdp([[[(1, (s + 1) % 500, s == 0, False)]] for s in range(500)])
    assert fq.solve(cycle, 0.999999).Q[0, 0] == pytest.approx(2000.499, abs=1e-3)


def test_solve_handles_a_large_forest_with_gamma_near_one():
    P, R = make_forest(500)
    Q, policy, residuals = fq.solve(fq.mdp(P, R), 0.999999)
    s = np.arange(500)
    V = np.linalg.solve(np.identity(500) - 0.999999 * P[policy, s], R[s, policy])
    assert_allclose(Q.max(1), V, rtol=1e-6)
    assert ((R + 0.999999 * (P @ V).T).max(1) - V).max() < 1e-8 and len(residuals) < 300


@cases("gamma", [0.99999, 0.999999])
def test_solve_extrapolates_a_nonterminating_reward(gamma):
    Q, _, residuals = fq.solve(fq.mdp([[[(1, 0, 1, False)]]]), gamma)
    assert Q.item() == pytest.approx(1 / (1 - gamma), rel=1e-9) and len(residuals) < 210


def test_solve_extrapolates_a_nonterminating_problem_too_large_for_the_linear_solver():
    P = [[[(0.5, 0, 1, False), (0.5, s // 2, 0, False)]] for s in range(4100)]
    Q, _, residuals = fq.solve(fq.mdp(P), 0.999999)
    assert_allclose(Q, 500_000, rtol=1e-6)
    assert len(residuals) < 20


@cases("gamma", [0.9, 1])
def test_solve_needs_little_memory_when_one_pair_has_many_outcomes(gamma):
    S = 4100
    P = [[[(1, s // 2, -1, s == 1)], [(1, s, -1, False)]] for s in range(S)]
    P[0][0] = [(1 / (S - 1), s, -1, False) for s in range(1, S)]
    steps = np.array([s.bit_length() for s in range(1, S)])
    V = -steps if gamma == 1 else -(1 - gamma**steps) / (1 - gamma)
    (Q, policy, _), peak = measure_peak_megabytes(lambda: fq.solve(fq.mdp(P), gamma))
    assert_allclose(Q.max(1), [gamma * V.mean() - 1, *V], rtol=1e-6)
    assert not policy.any() and peak < 20


def test_solve_reports_a_problem_too_slow_for_sweeps_and_too_large_for_the_solver(monkeypatch):
    monkeypatch.setattr(fq, "_MAX_SOLVER_SIZE", 0)
    with pytest.raises(ValueError, match=r"gamma.*nearby numbers"):
        fq.solve(fq.mdp([[[(1, 1, 1, False)]], [[(1, 0, 0, False)]]]), 0.999999)


@cases("reward", [1, -1])
def test_solve_reports_unbounded_values(reward):
    model = fq.Model(1, 1)
    model.add(0, 0, reward, 0, False)
    with pytest.raises(ValueError, match="without bound"):
        fq.solve(model, gamma=1)


def test_solve_reports_a_rewarding_self_loop_in_a_large_problem_without_sweeping(planner_calls):
    successors = np.random.default_rng(0).integers(5000, size=5000).tolist()
    P = [[[(0.9, s2, 0, False), (0.1, s2, 1, True)]] for s2 in successors]
    P[7].append([(0.5, 7, 3, False), (0.5, 7, -1, False)])
    with pytest.raises(ValueError, match="without bound"):
        fq.solve(fq.mdp(P), 1)
    assert not planner_calls


@cases("cost", [0, 1])
def test_solve_at_gamma_one_matches_a_long_random_walk(cost):
    S, s = 5000, np.arange(5000)
    walk = [
        [[(0.5, t % S, (t == S) - cost, t in (-1, S)) for t in (i - 1, i + 1)]] for i in range(S)
    ]
    expected = (s + 1) / (S + 1) - cost * (s + 1) * (S - s)
    assert_allclose(fq.solve(fq.mdp(walk), 1).Q[:, 0], expected, rtol=1e-6)


def test_solve_at_gamma_one_handles_a_very_rare_termination():
    env = fq.mdp([[[(1 - 1e-9, 0, -1, False), (1e-9, 0, -1, True)]]])
    assert fq.solve(env, 1).Q.item() == pytest.approx(-1e9, rel=1e-6)


@given(draw_lakes())
def test_solve_at_gamma_one_gives_a_policy_that_attains_its_values(env):
    Q, policy, _ = fq.solve(env, gamma=1)
    probability = env.unwrapped.initial_state_distrib @ Q.max(1)
    assert fq.evaluate(env.unwrapped, policy, max_steps=10**5).mean == pytest.approx(probability)


def test_solve_at_gamma_one_crosses_the_lake_without_slipping():
    env = fq.lake(slippery=False)
    assert fq.evaluate(env, fq.solve(env, gamma=1).policy, max_steps=6).mean == 1


@cases("method", [None, "value", "policy"])
def test_solve_at_gamma_one_collects_a_reward_rather_than_waiting(method):
    rest = [(1, 1, 0, False)]
    env = TableEnv([[[(1, 0, 0, False)], [(1, 1, 1, False)]], [rest, rest]])
    Q, policy, _ = fq.solve(env, 1, method=method)
    assert (Q[0].tolist(), policy[0]) == (pytest.approx([1, 1], abs=1e-15), 1)
    unflagged = TableEnv(copy.deepcopy(fq.lake().unwrapped.P))
    for s, a in np.ndindex(16, 4):
        unflagged.P[s][a] = [(p, s2, r, False) for p, s2, r, _ in unflagged.P[s][a]]
    policy = fq.solve(unflagged, 1, method=method).policy
    assert fq.Model.from_env(LAKE).value(policy, 1)[0] == pytest.approx(14 / 17)
    costly = make_lake_with_rewards((1, -100, -0.001), "SHG", slippery=False)
    assert fq.solve(costly, 1, method=method).Q[0].max() == -100


def test_solve_at_gamma_one_declines_a_gain_that_a_larger_loss_follows():
    model = fq.Model(2, 2)
    model.add(0, 0, 0, 0, False)  # waiting is free
    model.add(0, 1, 1, 1, False)
    for action in 0, 1:
        model.add(1, action, -2, 1, True)
    assert fq.solve(model, gamma=1).Q.tolist() == [[0, -1], [-2, -2]]


def test_solve_at_gamma_one_sees_a_loss_beyond_zero_reward_steps():
    P = [[[(1, 0, 0, False)], [(1, 1, 1, False)]], [[(1, 2, 0, False)]], [[(1, 2, -2, True)]]]
    assert fq.solve(fq.mdp(P), gamma=1).Q[0].tolist() == [0, -1]


def test_solve_at_gamma_one_handles_a_cycle_whose_rewards_cancel():
    leave, down = (
        [(0.75, 0, 0, False), (0.25, 1, -1, True)],
        [(0.5, 0, -1, False), (0.5, 1, 0, False)],
    )
    up, wait = [(0.5, 1, 1, False), (0.5, 0, 0, False)], [(1, 0, 0, False)]
    model = fq.Model.from_env(fq.mdp([[leave, down], [up, wait]]))
    Q, policy, _ = fq.solve(model, 1)
    assert policy.tolist() == [1, 0]
    assert_allclose([Q.max(1), model.value(policy, 1)], [[-0.5, 0.5]] * 2, rtol=1e-6)
    for seed in range(100):  # integer rewards often cancel
        check_planner(seed, 1, integer_rewards=True)


@cases("probability", [0.5, 0.1, 0.03, 0.01])
@cases("ring", [3, 11, 40])
def test_solve_at_gamma_one_never_enters_a_zero_reward_cycle_through_rounding(probability, ring):
    P = [[[(1, s, 0, True)]] for s in range(600)]
    P[0] = [[(1, 599, 1, False)], [(1, 1, 0, False)]]
    P[1 : ring + 1] = [[[(1, (s + 1) % (ring + 1), 0, False)]] for s in range(1, ring + 1)]
    P[599] = [[(probability, 599, -0.5, True), (1 - probability, 599, 0, False)]]
    Q, policy, _ = fq.solve(fq.mdp(P), 1)
    assert (Q[0, 0], policy[0]) == (pytest.approx(0.5), 0)


@cases("gain, length, gamma, method", [(0, 30, 0.999, None), (1, 1, 1, None), (0, 1, 1, "policy")])
def test_solve_prefers_waiting_to_a_loss_without_the_linear_solver(
    gain, length, gamma, method, planner_calls, monkeypatch
):
    monkeypatch.setattr(fq, "_MAX_SOLVER_SIZE", 0)
    P = [[[(1, 1, gain, False)], [(1, 0, 0, False)]]]
    P += [[[(1, s + 1, 0, False)]] for s in range(1, length)] + [[[(1, 0, -2, True)]]]
    Q, policy, _ = fq.solve(fq.mdp(P), gamma, method=method)
    assert_allclose(Q[0], [gain - 2 * gamma**length, 0])
    assert policy[0] == 1 and planner_calls["_compute_bellman_backup"] < 200


def test_solve_is_pessimistic_about_untried_actions():
    model = fq.Model(4, 1)
    model.add(0, 0, 1.0, 1, False)
    model.add(2, 0, -10.0, 2, True)
    assert_allclose([fq.solve(model).Q[:, 0], model.value([0] * 4)], [[-989, -1000, -10, 0]] * 2)


@given(rngs, st.sampled_from([0.5, 0.99]))
def test_solve_never_prefers_an_untried_action(rng, gamma):
    model, _ = make_random_model(rng)
    tried = model.visits > 0
    assert_array_equal(tried[range(len(tried)), fq.solve(model, gamma).policy], tried.any(1))


@cases("gamma", [0.99, 1])
@cases("detour", [False, True])
def test_solve_crosses_the_cliff_from_one_perfect_episode(gamma, detour):
    model, P, state = fq.Model(48, 4), gym.make(CLIFF).unwrapped.P, 36
    for action in [0, *[1] * 11, 2]:
        _, next_state, reward, ended = P[state][action][0]
        model.add(state, action, reward, next_state, ended)
        state = next_state
    if detour:
        model.add(24, 0, -1, 12, False)  # to a state about which nothing is known
    assert fq.evaluate(CLIFF, fq.solve(model, gamma).policy).mean == -13


def test_solve_values_a_learned_zero_reward_cycle_at_zero():
    model = fq.Model(2, 2)
    model.add(0, 0, 0, 0, False)
    model.add(0, 1, -1, 1, True)
    Q, policy, _ = fq.solve(model, 1)
    assert (Q[0].tolist(), policy[0]) == ([0, -1], 0)


def make_grid_world(height, width, cost, slip=0.0, wall_factor=1):
    """Each reward is `cost`, or `wall_factor` times that at a wall, until the bottom right cell."""
    goal, moves = height * width - 1, [(0, -1), (1, 0), (0, 1), (-1, 0)]

    def make_outcome(probability, s, direction):
        (y, x), (dy, dx) = divmod(s, width), moves[direction % 4]
        there = s + dy * width + dx if 0 <= y + dy < height and 0 <= x + dx < width else s
        return probability, there, cost * (wall_factor if there == s else 1), there == goal

    def list_outcomes(s, action):
        side = slip * (1 + s % 7) / 7  # so that the mean rewards are rounded in different ways
        turns = [(side, -1), (1 - 2 * side, 0), (side, 1)] if slip else [(1, 0)]
        return [make_outcome(probability, s, action + turn) for probability, turn in turns]

    P = [[list_outcomes(s, action) for action in range(4)] for s in range(goal + 1)]
    return fq.mdp(P, max_steps=4000)


@cases(
    "height, width, cost, wall_factor, gamma",
    [(1, 2000, -1, 1, 0.99), (100, 100, -1, 1, 0.9), (1, 300, -0.04, 5, 0.1), (9, 40, -3, 2, 0.5)],
)
def test_solve_reaches_a_distant_goal_when_every_step_costs(
    height, width, cost, wall_factor, gamma
):
    env = make_grid_world(height, width, cost, wall_factor=wall_factor)
    Q, policy, _ = fq.solve(env, gamma)
    assert fq.evaluate(env, policy).mean == pytest.approx(cost * (height + width - 2))
    assert_array_equal(Q.argmax(1), policy)
    assert Q[0].max() == pytest.approx(cost / (1 - gamma))


def make_cost_corridor(costs):
    """Action 1 advances and action 0 goes back. Each step from state s costs `costs[s]`."""
    last = len(costs) - 1
    return [
        [[(1, max(s - 1, 0), -cost, False)], [(1, min(s + 1, last), -cost, s == last)]]
        for s, cost in enumerate(costs)
    ]


@cases("costs, length, gamma", [([2, 1], 300, 0.9), (range(12, 0, -1), 60, 0.3)])
def test_solve_crosses_regions_with_different_step_costs(costs, length, gamma):
    env = fq.mdp(make_cost_corridor(np.repeat(costs, length)))
    assert fq.evaluate(env, fq.solve(env, gamma)).mean == -length * sum(costs)


def test_solve_keeps_the_unshifted_policy_where_values_are_tiny():
    P = make_cost_corridor([1] * 40)
    P += [[[], [(1, min(s + 1, 139), s == 139, s == 139)]] for s in range(40, 140)]
    P[40][0] = [(1, 0, 0, True)]  # it returns 0, and action 1 returns 0.5 ** 99
    assert fq.solve(fq.mdp(P), 0.5).policy.all()


def test_solve_gives_weights_that_score_as_its_policy_at_gamma_one():
    env = fq.lake("8x8")
    run = fq.train(env, weights=fq.solve(env, 1).Q, episodes=0)
    assert fq.evaluate(env, run).mean == pytest.approx(0.886, abs=5e-4)


def test_solve_rejects_a_zero_reward_cycle_while_another_state_improves():
    # The rewards from state 0 nearly cancel, so rounding favours the cycle through state 1.
    P = [
        [[(1, 2, 1e6, False)], [(1, 1, 0, False)]],
        [[(1 - 0.99, 0, 0, False), (0.99, 1, 0, False)]],
        [[(0.5, 2, 1e-6 - 1e6, True), (0.5, 2, 0, False)]],
        [[(1, 0, 1, True)], [(1, 4, 0, False)]],  # action 1 is better only with no discount
        [[(1, 0, 1 + 5e-10, True)]],
    ]
    assert fq.solve(fq.mdp(P), 1).policy.tolist() == [0, 0, 0, 1, 0]


def test_solve_sweeps_until_the_discount_converges_without_the_linear_solver(monkeypatch):
    monkeypatch.setattr(fq, "_MAX_SOLVER_SIZE", 0)
    model = fq.Model.from_env(fq.mdp([[[(1, 1, 1, False)]], [[(1, 0, 0, False)]]]))
    Q = fq.solve(model, 0.9996, method="policy").Q  # this takes over 30,000 sweeps
    assert Q[0, 0] == pytest.approx(1 / (1 - 0.9996**2), rel=1e-6)


@cases("method", [None, "value", "policy"])
@cases("gamma", [0.1, 0.6])
def test_solve_reaches_a_distant_goal_on_a_slippery_grid(gamma, method):
    # With one cost for every step, the best policy is also the best for one reward at the goal.
    env = make_grid_world(3, 50, -0.1, slip=1 / 3)
    P, _, C = fq.Model.from_env(env).tensor()
    Q = np.zeros((150, 4))
    for _ in range(400):
        Q = (P - C).sum(-1) + gamma * C @ Q.max(1)
    expected = fq.evaluate(env, Q.argmax(1)).mean
    assert fq.evaluate(env, fq.solve(env, gamma, method=method).policy).mean == pytest.approx(
        expected
    )


def test_solve_crosses_the_cliff_at_a_low_gamma_from_the_table_or_from_experience():
    assert fq.evaluate(CLIFF, fq.solve(CLIFF, 0.2).policy).mean == -13
    model, P = fq.Model(48, 4), gym.make(CLIFF).unwrapped.P
    for s, a in np.ndindex(37, 3):  # it never tries going left
        _, next_state, reward, terminated = P[s][a][0]
        model.add(s, a, reward, next_state, terminated)
    assert fq.evaluate(CLIFF, fq.solve(model, 0.02).policy).mean == -13


@cases("env", [TAXI, fq.mdp([[[(1, 1, 0, False)]], [[(1, 1, 1, False)]]])])
def test_solve_plans_once_if_no_flat_state_has_an_exit(env, monkeypatch):
    monkeypatch.setattr(fq, "_shift_values", lambda *args: pytest.fail("it planned again"))
    assert fq.solve(env).Q.max() > 19


@cases(
    "call",
    [
        lambda: fq.solve(LAKE, 1),
        lambda: fq.Model.from_env(LAKE).value(BEST_POLICY, 1),
        lambda: fq.train(LAKE, "optimistic", episodes=5, gamma=1),
    ],
)
def test_solve_leaves_numpys_error_settings_alone(call):
    with np.errstate(all="warn"):
        call()
        assert set(np.geterr().values()) == {"warn"}


# ---- The optimistic agent ------------------------------------------------------------------------


def test_optimistic_learns_the_lake_in_100_episodes():
    assert compute_scores(LAKE, "optimistic", 100, 100).mean() >= 0.715


def make_chain():
    """Returning to the start has reward 2, and the last state has reward 10."""
    env = fq.lake("SFFFG")
    for s, a in np.ndindex(5, 4):
        on = 0.8 if a == 2 else 0.2
        env.unwrapped.P[s][a] = [(on, min(s + 1, 4), 10 * (s == 4), False), (1 - on, 0, 2, False)]
    return env


@cases(
    "env, episodes, seeds",
    [
        (TAXI, 2000, 1),
        (CLIFF, 300, 1),
        (make_chain(), 60, 5),
        (fq.lake("8x8", slippery=False), 300, 3),
        (fq.lake(generate_random_map(5, 0.9, seed=1)), 300, 5),
        *(
            (make_lake_with_rewards(rewards), 400, 5)
            for rewards in [(1e-6, 0, 0), (1e3, -1e3, 0), (1, 0, 0.005)]
        ),
    ],
)
def test_optimistic_matches_the_planner(env, episodes, seeds):
    best = compute_planner_score(env)
    assert np.median(compute_scores(env, "optimistic", seeds, episodes)) >= best - 0.01 * abs(best)


def make_corridor(step_rewards, final_reward, wait=None):
    """Terminate now for reward 1, or advance to `final_reward`. `wait` is a self-loop's reward."""
    P = []
    for s, reward in enumerate([*step_rewards, final_reward]):
        P.append(
            [
                [(1, 0, s == 0, True)],
                [(1, min(s + 1, len(step_rewards)), reward, s == len(step_rewards))],
            ]
        )
        P[s] += [] if wait is None else [[(1, s, wait, False)]]
    return fq.mdp(P, max_steps=100)


def make_river(S):
    P = []
    for s in range(S):
        swim = (0.35, min(s + 1, S - 1)), (0.6, s), (0.05, max(s - 1, 0))
        drift = [(1, max(s - 1, 0), 0.005 * (s == 0), False)]
        P.append([drift, [(p, s2, s == S - 1, False) for p, s2 in swim]])
    return fq.mdp(P, max_steps=100)


@cases(
    "env, episodes, seeds",
    [
        (make_lake_with_rewards((1, 0, -0.01), slippery=False), 200, 10),
        (make_lake_with_rewards((1, 0, -0.01), "8x8", slippery=False), 500, 4),
        (make_lake_with_rewards((10, -0.1, -0.1), "8x8", slippery=False), 500, 4),
        (
            make_lake_with_rewards(
                (1, 0, -0.01), generate_random_map(16, 0.8, seed=5), slippery=False
            ),
            2000,
            1,
        ),
        (fq.mdp([[[(1, 0, 1, True)], [(0.5, 0, 10, True), (0.5, 0, 0, True)]]]), 2000, 30),
        (make_corridor([0] * 12, 100), 2000, 5),
        (make_corridor([-0.5] * 12, 100, wait=0), 300, 5),
        (make_river(12), 200, 10),
    ],
)
def test_optimistic_explores_beyond_a_small_early_reward(env, episodes, seeds):
    assert (
        np.mean(
            compute_scores(env, "optimistic", seeds, episodes) >= 0.95 * compute_planner_score(env)
        )
        >= 0.9
    )


@cases("episodes, seeds, fraction", [(2000, 100, 0.7), (10_000, 20, 0.95)])
def test_optimistic_finds_a_rare_reward(episodes, seeds, fraction):
    env = fq.mdp([[[(1, 0, 1, True)], [(0.05, 0, 100, True), (0.95, 0, 0, True)]]])
    assert np.mean(compute_scores(env, "optimistic", seeds, episodes) == 5) >= fraction


def test_optimistic_explores_beyond_a_rewarding_cycle():
    P = [[[(1, 0, s == 0, False)], [(1, min(s + 1, 5), 1.5 * (s == 5), False)]] for s in range(6)]
    assert (compute_scores(fq.mdp(P, max_steps=50), "optimistic", 5, 60) == 1.5 * 45).all()


def make_inventory():
    def list_outcomes(held, ordered):
        stock = min(held + ordered, 10)
        cost = 2 * ordered + 3 * (ordered > 0) + 0.3 * stock
        demand = [math.exp(-3) * 3**d / math.factorial(d) for d in range(20)]
        return [
            (p, max(stock - d, 0), 5 * min(d, stock) - cost, False) for d, p in enumerate(demand)
        ]

    return fq.mdp([[list_outcomes(s, a) for a in range(11)] for s in range(11)], max_steps=100)


def test_optimistic_has_high_training_returns_on_an_inventory():
    env = make_inventory()
    runs = fq.train_many(env, "optimistic", seeds=range(2), episodes=500)
    assert runs.returns[:, 375:].mean() > 0.85 * compute_planner_score(env)


def test_optimistic_learns_within_one_long_episode():
    agent = fq.train(fq.mdp(*make_forest(3), max_steps=10_000), "optimistic", episodes=1).agent
    assert agent.model.visits[2, 0] > 5000  # it waits in the old forest


def test_optimistic_makes_progress_at_gamma_one():
    assert (
        compute_scores(make_lake_with_rewards((1, -1, 0)), "optimistic", 10, 500, gamma=1).mean()
        > 0.56
    )


@cases("action_reward, best", [(-3, 0), (-1.2, 1)])
def test_optimistic_treats_a_state_it_never_left_as_untried_at_gamma_one(action_reward, best):
    def step(s, probability, cost):
        return [(probability, min(s + 1, 29), cost, s == 29), (1 - probability, s, cost, False)]

    env = fq.mdp(
        [[step(s, 0.1, -1), step(s, 0.2, action_reward)] for s in range(30)], max_steps=100
    )
    runs = fq.train_many(env, "optimistic", seeds=range(10), episodes=100, gamma=1)
    assert np.mean(runs.policy[:, :5] == best) > 0.7 and runs.Q.min() > -5000


@cases("reward", [1, -1])
def test_optimistic_discounts_slightly_when_its_counts_are_unbounded(reward):
    ring = fq.mdp([[[(1, 1 - s, reward, False)]] for s in (0, 1)], max_steps=9)
    assert_allclose(fq.train(ring, "optimistic", episodes=2, gamma=1).Q, 1000 * reward)


def test_optimistic_returns_the_solution_of_its_own_experience():
    env, model = TransitionRecorder(make_lake_with_rewards((1, -1, -0.01))), fq.Model(16, 4)
    run = fq.train(env, "optimistic", episodes=8)
    for transition in env.log:
        model.add(*transition)
    assert_allclose(run.Q, fq.solve(model).Q)
    assert_array_equal(run.policy, fq.solve(model).policy)


def test_optimistic_weights_keep_the_policy_where_actions_tie():
    env = fq.lake(slippery=False)
    run = fq.train(env, "optimistic", episodes=100, gamma=1)
    assert fq.evaluate(env, fq.train(env, weights=run.W, episodes=0).policy).mean == 1


# ==== Part 5. Experiments ====

# ---- Training ------------------------------------------------------------------------------------


def test_train_defaults_to_single():
    assert type(fq.train(episodes=0).agent) is fq.Single


@cases(
    "method, episodes, seeds, reward, spread, score",
    [("table", 500, 200, 0.268, 0.13, 0.541), ("batch", 500, 200, 0.258, 0.1, 0.559),
     ("model", 500, 48, 0.358, 0.08, 0.690)],
)  # fmt: skip
def test_train_reaches_the_expected_score_with_each_method(
    method, episodes, seeds, reward, spread, score
):
    runs = fq.train_many(LAKE, method, seeds=range(seeds), episodes=episodes)
    greedy, errors = fq.evaluate(LAKE, runs.policy).mean, 3.5 / np.sqrt(seeds)
    assert runs.returns.mean() == pytest.approx(reward, abs=errors * spread)
    assert greedy.mean() == pytest.approx(score, abs=errors * greedy.std())


@cases(
    "method, options, steps, total",
    [
        ("table", {}, 3006, 3.0876931780571444),
        ("table", {"epsilon": 0.3}, 1674, 3.3995925605235024),
        ("single", {}, 4068, 7.581104599580761),
        ("batch", {"replay": 2, "freeze": 7}, 3373, 14.307398073843581),
        ("model", {"sweeps": 2}, 4500, 18.7113481156523),
    ],
)
def test_train_keeps_the_seeded_numbers_of_version_0_1(method, options, steps, total):
    run = fq.train(LAKE, method, episodes=200, seed=1, **options)
    assert (run.lengths.sum(), run.W.sum()) == (steps, pytest.approx(total, rel=1e-12))


@cases("method", fq.METHODS)
def test_train_gives_a_short_run_that_is_the_start_of_a_long_one(method):
    short, long = (fq.train(LAKE, method, episodes=n) for n in (70, 140))
    assert_array_equal(short.lengths, long.lengths[:70])
    assert_array_equal(short.returns, long.returns[:70])


@cases("method", AGENTS)
@cases("env", [fq.lake("SFF,FHF,FFG"), fq.mdp(make_masked_table()), gym.Wrapper(fq.lake("SFG"))])
def test_train_snapshots_equal_shorter_runs_and_change_nothing(env, method):
    run = fq.train(env, method, episodes=14, snapshot_interval=4, seed=2)
    shorter = [fq.train(env, method, episodes=n, seed=2) for n in (0, 4, 8, 12, 14)]
    assert_array_equal(run.snapshots, [each.Q for each in shorter[:4]])
    assert_array_equal(run.Q, shorter[4].Q)
    assert shorter[4].snapshots.shape == (0, *run.Q.shape)


@cases("method", AGENTS)
def test_train_uses_the_agents_seed_unless_given_another(method):
    assert_same_run(
        fq.train(LAKE, method(16, 4, seed=5), episodes=30),
        fq.train(LAKE, method, episodes=30, seed=5),
    )
    not_slippery = fq.lake(slippery=False)
    runs = [fq.train(not_slippery, method(16, 4), episodes=60, seed=seed) for seed in (0, 1, 2, 2)]
    assert len({run.lengths.tobytes() for run in runs}) == 3


def test_train_does_not_repeat_its_draws_when_a_seed_is_reused():
    agent, not_slippery = fq.Table(16, 4, epsilon=1), fq.lake(slippery=False)
    runs = [fq.train(not_slippery, agent, episodes=20, seed=seed) for seed in (1, 2, 1)]
    assert len({run.lengths.tobytes() for run in runs}) == 3


@cases("method", AGENTS)
def test_train_resumes_a_pickled_agent_and_returns_copies(method):
    first = fq.train(LAKE, method, episodes=60, seed=2)
    agent, before = first.agent, first.W.copy()
    assert_array_equal(agent.Q, first.Q)
    agent_copies = pickle.loads(pickle.dumps(agent)), copy.deepcopy(agent)
    second = fq.train(LAKE, agent, episodes=40, seed=2)
    assert (agent.episode, len(second.returns), second.agent) == (100, 40, agent)
    assert_array_equal([first.Q, first.W], [before, before])
    for agent_copy, env in zip(agent_copies, (fq.lake(), gym.Wrapper(fq.lake())), strict=True):
        assert_same_run(second, fq.train(env, agent_copy, episodes=40, seed=2))


@cases("method", AGENTS)
def test_train_resumed_equals_one_run_in_a_deterministic_environment(method):
    env = fq.lake("SFF,FHF,FFG", slippery=False, max_steps=20)
    options = {"replay": 2, "freeze": 7} if method is fq.Single else {}
    single_run, agent = fq.train(env, method, episodes=120, **options), method(9, 4, **options)
    parts = [fq.train(env, agent, episodes=20) for _ in range(6)]
    assert_array_equal(np.concatenate([part.lengths for part in parts]), single_run.lengths)
    assert_array_equal(parts[-1].W, single_run.W)


def test_train_resumed_gets_new_draws_from_the_environment():
    agent = fq.Table(1, 1)
    coin = fq.mdp([[[(0.5, 0, 0, True), (0.5, 0, 1, True)]]])
    assert len({fq.train(coin, agent, episodes=40).returns.tobytes() for _ in range(5)}) == 5


def test_train_keeps_what_was_learned_when_interrupted():
    def interrupt(agent, transition):
        if agent.episode == 50:
            raise KeyboardInterrupt

    agent = fq.ModelBased(16, 4)
    with pytest.raises(KeyboardInterrupt):
        fq.train(LAKE, agent, watch=interrupt)
    assert_array_equal(agent.W, fq.train(LAKE, "model", episodes=50).W)


@cases("method", AGENTS)
def test_train_shows_watch_every_transition(method):
    env, seen = TransitionRecorder(fq.lake()), []
    run = fq.train(
        env, method, episodes=4, watch=lambda agent, transition: seen.append((agent.Q, transition))
    )
    assert [transition for _, transition in seen] == env.log
    assert_same_run(run, fq.train(LAKE, method, episodes=4))


def test_train_shows_progress_on_one_line_of_stderr(capsys):
    fq.train(episodes=5)
    assert capsys.readouterr() == ("", "")
    fq.train_many(seeds=range(50), episodes=5, progress=True)
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and err.endswith("250 of 250\n")


@cases(
    "method, name",
    [
        *itertools.product(["table", "single", "batch", "sarsa", "double"], ["td_target"]),
        *itertools.product(["single", "batch", "sarsa", "double", "model"], ["gradient"]),
        *itertools.product(["single", "batch", "double", "model", "optimistic"], ["select_action"]),
        ("model", "build_tensor_target"),
    ],
)
def test_train_calls_the_core_functions_on_every_step(method, name, monkeypatch):
    calls, function = [], getattr(fq, name)
    monkeypatch.setattr(fq, name, lambda *args: calls.append(1) or function(*args))
    assert fq.train(LAKE, method, episodes=3).lengths.sum() == len(calls)


@cases("method", fq.METHODS)
@cases("name", ["act", "learn", "values"])
def test_train_calls_a_patched_method_on_every_step(method, name, monkeypatch):
    cls, calls = fq.METHODS[method], []
    original = getattr(cls, name)
    monkeypatch.setattr(cls, name, lambda *args: calls.append(1) or original(*args))
    assert len(calls) < fq.train(LAKE, method, episodes=3).lengths.sum() <= len(calls)


def test_train_calls_a_subclass_that_was_added_to_METHODS(monkeypatch):
    class Counting(fq.Single):
        def learn(self, *transition):
            self.W[0, 0] += 1

    monkeypatch.setitem(fq.METHODS, "mine", Counting)
    run = fq.train(LAKE, "mine", episodes=3, weights=np.zeros((16, 4)))
    assert run.W.sum() == run.lengths.sum()


def test_train_learns_nothing_if_the_step_is_deleted():
    edited = load_edited_module("weight - self.lr * gradient(None, weight, target)", "weight")
    with pytest.warns(UserWarning, match="never changed"):
        run = edited.train(edited.lake("SFG"), "single", episodes=20)
    assert_array_equal(run.W, fq.Single(3, 4).W)


@cases("method", fq.METHODS.values())
def test_train_leaves_the_agent_readable_from_another_thread(method, monkeypatch):
    def pickle_then_run(*args):
        copies.append(reader.submit(pickle.dumps, agent).result())
        return run_episode(*args)

    agent, copies, run_episode = method(16, 4), [], fq._run_episode
    monkeypatch.setattr(fq, "_run_episode", pickle_then_run)
    with ThreadPoolExecutor(1) as reader:
        fq.train(LAKE, agent, episodes=5)
    monkeypatch.undo()
    last = pickle.loads(copies[-1])
    assert type(last) is method and type(last.W) is np.ndarray
    assert_array_equal(last.Q, fq.train(LAKE, method, episodes=4).Q)


@cases("method", fq.METHODS)
def test_train_leaves_the_callers_arrays_and_numpy_state_alone(method):
    weights = np.ones((16, 4))
    options = {"weights": weights} if method != "optimistic" else {}
    np.random.seed(1)
    with np.errstate(all="raise"):
        first = fq.train(LAKE, method, episodes=20, seed=np.int64(3), **options)
        fq.show(LAKE, first.Q)
        assert set(np.geterr().values()) == {"raise"}
    assert np.random.random() == np.random.RandomState(1).random()
    assert_same_run(first, fq.train(LAKE, method, episodes=20, seed=3, **options))
    assert (weights == 1).all()
    assert "\n" not in repr(first)


@cases("method", fq.METHODS)
def test_train_needs_no_memory_for_the_square_of_the_states(method):
    env = fq.lake(generate_random_map(40, seed=0))  # one S * S matrix would take 20 MB
    assert measure_peak_megabytes(lambda: fq.train(env, method, episodes=2))[1] < 8


class LearnsOutsideQ(fq.Agent):
    def __init__(self, *shape, **settings):
        super().__init__(*shape, **settings)
        self.w = np.zeros(shape)

    def learn(self, *transition):
        fq.table_update(self.w, *transition)


class FixedPolicy(fq.Agent):
    def act(self, state):
        return 2

    def learn(self, *transition):
        pass


class StateValues(FixedPolicy):
    def __init__(self, n_states, n_actions, **settings):
        super().__init__(n_states, n_actions, **settings)
        self.V = np.zeros(n_states)

    def learn(self, state, action, reward, next_state, terminated):
        self.V[state] = fq.td_target(reward, [self.V[next_state]], terminated, self.gamma)


@cases("method", [LearnsOutsideQ, FixedPolicy, StateValues])
def test_train_warns_once_if_Q_never_changes(method):
    env = fq.lake("SFG")
    with pytest.warns(UserWarning, match=r"self\.Q") as caught:
        run = fq.train(env, method, episodes=20)
        fq.train(env, run.agent, episodes=20)
    assert run.returns.any()
    assert [warning.filename for warning in caught] == [__file__]


def test_train_does_not_warn_without_rewards_or_if_Q_is_overridden():
    assert not fq.train(fq.lake("SHG"), LearnsOutsideQ, episodes=20).Q.any()
    overriding = type("Overriding", (LearnsOutsideQ,), {"Q": property(lambda self: self.w)})
    assert fq.train(fq.lake("SFG"), overriding, episodes=20).Q.any()


@cases("method", ["single", "batch"])
@cases("call", [fq.train, functools.partial(fq.train_many, seeds=range(16))])
def test_train_diverges_if_the_gradient_has_its_sign_flipped(call, method, monkeypatch):
    gradient = fq.gradient
    monkeypatch.setattr(fq, "gradient", lambda X, W, T: -gradient(X, W, T))
    with pytest.raises(FloatingPointError, match="sign"):
        call(LAKE, method, episodes=100)


class Ascending(fq.Network):
    def learn(self, state, action, reward, next_state, terminated):
        target = fq.td_target(reward, self.values(next_state), terminated, self.gamma)
        self.W[state, action] += self.lr * 2 * (self.W[state, action] - target)


@cases("env", [fq.lake(), gym.Wrapper(fq.lake())])
def test_train_reports_a_gradient_with_the_wrong_sign(env):
    with pytest.raises(FloatingPointError, match="sign"):
        fq.train(env, Ascending, episodes=100)


def test_train_reports_divergence_with_shared_features():
    env = fq.lake("SFG", slippery=False, max_steps=1)  # w -> 2w, and the second state is never seen
    with pytest.raises(FloatingPointError, match="features"):
        fq.train(env, features=[[1], [2], [0]], epsilon=1)


@cases("target", [lambda model, Q: 2 * Q + 1, lambda model, Q: Q * np.nan])
def test_train_reports_divergence_with_a_custom_target(target):
    with pytest.raises(FloatingPointError, match="target"):
        fq.train(LAKE, "model", target=target)


def test_train_reports_divergence_under_masks():
    with pytest.raises(FloatingPointError):
        fq.train(fq.mdp(make_masked_table()), "model", target=lambda model, Q: Q * np.nan)


@cases("env, settings", [(LAKE, {}), (CLIFF, {"epsilon": 0.1})])
def test_train_reports_a_table_rule_that_does_not_subtract_its_value(env, settings):
    class OmitsSubtraction(fq.Table):
        def learn(self, state, action, reward, next_state, terminated):
            target = fq.td_target(reward, self.Q[next_state], terminated, self.gamma)
            self.Q[state, action] += self.alpha * target

    with pytest.raises(FloatingPointError):
        fq.train(env, OmitsSubtraction, episodes=300, **settings)


def test_train_reports_divergence_that_builds_up_over_many_calls():
    env = fq.mdp([[[(1, 1, 0, False)]], [[(1, 1, 0, True)]]], max_steps=1)  # w -> 2w
    agent = fq.Single(2, 1, features=[[1], [2]], weights=[[1]], lr=0.1)
    with pytest.raises(FloatingPointError):
        for _ in range(100):
            fq.train(env, agent, episodes=1)


def test_divergence_error_has_the_run_so_far_and_can_be_pickled():
    env, options = make_baird_problem(0.02)
    schedule = {"epsilon": lambda i: 1, "snapshot_interval": 2}
    error = catch_divergence(fq.train, env, episodes=6, **options | schedule)
    copied = pickle.loads(pickle.dumps(error))
    assert isinstance(copied, FloatingPointError)
    assert str(copied) == str(error)
    assert copied.run.agent is None
    assert copied.run.lengths.tolist() == [1000] * 6
    assert_array_equal(copied.run.snapshots[1], fq.train(env, episodes=2, **options).Q)
    assert_array_equal(copied.run.snapshots[3], copied.run.Q)
    assert catch_divergence(fq.train_many, env, seeds=[0], episodes=6, **options).run is None


@cases("sign", [1, -1])
def test_divergence_error_gives_curves_and_plots_as_far_as_they_are_finite(sign):
    class Overflowing(fq.Table):
        def learn(self, *transition):
            self.Q[0, 0] = sign * np.float64(10) ** (51.3 * (self.episode + 1))

    env = fq.lake("SG", slippery=False, max_steps=1)
    run = catch_divergence(
        fq.train, env, Overflowing, episodes=9, epsilon=1, snapshot_interval=1
    ).run
    assert len(run.returns) == (7 if sign == 1 else 9)
    assert len(run.snapshots) == len(run.returns) + 1
    assert fq.compute_curve(env, run, "score")[0].tolist() == list(range(7))
    assert fq.compute_curve(env, run, "error")[0].tolist() == list(range(4))
    assert [axes.get_title() for axes in fq.plot(env, run).axes] == ["Training return"]
    figure = fq.plot(env, run, panels="loss")
    figure.savefig(io.BytesIO(), dpi=20)
    assert 1e100 < figure.axes[0].get_ylim()[1] < 1e300
    for call in functools.partial(fq.evaluate, env, run), functools.partial(run.act, 0):
        with pytest.raises(ValueError, match="diverged"):
            call()


def test_divergence_error_in_the_first_episode_has_only_the_first_snapshot():
    env, options = make_baird_problem(5)
    with pytest.warns(UserWarning, match="overshoots"):
        agent = fq.Single(7, 7, **options)
    for point_count in 1, 0:  # the second call starts from values that have overflowed
        run = catch_divergence(fq.train, env, agent, snapshot_interval=1).run
        assert len(run.returns) == 0
        (axes,) = fq.plot(env, run, panels="error").axes
        assert len(axes.lines[0].get_xdata()) == point_count


@cases("method", ["table", "single"])
def test_train_remembers_large_rewards_in_a_call_that_sees_none(method):
    env = gym.Wrapper(fq.mdp([[[(0.5, 0, 1e7, True), (0.5, 0, 0, True)]]]))
    agent = fq.train(env, method, episodes=20).agent
    runs = [fq.train(env, agent, episodes=1) for _ in range(9)]
    assert any(run.Q.item() > 1e6 and not run.returns.any() for run in runs)


@cases("wrap", [lambda env: env, gym.Wrapper])
def test_train_does_not_mistake_large_rewards_for_divergence(wrap):
    env = wrap(fq.mdp([[[(1, 0, -1e9, True)]]]))
    assert fq.train(env, episodes=1, lr=0.5).Q.item() == pytest.approx(-1e9)


def test_train_does_not_mistake_an_exploration_bonus_for_divergence():
    class RewardBonusSingle(fq.Single):
        def learn(self, state, action, reward, *rest):
            super().learn(state, action, reward + 1, *rest)

    no_rewards = fq.mdp([[[(1, 0, 0, False)]]])
    assert fq.train(no_rewards, RewardBonusSingle, episodes=9).Q.item() == pytest.approx(100)


@cases("edit", [lambda a: setattr(a, "W", np.full((16, 4), 5.0)), lambda a: a.W.fill(1e6)])
def test_train_does_not_mistake_assigned_weights_for_divergence(edit):
    agent = fq.train(LAKE, "single", episodes=2, features=np.identity(16)).agent
    edit(agent)
    assert fq.train(LAKE, agent, episodes=2).Q.max() >= 5


@cases(
    "options, cause",
    [
        ({"method": "dqn"}, "method"),
        ({"episodes": -1}, "episodes"),
        ({"episodes": 2.5}, "episodes"),
        ({"episodes": 99_000_000}, "episodes.*50,000,000"),
        ({"seed": -1}, "seed"),
        ({"seed": 0.5}, "seed"),
        ({"gamma": np.nan}, "gamma"),
        ({"gamma": "0.9"}, "gamma"),
        ({"lr": -0.1}, "lr"),
        ({"lr": np.linspace(0.5, 0, 9)}, "lr.*function"),
        ({"alpha": 0.5}, "alpha"),
        ({"method": "table", "alpha": -1}, "alpha"),
        ({"method": "table", "alpha": np.linspace(1, 0, 9)}, "alpha.*function"),
        ({"method": "optimistic", "epsilon": 0.1}, "epsilon"),
        ({"learning_rate": 0.1}, "learning_rate"),
        ({"epsilon": 2}, "epsilon"),
        ({"epsilon": lambda i: np.nan}, r"epsilon\(0\)"),
        ({"weights": np.zeros((4, 16))}, r"weights.*\(16, 4\).*transpose"),
        ({"weights": np.zeros((4, 4, 4))}, r"weights.*reshape\(16, 4\)"),
        ({"weights": "W.npy"}, "weights.*str"),
        ({"features": np.ones((2, 16))}, "features.*transpose"),
        ({"weights": np.full((16, 4), np.inf)}, "weights"),
        ({"features": np.ones((15, 2))}, "features"),
        ({"features": np.zeros((16, 2))}, "features"),
        ({"features": "one-hot"}, "features"),
        ({"replay": -1}, "replay"),
        ({"freeze": 0}, "freeze"),
        ({"progress": "yes"}, "progress"),
        ({"method": "model", "sweeps": 0}, "sweeps"),
        ({"method": "model", "target": 3}, "target"),
        ({"method": "model", "target": fq.Model.target, "sweeps": 2}, "sweeps"),
        ({"max_steps": 101}, "max_steps.*100"),
        ({"max_steps": 0}, "max_steps"),
        ({"snapshot_interval": 0}, "snapshot_interval"),
        ({"snapshot_interval": 1, "episodes": 4_000_000}, "snapshot_interval.*limit"),
    ],
)
def test_train_names_an_invalid_setting_before_the_first_step(options, cause):
    env = TransitionRecorder(fq.lake())
    with pytest.raises((ValueError, TypeError), match=cause):
        fq.train(env, **options)
    assert not getattr(env, "log", [])


@cases(
    "method, name, listed",
    [
        ("table", "Table", "alpha, epsilon, gamma, seed, weights"),
        ("model", "ModelBased", "epsilon, features, gamma, lr, seed, sweeps, target, weights"),
        ("optimistic", "Optimistic", "gamma, seed"),
        (LearnsOutsideQ, "LearnsOutsideQ", "epsilon, gamma, seed, weights"),
    ],
)
def test_train_lists_the_settings_of_a_method_given_an_unknown_one(method, name, listed):
    with pytest.raises(TypeError, match=f"{name} .*learning_rate.* {listed}$"):
        fq.train(LAKE, method, learning_rate=0.8)


@cases("form", [np.array, np.atleast_1d])
def test_train_takes_a_number_that_comes_in_an_array(form):
    def make_options(form):
        return {"epsilon": lambda i: form(1 / (i + 1)), "gamma": form(0.9), "episodes": form(20)}

    assert_same_run(fq.train(**make_options(float)), fq.train(**make_options(form)))


@cases("line", [r"Q +\[S,A", r"W +\[F,A", r"policy +\[S", r"returns +\[ep", r"lengths +\[ep"])
def test_run_docstring_gives_the_shapes(line):
    text = pydoc.render_doc(fq.Run)
    assert re.search(line, text)


@cases("method", AGENTS)
def test_run_act_uses_the_mask_of_a_state_that_training_never_saw(method):
    env = make_masked_corridor()
    run = pickle.loads(pickle.dumps(fq.train(env, method, episodes=2, max_steps=3)))
    assert [run.act(s) for s in (0, 2, 3)] == [0, 2, 0] and run.act(1) in range(3)
    for state in range(4, 12):
        assert run.act(state, np.identity(3)[state % 3]) == state % 3
        with pytest.raises(ValueError, match="action_mask"):
            run.act(state)
    assert fq.evaluate(env, run, episodes=2) == (12, 0)
    with pytest.raises(ValueError, match=r"evaluate\(env, run\)"):
        fq.evaluate(env, run.policy)
    assert fq.train(env, run.agent, episodes=1, max_steps=1).act(2) == 2
    assert fq.train(env, fq.train(env, method, episodes=1).agent, episodes=0).act(1) in range(3)


@cases("features", [None, np.identity(12)])
@cases("mask", [None, [0, 0, 0], [1, 1], [0, 1, 2], {"action_mask": [1, 1, 1]}])
def test_run_act_needs_a_mask_after_loading_weights(mask, features):
    W = np.tile([1.0, 3, 2], (12, 1))
    run = fq.train(make_masked_corridor(), features=features, weights=W, episodes=0)
    assert [run.act(5, mask) for mask in ([1, 1, 1], [True, False, True], (1, 0, 0))] == [1, 2, 0]
    with pytest.raises(ValueError, match="action_mask"):
        run.act(5, mask)
    assert (
        fq.train(fq.mdp(make_masked_corridor().P), features=features, weights=W, episodes=0).act(5)
        == 2
    )


def test_run_act_needs_no_mask_in_a_state_that_had_none():
    env = make_masked_corridor()
    env.build_info = lambda: {} if env.s == 1 else TableEnv.build_info(env)
    assert fq.train(env, episodes=1).act(1) in range(3)


def test_run_act_needs_a_mask_that_a_truncated_step_left_out():
    class OmitsTruncatedMask(gym.Wrapper):
        def step(self, action):
            *result, truncated, info = self.env.step(action)
            return *result, truncated, {} if truncated else info

    run = fq.train(
        OmitsTruncatedMask(gym.wrappers.TimeLimit(make_masked_corridor(), 4)), episodes=1
    )
    with pytest.raises(ValueError, match="action_mask"):
        run.act(4)


def test_run_act_lets_the_mask_overrule_Q():
    run = fq.train(fq.mdp([[[(1, 0, 1, True)], []]]), episodes=3)
    assert run.act(0, [0, 1]) == 1
    assert fq.evaluate(fq.mdp([[[], [(1, 0, 5, True)]]]), run).mean == 5
    with pytest.raises(ValueError, match="run"):
        fq.evaluate(LAKE, run)


def test_run_act_gives_an_action_for_each_seed():
    runs = fq.train_many(make_masked_corridor(), seeds=range(3), episodes=1, max_steps=3)
    assert runs.act(5, [0, 0, 1]) == runs.act(2) == [2, 2, 2]
    assert fq.evaluate(make_masked_corridor(), runs, episodes=2).mean.tolist() == [12] * 3
    with pytest.raises(ValueError, match="action_mask"):
        runs.act(5)


# ---- A run from your own loop --------------------------------------------------------------------


@cases("env", [fq.lake(), fq.mdp(make_masked_table()), TableEnv(make_masked_table(), 3)])
@cases("train", [fq.train, functools.partial(fq.train_many, seeds=range(3))])
def test_make_run_has_the_curves_of_the_run_that_gave_its_arrays(env, train):
    options = {"snapshot_interval": 10, "gamma": 0.8}
    expected = train(env, episodes=25, **options)
    lists = {name: getattr(expected, name).tolist() for name in ("returns", "lengths", "snapshots")}
    run = fq.make_run(env, expected.Q.tolist(), **lists, **options)
    assert_same_run(run, expected)
    assert run.act(0) == expected.act(0)
    for name in "return", "score", "loss", "error":
        sample = {"episodes": 3, "max_steps": 9} if name == "score" else {}
        curves = (fq.compute_curve(env, each, name, **sample) for each in (run, expected))
        for actual_values, expected_values in zip(*curves, strict=True):
            assert_array_equal(actual_values, expected_values)


def test_make_run_copies_its_arrays_and_applies_the_masks_of_an_mdp():
    env = fq.mdp(make_masked_table())
    arrays = {"Q": np.ones((4, 3)), "returns": np.ones(1), "snapshots": np.ones((2, 4, 3))}
    run = fq.make_run(env, **arrays, snapshot_interval=1, gamma=1)
    for array in arrays.values():
        array[:] = 7
    expected = np.where(np.isinf(fq.solve(env).Q), -np.inf, 1)
    assert_array_equal([run.Q, run.W, *run.snapshots], [expected] * 4)
    assert run.returns.tolist() == [1]
    assert run.act(0) == 1


def test_make_run_never_resets_and_needs_only_Q():
    env = fq.lake()
    env.unwrapped.reset = env.unwrapped.step = lambda *args, **options: pytest.fail("it ran")
    solution = fq.solve(LAKE)
    run = fq.make_run(env, solution.Q)
    assert fq.evaluate(LAKE, run) == fq.evaluate(LAKE, solution)
    assert fq.show(env, run) == fq.show(env, solution)
    (axes,) = fq.plot(env, run).axes
    assert axes.images[0].get_array()[0, 0] == solution.Q[0].max()


@cases(
    "options, cause",
    [
        ({"Q": ZEROS.T}, r"Q .*\[16, 4\]"),
        ({"Q": ZEROS[0]}, "Q"),
        ({"Q": np.zeros((0, 16, 4))}, "Q"),
        ({"Q": ZEROS + np.nan}, "Q"),
        ({"Q": [ZEROS] * 3}, r"returns .*\[3, episodes\]"),
        ({"returns": [[0] * 4]}, "returns"),
        ({"returns": [0, 1, np.inf, 0]}, "returns"),
        ({"returns": [[0], [0, 1]]}, "returns"),
        ({"lengths": [1, 2, 3]}, "lengths"),
        ({"lengths": [1, 2, 3, 0.5]}, "lengths"),
        ({"snapshots": ZEROS}, "snapshots"),
        ({"snapshots": np.zeros((2, 16, 4))}, "snapshots must have 3.*before training"),
        ({"snapshots": np.full((3, 16, 4), np.inf)}, "snapshots"),
        ({"snapshots": None}, "snapshots"),
        ({"snapshot_interval": None}, "snapshot_interval"),
        ({"gamma": None}, "gamma"),
        ({"gamma": 2}, "gamma"),
    ],
)
def test_make_run_names_an_invalid_argument(options, cause):
    arrays = {"Q": ZEROS, "returns": [0] * 4, "snapshots": np.zeros((3, 16, 4))}
    with pytest.raises((ValueError, TypeError), match=cause):
        fq.make_run(LAKE, **arrays | {"snapshot_interval": 2, "gamma": 0.9} | options)


def test_make_run_warns_of_snapshots_that_were_not_copied():
    with pytest.warns(UserWarning, match=r"copy\(\)"):
        fq.make_run(LAKE, ZEROS, snapshots=[ZEROS, ZEROS], snapshot_interval=1, gamma=1)


# ---- Scoring -------------------------------------------------------------------------------------


def test_evaluate_takes_a_list_or_a_solution():
    assert fq.evaluate(LAKE, BEST_POLICY).mean == pytest.approx(0.740165, abs=1e-6)
    assert fq.evaluate(LAKE, fq.solve(LAKE)) == fq.evaluate(LAKE, BEST_POLICY)
    assert fq.show(LAKE, fq.solve(LAKE).Q).split("\n")[1].split()[3] == "<>"


def test_evaluate_takes_actions_that_are_stored_as_floats():
    policy, model = np.array(BEST_POLICY, float), fq.Model.from_env(LAKE)
    assert fq.evaluate(LAKE, policy).mean == pytest.approx(0.740165, abs=1e-6)
    assert_allclose(fq.evaluate(LAKE, [policy, policy]).mean, [0.740165] * 2, atol=1e-6)
    assert_array_equal(model.value(policy), model.value(BEST_POLICY))
    with pytest.raises(ValueError, match="policy"):
        fq.evaluate(LAKE, policy + 0.5)


def test_evaluate_reads_a_square_array_by_its_type():
    env = fq.mdp([[[(1, 0, 1, True)], [(1, 0, 5, True)]]] * 2)
    assert fq.evaluate(env, [[0, 1], [1, 0]]).mean.tolist() == [1, 5]
    assert fq.evaluate(env, [[0.0, 1.0], [1.0, 0.0]]).mean == 5


def test_evaluate_takes_probabilities():
    uniform = np.full((16, 4), 0.25)
    assert fq.evaluate(LAKE, uniform).mean == pytest.approx(0.013940, abs=5e-7)
    both = fq.evaluate(LAKE, [uniform, np.identity(4)[BEST_POLICY]]).mean
    assert_allclose(both, [0.013940, 0.740165], atol=5e-7)
    P, R, C = (model := fq.Model.from_env(LAKE)).tensor()
    V = np.linalg.solve(np.identity(16) - 0.9 * C.mean(1), (P * R).sum(-1).mean(1))
    assert_allclose(model.value(uniform, 0.9), V, rtol=1e-6)
    coin = TableEnv([dict(enumerate([(1, 0, reward, True)] for reward in (0, 5, 1)))])
    assert fq.evaluate(coin, [[0.7, 0, 0.3]]).mean == pytest.approx(0.3, abs=0.05)


@cases("env", [LAKE, gym.Wrapper(fq.lake())])
def test_evaluate_scores_a_run_as_its_policy_without_masks(env):
    runs = fq.train_many(LAKE, seeds=range(3), episodes=100)
    assert_array_equal(*(fq.evaluate(env, each, episodes=9) for each in (runs, runs.policy)))


@given(draw_lakes(), rngs)
def test_evaluate_matches_the_dense_markov_chain(env, rng):
    P, R, C = fq.Model.from_env(env).tensor()
    s, policies = np.arange(len(P)), rng.integers(4, size=(3, len(P)))
    for policy, score in zip(policies, fq.evaluate(env, policies).mean, strict=True):
        where, total = env.unwrapped.initial_state_distrib, 0
        for _ in range(30):
            total, where = total + where @ (P * R).sum(-1)[s, policy], where @ C[s, policy]
        assert score == pytest.approx(total) == fq.evaluate(env, policy).mean
        assert score <= fq.ceiling(env) + 1e-12


def test_evaluate_stops_at_the_time_limit():
    assert fq.evaluate(TAXI, [0] * 500).mean == pytest.approx(-200)
    assert fq.evaluate(CLIFF, [0] * 48).mean == -1000
    assert fq.evaluate(CLIFF, [0] * 48, max_steps=np.int64(7)).mean == -7


def test_evaluate_on_real_episodes_agrees_with_the_exact_score():
    mean, stderr = fq.evaluate(gym.Wrapper(fq.lake()), BEST_POLICY, episodes=400)
    assert stderr == pytest.approx(np.sqrt(mean * (1 - mean) / 399))
    assert abs(mean - 0.740165) < 4 * stderr


def test_evaluate_on_real_episodes_follows_its_seed():
    env = gym.Wrapper(fq.lake())
    means = [fq.evaluate(env, BEST_POLICY, episodes=30, seed=seed).mean for seed in (0, 0, 1, 2, 3)]
    assert means[0] == means[1] and len(set(means)) > 2


class CoinGuessEnv(gym.Env):
    """Rewards a guess of a fair coin, so every policy scores 0.5."""

    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(100)), {}

    def step(self, action):
        return 0, float(action == self.np_random.integers(2)), True, False, {}


@cases("seed", [0, 3])
def test_evaluate_does_not_replay_the_training_episodes(seed):
    run = fq.train(CoinGuessEnv(), "optimistic", episodes=300, seed=seed)
    mean, stderr = fq.evaluate(CoinGuessEnv(), run, episodes=300, seed=seed)
    assert mean == pytest.approx(0.5, abs=3 * stderr)


class Bandit(gym.Env):
    """Two arms, which give a reward of 1 with probabilities 0.5 and 0.4."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.random() < 0.5 - 0.1 * action), True, False, {}


@cases("ignores_seed", [False, True])
def test_evaluate_and_make_run_do_not_change_what_an_own_loop_learns(ignores_seed):
    def learn_values(is_scored):
        env, Q = gym.Wrapper(Bandit()), np.zeros((1, 2))
        env.reset(seed=1)
        if ignores_seed:
            env.unwrapped.reset = lambda **options: (0, {})
        for episode in range(1000):
            env.reset()
            action = episode % 2
            _, reward, *_ = env.step(action)
            fq.table_update(Q, 0, action, reward, 0, True, alpha=1 / (1 + episode // 2))
            if is_scored and episode % 20 == 0:
                fq.evaluate(env, fq.make_run(env, Q), episodes=5)
        assert env.np_random_seed == 1
        return Q

    assert_array_equal(Q := learn_values(is_scored=True), learn_values(is_scored=False))
    assert_allclose(Q, [[0.5, 0.4]], atol=0.06)


def test_evaluate_restores_the_generator_after_an_error():
    env = TableEnv(make_masked_table(), 3)
    generator = env.np_random
    with pytest.raises(ValueError, match="unavailable"):
        fq.evaluate(env, [0] * 4)
    assert env.np_random is generator


def test_evaluate_samples_each_policy_of_a_stack_independently():
    means, errors = fq.evaluate(Bandit(), [[0]] * 40, episodes=50)
    assert means.std(ddof=1) == pytest.approx(errors.mean(), rel=0.3)
    # One policy keeps the numbers of version 0.5, and is the first of a stack.
    assert fq.evaluate(Bandit(), [0], episodes=50).mean == means[0] == 0.58


def test_evaluate_and_ceiling_are_exact_and_render_nothing(monkeypatch):
    monkeypatch.setattr(FrozenLakeEnv, "render", lambda self: pytest.fail("it rendered"))
    env = fq.lake(render_mode="human")
    assert fq.evaluate(env, BEST_POLICY) == fq.evaluate(LAKE, BEST_POLICY)
    assert fq.ceiling(env) == fq.ceiling(LAKE)


def test_evaluate_ignores_the_mask_of_taxi_as_its_docstring_says():
    illegal_dropoff = fq.train(TAXI, weights=np.tile(np.arange(6), (500, 1)), episodes=0)
    assert fq.evaluate(gym.Wrapper(gym.make(TAXI)), illegal_dropoff, episodes=2).mean == -2000
    assert "ignores Taxi's action mask" in fq.evaluate.__doc__


@cases("policy", [[[1.0], [0.0]], [0, -1]])
@cases("wrap", [lambda env: env, gym.Wrapper])
def test_evaluate_needs_no_action_in_a_terminal_state(policy, wrap):
    env = wrap(fq.mdp([[[0, 1], [0, 1]]], [3, 0]))
    assert fq.evaluate(env, policy).mean == 3
    assert fq.Model.from_env(env).value(policy).tolist() == [3, 0]
    with pytest.raises(ValueError, match="policy"):
        fq.evaluate(env, policy[::-1])


@cases("call", [functools.partial(fq.evaluate, LAKE), fq.Model.from_env(LAKE).value])
def test_evaluate_needs_an_action_in_every_other_state(call):
    holes = np.identity(4)[BEST_POLICY] * np.isin(list("".join(ROWS)), ["S", "F"])[:, None]
    assert fq.evaluate(LAKE, holes) == fq.evaluate(LAKE, BEST_POLICY)
    holes[4] = 0
    with pytest.raises(ValueError, match="policy"):
        call(holes)


@cases(
    "env, policy",
    list(
        itertools.product(
            [fq.mdp(make_masked_table()), TableEnv(make_masked_table(), 3)],
            [[2, 0, 0, 0], [[0, 0, 1], [1, 0, 0], [0.5, 0.5, 0], [1, 0, 0]]],
        )
    ),
)
def test_evaluate_rejects_a_policy_that_takes_an_unavailable_action(env, policy):
    with pytest.raises(ValueError, match="action 0 is unavailable in state 2"):
        fq.evaluate(env, policy)


# ---- Curves --------------------------------------------------------------------------------------


@cases(
    "make_env, method, active_states",
    [
        (fq.lake, "single", [0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14]),
        (lambda: fq.lake("SFGF"), RandomStepTable, [0, 1]),  # the last cell is unreachable
        (lambda: fq.mdp(make_masked_table()), "double", [0, 1, 2]),
    ],
)
def test_compute_curve_matches_a_dense_calculation(make_env, method, active_states):
    env, options = make_env(), {"episodes": 40, "snapshot_interval": 20, "gamma": 0.8}
    runs = fq.train_many(env, method, seeds=range(3), **options)
    P, R, C = fq.Model.from_env(env).tensor()
    is_available, mean_reward = P.any(-1), (P * R).sum(-1)
    is_covered = is_available & np.isin(range(len(P)), active_states)[:, None]

    def compute_target(Q):
        V = np.where(is_available, Q, -1e9).max(1) * is_available.any(1)
        return mean_reward + 0.8 * C @ V

    optimal_Q = functools.reduce(lambda Q, _: compute_target(Q), range(200), 0 * mean_reward)
    expected = {name: np.zeros((3, 3)) for name in ("loss", "error", "score")}
    for index in np.ndindex(3, 3):
        Q = runs.snapshots[index]
        expected["loss"][index] = np.sum((compute_target(Q) - Q)[is_covered] ** 2)
        expected["error"][index] = np.mean((optimal_Q - Q)[is_covered] ** 2) ** 0.5
        pairs, V = (range(len(P)), Q.argmax(1)), np.zeros(len(P))
        for _ in range(env.spec.max_episode_steps):
            V = mean_reward[pairs] + C[pairs] @ V
        expected["score"][index] = V[0]
    run = fq.train(env, method, seed=2, **options)
    for name, values in expected.items():
        assert fq.compute_curve(env, runs, name)[0].tolist() == [0, 20, 40]
        assert_allclose(fq.compute_curve(env, runs, name)[1], values, rtol=1e-5, atol=1e-12)
        assert_allclose(fq.compute_curve(env, run, name)[1], values[2], rtol=1e-5, atol=1e-12)


def test_compute_curve_applies_the_masks_of_a_table_that_training_has_not_seen():
    options = {"episodes": 0, "snapshot_interval": 1, "weights": np.zeros((4, 3))}
    for name in "loss", "error":
        real, simulated = (
            fq.compute_curve(env, fq.train(env, **options), name)[1]
            for env in (TableEnv(make_masked_table(), 3), fq.mdp(make_masked_table()))
        )
        assert_array_equal(real, simulated)


@cases("train", [fq.train, functools.partial(fq.train_many, seeds=[0, 1])])
@cases("name", ["score", "error"])
def test_compute_curve_ends_with_the_final_values(name, train):
    episodes, values = fq.compute_curve(LAKE, train(episodes=39, snapshot_interval=40), name)
    _, expected = fq.compute_curve(LAKE, train(episodes=39, snapshot_interval=39), name)
    assert episodes.tolist() == [0, 39]
    assert_array_equal(values, expected)


@cases("name, expected", [("loss", 1), ("error", 0.5**0.5)])
def test_compute_curve_omits_terminal_states_where_the_start_is_unknown(name, expected):
    env = TableEnv([{0: [(1, 1, 0, False)]}, {0: [(1, 2, 1, True)]}, {0: [(1, 2, 0, True)]}])
    Q = [[0], [0], [50]]
    run = fq.make_run(env, Q, snapshots=[Q], snapshot_interval=1, gamma=0)
    assert fq.compute_curve(env, run, name)[1].item() == pytest.approx(expected)


@given(rngs)
def test_compute_curve_covers_exactly_the_reachable_states(rng):
    successors = rng.integers(12, size=(12, 2))
    terminates = rng.random((12, 2)) < 0.3
    env = fq.mdp(
        [[[(1, successors[s, a], 0, terminates[s, a])] for a in (0, 1)] for s in range(12)]
    )
    path_weights = np.linalg.matrix_power(
        np.eye(12) + fq.Model.from_env(env).tensor()[2].sum(1), 12
    )
    Q = rng.random((12, 2))
    run = fq.make_run(env, Q, snapshots=[Q], snapshot_interval=1, gamma=0)
    expected = np.sum(Q[path_weights[0] > 0] ** 2)
    assert fq.compute_curve(env, run, "loss")[1].item() == pytest.approx(expected)


def test_compute_curve_samples_scores_without_a_table():
    run = fq.train(CoinGuessEnv(), episodes=9, snapshot_interval=9)
    _, scores = fq.compute_curve(CoinGuessEnv(), run, "score", episodes=7, seed=1)
    policies = run.snapshots.argmax(-1)
    assert_array_equal(scores, fq.evaluate(CoinGuessEnv(), policies, episodes=7, seed=1).mean)
    with pytest.raises(ValueError, match="table P"):
        fq.compute_curve(CoinGuessEnv(), run, "loss")


def test_compute_curve_smooths_the_returns_without_snapshots():
    run = fq.train(fq.lake("SFF,FHF,FFG"), episodes=60)
    episodes, means = fq.compute_curve(LAKE, run, "return")
    assert episodes.tolist() == list(range(3, 61))
    assert_allclose(means, np.convolve(run.returns, np.ones(3) / 3, "valid"))


# ---- Many seeds and configurations ---------------------------------------------------------------


VECTORISED = ["table", "single", "batch", "sarsa", "double", "model"]


@pytest.fixture
def scalar_episodes(monkeypatch):
    """A list that gains an entry for each episode that the scalar loop runs."""
    calls, run_episode = [], fq._run_episode
    monkeypatch.setattr(fq, "_run_episode", lambda *args: calls.append(1) or run_episode(*args))
    return calls


def assert_each_seed_matches_train(env, method, seeds, **options):
    runs = fq.train_many(env, method, seeds=seeds, **options)
    for i, seed in enumerate(seeds):
        assert_same_run(fq.train(env, method, seed=seed, **options), runs, i)
    assert runs.act(0) == runs.policy[:, 0].tolist()


@cases(
    "env, method, options",
    [
        *((LAKE, method, {}) for method in VECTORISED),
        *(
            (fq.mdp(make_masked_table()), method, {})
            for method in ("table", "single", "sarsa", "double")
        ),
        (LAKE, "table", {"epsilon": lambda i: 1 / (i + 1), "alpha": lambda i: 1 / (i + 1)}),
        (LAKE, "model", {"sweeps": 2, "weights": np.arange(64).reshape(16, 4)}),
        (LAKE, "sarsa", {"weights": np.where(np.eye(16, 4), -np.inf, 0), "epsilon": 0.5}),
        (LAKE, type("Empty", (fq.Double,), {}), {}),
        (TAXI, "single", {"max_steps": 30}),
        (CLIFF, "table", {"max_steps": 30}),
        (make_edited_lake(), "single", {}),
    ],
)
def test_train_many_vectorises_and_matches_train(
    env, method, options, scalar_episodes, monkeypatch
):
    monkeypatch.setattr(fq, "_RANDOM_BLOCK_SIZE", 16)  # so that the draws are refilled many times
    seeds = [9, 9, *range(100, 86, -1)]
    assert_each_seed_matches_train(env, method, seeds, episodes=20, **options)
    checked_seeds = len(scalar_episodes) / 20 - len(seeds)
    assert 1 <= checked_seeds <= 5


def make_random_mdp(rng, masked):
    """A problem with several start states, a short time limit, and up to 11 outcomes a pair."""
    S, A = rng.integers(2, 12), rng.integers(2, 6)
    P = [{} for _ in range(S)]
    for s, a in np.ndindex(S, A):
        if not masked or a == s % A or rng.random() < 0.5:
            probabilities = rng.dirichlet(np.ones(rng.integers(1, 12)))
            P[s][a] = [
                (p, rng.integers(S), rng.integers(-1, 2), rng.random() < 0.1) for p in probabilities
            ]
    return fq.mdp(P, start=rng.dirichlet(np.ones(S)), max_steps=rng.integers(1, 12))


@cases("method", VECTORISED)
@cases("problem", range(6))
def test_train_many_matches_train_on_random_problems(problem, method, scalar_episodes, monkeypatch):
    monkeypatch.setattr(fq, "_RANDOM_BLOCK_SIZE", 16)
    masked = problem % 2 and method != "model"
    env = make_random_mdp(np.random.default_rng(problem), masked)
    options = {"alpha" if method == "table" else "lr": lambda i: 0.5 / (i + 1)}
    if problem > 1:  # equal weights make actions tie
        options |= {
            "epsilon": lambda i: 1 / (i + 1),
            "weights": fq.train(env, RandomStepTable, episodes=0).W,
        }
    assert_each_seed_matches_train(
        env, method, range(16), episodes=12, snapshot_interval=5, **options
    )
    assert len(scalar_episodes) <= 12 * (16 + 5)


@given(draw_lakes(), st.sampled_from(VECTORISED), st.integers(0, 49))
def test_train_many_matches_train_on_random_maps(env, method, i):
    runs = fq.train_many(env, method, seeds=np.arange(50), episodes=5)
    assert_same_run(fq.train(env, method, seed=i, episodes=5), runs, i)


@cases("method", ["table", "single", "sarsa", "double"])
def test_train_many_matches_train_on_hundreds_of_seeds(method, scalar_episodes):
    env = make_random_mdp(np.random.default_rng(7), masked=True)
    options = {"episodes": 3, "weights": fq.train(env, RandomStepTable, episodes=0).W}
    assert_each_seed_matches_train(env, method, range(320), **options)
    assert len(scalar_episodes) <= 3 * (320 + 8)


@cases(
    "env, method, options",
    [
        (LAKE, "optimistic", {}),
        (LAKE, "single", {"replay": 1}),
        (LAKE, "single", {"freeze": 3}),
        (LAKE, "single", {"features": BIAS}),
        (LAKE, "model", {"target": lambda model, Q: model.target(Q, 0.5)}),
        (fq.mdp(make_masked_table()), "model", {}),
        (gym.Wrapper(fq.lake()), "single", {}),
    ],
)
def test_train_many_runs_the_rest_one_seed_at_a_time(env, method, options, scalar_episodes):
    assert_each_seed_matches_train(env, method, range(16), episodes=5, **options)
    assert len(scalar_episodes) == 2 * 16 * 5


def test_train_many_leaves_a_slow_seed_to_the_scalar_loop(scalar_episodes, capsys):
    # An agent whose first action is the self-loop is rewarded for it, and never tries the exit.
    env = fq.mdp([[[(1, 0, 1, False)], *[[(1, 0, 1, True)]] * 19]], max_steps=50)
    options = {"episodes": 10, "epsilon": 0}
    runs = fq.train_many(env, seeds=range(20), progress=True, **options)
    slow = np.flatnonzero(runs.lengths[:, -1] == 50)
    assert 0 < len(slow) == len(scalar_episodes) / 10 - 2
    assert capsys.readouterr().err.endswith("200 of 200\n")
    assert_same_run(fq.train(env, seed=slow[0], **options), runs, slow[0])


@cases(
    "method, old, new",
    [
        ("single", "self.descend(state, action, target)", "self.descend(state, action, -target)"),
        ("single", "td_target(reward, next_values, terminated, self.gamma)\n        self.descend",
         "td_target(2 * reward, next_values, terminated, self.gamma)\n        self.descend"),
        ("table", "+ noise).argmax()", "- noise).argmax()"),
        ("double", "self.rng.random() < 0.5", "self.rng.random() < 0.9"),
        ("sarsa", "return reward + gamma * future", "return (2 if reward else 0) + gamma * future"),
    ],
)  # fmt: skip
def test_train_many_follows_an_edit_of_the_file(method, old, new):
    env, edited = fq.lake("SFF,FHF,FFG"), load_edited_module(old, new)
    total_returns = fq.train_many(env, method, seeds=range(20), episodes=6).returns.sum(1)
    # The first seed receives no reward, so it alone would miss some of the edits.
    seeds = total_returns.argsort()
    with pytest.warns(UserWarning, match="one at a time"):
        runs = edited.train_many(env, method, seeds=seeds, episodes=6)
    assert not np.array_equal(runs.Q, fq.train_many(env, method, seeds=seeds, episodes=6).Q)
    assert total_returns.min() == 0
    for i, seed in enumerate(seeds):
        assert_same_run(edited.train(env, method, seed=seed, episodes=6), runs, i)


def test_train_many_follows_a_patch_that_only_failures_trigger(monkeypatch):
    def learn_with_hole_penalty(self, state, action, reward, next_state, terminated):
        learn(self, state, action, reward - (next_state == 0), next_state, terminated)

    learn = fq.Single.learn
    monkeypatch.setattr(fq.Single, "learn", learn_with_hole_penalty)
    with pytest.warns(UserWarning, match="different results"):
        assert_each_seed_matches_train(fq.lake("HSG"), "single", range(64), episodes=3)


def test_train_many_warns_once_with_the_reason_for_a_fallback(monkeypatch):
    monkeypatch.setattr(fq._VectorSingle, "compute_max_group_size", lambda *shape: 16)
    monkeypatch.setattr(fq._VectorSingle, "learn", lambda *args: float("not a number"))
    with pytest.warns(UserWarning, match="ValueError.*not a number") as caught:
        assert_each_seed_matches_train(LAKE, "single", range(32), episodes=2)
    assert len(caught) == 1


def test_train_many_does_not_hide_a_fault_in_the_array_code(monkeypatch):
    monkeypatch.delattr(fq, "_select_actions")
    with pytest.raises(NameError):
        fq.train_many(seeds=range(16), episodes=1)


def make_configs(method, shape, is_masked):
    """Configurations that share a loop, and some that cannot."""
    step = "alpha" if method == "table" else "lr"
    weights = np.random.default_rng(0).integers(2, size=shape).astype(float)
    configs = [
        {},
        {"gamma": 0.5, step: lambda i: 0.5 / (i + 1)},
        {"epsilon": lambda i: 1 - i / 5, "weights": weights},
        {"epsilon": 0.3, step: 0.3},
        {"epsilon": 0, step: 0},
        {"gamma": 1, "weights": -weights},
    ]
    if not is_masked:
        configs.append({"weights": np.where(np.eye(*shape), -np.inf, 0), "epsilon": 0.5})
    extras = {"single": {"replay": 1}, "sarsa": {"features": weights + 1}, "model": {"sweeps": 2}}
    return dict(enumerate([*configs, extras.get(method, {})]))


@cases("method", VECTORISED)
@cases("is_masked", [False, True])
def test_train_configs_equals_train_many_for_each_configuration(method, is_masked, scalar_episodes):
    env = make_random_mdp(np.random.default_rng(12), True) if is_masked else fq.lake("SFF,FHF,FFG")
    configs = make_configs(method, fq.solve(env).Q.shape, is_masked)
    options = {"seeds": [4, 0, 9, 2, 7, 3], "episodes": 9, "snapshot_interval": 3}
    runs = fq.train_configs(env, method, configs=configs, **options)
    if not (is_masked and method == "model"):
        assert len(scalar_episodes) <= 9 * 6 * (len(configs) - 2)
    assert list(runs) == list(configs)
    for name, config in configs.items():
        expected = fq.train_many(env, method, **options, **config)
        assert_same_run(runs[name], expected)
        losses = (fq.compute_curve(env, run, "loss")[1] for run in (runs[name], expected))
        assert_array_equal(*losses)


def test_train_configs_calls_a_shared_schedule_once_for_each_episode():
    calls = []
    configs = {lr: {"lr": lr} for lr in (0.1, 0.2)}
    fq.train_configs(
        configs=configs, seeds=range(8), episodes=3, epsilon=lambda i: calls.append(i) or 0.1
    )
    assert calls == [0, 1, 2]


def assert_omits_unstable_configs(env, method, seed_count, episodes=12, **options):
    """A step size of 1e30 overflows to NaN, and one of 5 stays finite. Zeros make actions tie."""
    name = "alpha" if method == "table" else "lr"
    configs = {size: {name: size} for size in (1e30, 0.1, 5, 0.2, 1e200)}
    weights = fq.train(env, RandomStepTable, episodes=0).W
    shared = {"seeds": range(seed_count), "episodes": episodes, "weights": weights, "epsilon": 0.2}
    with pytest.warns(UserWarning) as caught:
        runs = fq.train_configs(env, method, configs=configs, **shared, **options)
    (message,) = (str(each.message) for each in caught if "overshoots" not in str(each.message))
    assert re.findall(r"configs\[(.*?)\]", message) == ["1e+30", "5", "1e+200"]
    assert list(runs) == [0.1, 0.2]
    for size, run in runs.items():
        assert_same_run(run, fq.train_many(env, method, **shared, **configs[size]))


@cases("method", VECTORISED)
@cases("is_masked", [False, True])
def test_train_configs_omits_the_configurations_that_diverge(method, is_masked, capsys):
    env = make_random_mdp(np.random.default_rng(12), is_masked)
    assert_omits_unstable_configs(env, method, 4, episodes=20, progress=True)
    assert capsys.readouterr().err.endswith("400 of 400\n")


def test_train_configs_shares_a_large_loop_with_configurations_that_diverge(scalar_episodes):
    # The last pair is unavailable, so a trial with NaN that takes it has no outcome to look up.
    P = [[[(1, 1, -1, False)], [(1, 1, -2, False)]], [[(0.5, 0, 1, False), (0.5, 0, 0, True)], []]]
    assert_omits_unstable_configs(fq.mdp(P, max_steps=9), "single", 50)
    assert len(scalar_episodes) < 12 * 20


def test_train_configs_omits_a_diverging_configuration_in_an_executor(executor):
    env = fq.mdp(make_masked_table(), max_steps=5)
    assert_omits_unstable_configs(env, "single", 8, executor=executor)
    assert_omits_unstable_configs(gym.Wrapper(env), "single", 2, executor=executor)
    error = catch_divergence(fq.train_many, env, seeds=[0, 1], lr=1e30, executor=executor)
    assert error.run is None


@cases("step_sizes", [[5], [5, 6]])
def test_train_configs_raises_if_every_configuration_diverges(step_sizes):
    configs = {lr: {"lr": lr} for lr in step_sizes}
    error = catch_divergence(fq.train_configs, configs=configs, seeds=[0], episodes=60)
    assert re.findall(r"configs\[(.*?)\]", str(error)) == list(map(str, step_sizes))
    assert error.run is None


@cases(
    "options, cause",
    [
        ({"configs": {}}, "configs"),
        ({"configs": [{"lr": 0.1}]}, "configs"),
        ({"configs": {"lr": [0.1, 0.2]}}, "configs"),
        ({"configs": {1: {}, 2: {"lr": -1}}}, "lr"),
        ({"configs": {1: {"seed": 1}}}, "seeds"),
        ({"lr": 0.2}, r"lr.*configs\[2\]"),
        ({"snapshot_interval": 0}, "snapshot_interval"),
        ({"snapshot_interval": -5}, "snapshot_interval"),
        ({"watch": print}, "snapshot_interval"),
        ({"episodes": 1_000_000, "snapshot_interval": 1}, "limit"),
        ({"episodes": 30_000_000, "epsilon": lambda i: pytest.fail("it was called")}, "limit"),
    ],
)
def test_train_configs_names_an_invalid_argument_before_training(options, cause, scalar_episodes):
    with pytest.raises((ValueError, TypeError), match=cause):
        fq.train_configs(**{"configs": {1: {}, 2: {"lr": 0.1}}, "seeds": [0, 1]} | options)
    assert not scalar_episodes


def test_train_many_follows_a_subclass_that_overrides_learn():
    class Counting(fq.Single):
        def learn(self, state, action, *rest):
            self.W[state, action] += 1

    runs = fq.train_many(LAKE, Counting, seeds=range(70), episodes=2, weights=np.zeros((16, 4)))
    assert_array_equal(runs.W.sum((1, 2)), runs.lengths.sum(1))


@cases("seed_count", [3, 16])
def test_train_many_calls_a_schedule_once_for_each_episode(seed_count):
    powers = (0.9**i for i in itertools.count(1))
    train = functools.partial(fq.train_many, seeds=range(seed_count), episodes=20)
    assert_same_run(train(epsilon=lambda _: next(powers)), train(epsilon=lambda i: 0.9 ** (i + 1)))
    assert next(powers) == 0.9**21


@pytest.mark.filterwarnings("ignore:overflow")
def test_train_many_reports_divergence_when_vectorised():
    env = fq.mdp([[[(0.05, 0, -1e308, False), (0.95, 0, 0, True)]]])
    with pytest.raises(FloatingPointError):
        fq.train_many(env, "table", seeds=range(50), episodes=20, gamma=1)


def test_train_many_bounds_its_memory_by_grouping_seeds():
    runs, peak = measure_peak_megabytes(
        lambda: fq.train_many(seeds=range(4200), episodes=1, max_steps=3)
    )
    assert peak < 40
    assert_same_run(fq.train(seed=4199, episodes=1, max_steps=3), runs, -1)


@pytest.fixture(scope="module", params=["fork", "spawn"])
def executor(request):
    if request.param not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {request.param}")
    context = multiprocessing.get_context(request.param)
    # A forked worker would otherwise inherit the filters that turn warnings into errors.
    with ProcessPoolExecutor(2, context, warnings.resetwarnings) as pool:
        list(pool.map(abs, range(4)))  # so that the workers start before any test sets a global
        yield pool


def make_lambda_penalty_lake():
    lake = fq.lake()
    return gym.wrappers.TransformReward(lake, lambda r: r - (lake.unwrapped.s in (5, 7, 11, 12)))


class HoldsALock(TableEnv, gym.utils.EzPickle):
    def __init__(self):
        TableEnv.__init__(self, [{0: [(0.5, 0, 0, True), (0.5, 0, 1, True)]}])
        gym.utils.EzPickle.__init__(self)
        self.lock = threading.Lock()


@cases(
    "make, method, seeds, options",
    [
        (fq.lake, "single", 100, {"epsilon": lambda i: 1 / (i + 1)}),
        (lambda: gym.Wrapper(fq.lake()), "optimistic", 9, {}),
        (lambda: LAKE, RandomStepTable, 3, {"snapshot_interval": 5}),
        (lambda: LAKE, type("Local", (RandomStepTable,), {}), 1, {}),
        (lambda: fq.mdp(make_masked_table()), "double", 40, {"snapshot_interval": 7}),
        (make_lambda_penalty_lake, "table", 4, {}),
        (HoldsALock, "table", 4, {}),
    ],
)
def test_train_many_gives_the_same_result_in_an_executor(
    executor, make, method, seeds, options, capsys
):
    env, options = make(), {"seeds": range(seeds), "episodes": 20, **options}
    runs = fq.train_many(env, method, executor=executor, progress=True, **options)
    assert_same_run(runs, fq.train_many(env, method, **options))
    assert capsys.readouterr().err.endswith(f"{20 * seeds:,} of {20 * seeds:,}\n")


def test_train_configs_gives_the_same_result_in_an_executor(executor):
    configs = make_configs("table", (16, 4), is_masked=False)
    options = {"configs": configs, "seeds": range(12), "episodes": 6, "snapshot_interval": 2}
    expected = fq.train_configs(LAKE, "table", **options)
    for name, run in fq.train_configs(LAKE, "table", executor=executor, **options).items():
        assert_same_run(run, expected[name])


def make_mutated_env():
    env = HoldsALock()
    env.P = [{0: [(0.5, 0, 0, True), (0.5, 0, 7, True)]}]
    return env


GLOBALS = {}


def penalise_holes_by_global(reward):
    return reward - ("lake" in GLOBALS and getattr(GLOBALS["lake"].unwrapped, "s", 0) in (5, 12))


@cases("fault", ["reads a global", "loses an attribute", "keeps state", "ignores its seed"])
def test_train_many_rejects_an_executor_if_the_copy_gives_another_result(
    executor, fault, monkeypatch
):
    monkeypatch.setitem(GLOBALS, "lake", lake := fq.lake())
    env = {
        "reads a global": gym.wrappers.TransformReward(lake, penalise_holes_by_global),
        "loses an attribute": make_mutated_env(),
        "keeps state": gym.wrappers.NormalizeReward(make_lake_with_rewards((1, -1, 0))),
        "ignores its seed": gym.wrappers.TransformReward(lake, lambda r: np.random.random()),
    }[fault]
    with pytest.raises(ValueError, match="executor"):
        fq.train_many(env, seeds=range(4), episodes=20, executor=executor)


class GloballySeeded(gym.RewardWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return self.env.reset(seed=seed)

    def reward(self, reward):
        return np.random.random()


def test_train_many_allows_seeded_global_draws_in_processes_and_threads(executor):
    job = functools.partial(fq.train_many, GloballySeeded(fq.lake()), seeds=range(4), episodes=3)
    assert_same_run(job(executor=executor), job())
    with ThreadPoolExecutor(2) as threads:
        assert_same_run(job(executor=threads), job())


def test_train_many_gives_an_executor_of_unknown_size_16_groups():
    class Cluster(Executor):
        def submit(self, call):
            futures.append(future := Future())
            future.set_result(call())
            return future

    futures = []
    fq.train_many(LAKE, "table", seeds=range(1024), episodes=1, executor=Cluster())
    assert len(futures) == 16


@cases("error", [KeyboardInterrupt, ZeroDivisionError])
def test_train_many_cancels_the_queued_groups_after_an_error(error):
    class FailsSecondGroup(Executor):
        def submit(self, call):
            futures.append(future := Future())
            if len(futures) == 2:
                future.set_exception(error())
            return future

    futures = []
    with pytest.raises(error):
        fq.train_many(seeds=range(5), episodes=1, executor=FailsSecondGroup())
    assert [future.cancelled() for future in futures] == [True, False, True, True, True]


# ==== Part 6. Output ====

# ---- Display -------------------------------------------------------------------------------------


def test_show_draws_a_wide_lake_without_values():
    env = fq.lake("S" + "F" * 11 + "GH", slippery=False)
    assert fq.show(env, fq.solve(env).Q) == "> " * 12 + "G H"


def test_show_draws_the_cliff_as_a_grid():
    rows = [row.split() for row in fq.show(CLIFF, fq.solve(CLIFF, 1).Q).split("\n")]
    assert rows[3] == ["^", "-13", *"C" * 10, "G"]
    assert rows[2][::2] == [*">" * 11, "v"] and rows[0][:2] == [">v", "-14"]


def test_show_aligns_a_table_of_long_states():
    env = EchoEnv(spaces.Dict(somewhere=spaces.Discrete(11), something=spaces.Discrete(1)))
    heading, *rows = fq.show(env, np.identity(11)).split("\n")
    assert {row.rindex("  {") for row in rows} == {heading.index("  best")}


def test_show_takes_a_run_or_a_solution():
    for result in fq.train(episodes=50), fq.solve(LAKE):
        assert fq.show(LAKE, result) == fq.show(LAKE, result.Q)


def test_show_ranks_actions_whose_values_are_tiny():
    assert fq.show(fq.lake("SG"), [[0, 1e-30, 2e-30, 0], [0] * 4]).split()[0] == ">"


@cases("sign", [1, -1])
def test_show_lists_states_that_were_learned(sign):
    env, visited = gym.wrappers.TransformReward(gym.make("Blackjack-v1"), lambda r: sign), set()
    run = fq.train(env, episodes=100, watch=lambda agent, transition: visited.add(transition[0]))
    hands = fq.Numbering(env.observation_space)
    shown = [hands.number(eval(hand)) for hand in re.findall(r"\(.*\)", fq.show(env, run))]
    assert len(shown) == 12 and set(shown) <= visited


def test_plot_draws_a_moving_average_for_each_run_and_a_band_for_many_seeds():
    one, many = fq.train(episodes=100), fq.train_many(seeds=range(4), episodes=200)
    curves = fq.plot(LAKE, {"one": one, "many": many}).axes[0]
    smoothed = np.array([np.convolve(row, np.ones(10) / 10, "valid") for row in many.returns])
    assert_allclose(curves.lines[0].get_ydata(), np.convolve(one.returns, np.ones(5) / 5, "valid"))
    assert_allclose(curves.lines[1].get_xydata(), np.c_[10:201, smoothed.mean(0)])
    (band,) = curves.collections
    top = smoothed.mean(0) + 2 * stats.sem(smoothed)
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(top.max())
    bottom = smoothed.mean(0) - 2 * stats.sem(smoothed)
    assert band.get_paths()[0].vertices[:, 1].min() == pytest.approx(bottom.min())
    assert curves.get_xlabel() and curves.get_ylabel()


@cases(
    "env, marks, start, arrow",
    [
        (fq.lake("SH,FG", slippery=False), "HG", (0, 0), (0, -1)),
        (CLIFF, "C" * 10 + "G", (0, 3), (0, 1)),
    ],
)
def test_plot_maps_the_values_and_actions_of_the_first_run(env, marks, start, arrow):
    Q = fq.solve(env).Q
    runs = {"solved": fq.train(env, weights=Q, episodes=0), "other": fq.train(env, episodes=1)}
    axes = fq.plot(env, runs).axes[1]
    V, arrows = axes.images[0].get_array().ravel(), axes.collections[-1]
    assert_array_equal(V.compressed(), Q.max(1)[~V.mask])
    assert "".join(text.get_text() for text in axes.texts) == marks
    assert [
        (u, v) for *cell, u, v in np.c_[arrows.XY, arrows.U, arrows.V] if (*cell,) == start
    ] == [arrow]


def test_plot_draws_only_the_curve_where_there_is_no_grid():
    (curves,) = fq.plot(TAXI, fq.train(TAXI, "sarsa", episodes=2)).axes
    assert [text.get_text() for text in curves.get_legend().get_texts()] == ["sarsa"]


def test_plot_maps_each_arrow_of_the_first_seed():
    runs = fq.train_many(seeds=range(2), episodes=30)
    arrows = fq.plot(LAKE, runs, panels=["map"]).axes[0].collections[-1]
    directions = [(-1, 0), (0, -1), (1, 0), (0, 1)]
    states = [s for s, letter in enumerate("".join(ROWS)) if letter in "SF"]
    expected = [(s % 4, s // 4, *directions[runs.policy[0, s]]) for s in states]
    assert_array_equal(np.c_[arrows.XY, arrows.U, arrows.V], expected)
    assert not np.array_equal(*runs.policy[:, states])


def test_plot_draws_each_panel_from_compute_curve():
    runs, names = (
        fq.train_many(seeds=[0, 1], episodes=40, snapshot_interval=10),
        ["error", "score", "loss"],
    )
    figure = fq.plot(LAKE, {"runs": runs, "planner": fq.solve(LAKE)}, panels=names)
    for name, axes in zip(names, figure.axes, strict=True):
        episodes, values = fq.compute_curve(LAKE, runs, name)
        assert_allclose(axes.lines[0].get_xydata(), np.c_[episodes, values.mean(0)])
        assert name in axes.get_title().lower()
    assert_allclose(figure.axes[1].lines[1].get_ydata(), 0.740165, atol=1e-6)


def test_plot_draws_a_solution_as_its_residuals_and_its_map():
    solution = fq.solve(LAKE)
    residuals, value_map = fq.plot(LAKE, solution).axes
    assert_array_equal(residuals.lines[0].get_ydata(), solution.residuals)
    assert residuals.get_yscale() == "log"
    assert value_map.images[0].get_array()[0, 0] == solution.Q[0].max()


def test_plot_draws_plain_returns_in_the_callers_axes():
    figure, (left, right) = pyplot.subplots(1, 2)
    assert fq.plot(LAKE, {"list": [0, 1, 3], "seeds": [[0, 2], [2, 4]]}, ax=right) is figure
    assert [line.get_ydata().tolist() for line in right.lines] == [[0, 1, 3], [1, 3]]
    assert not left.lines
    assert len(pyplot.get_fignums()) == 1


@cases("length, scale", [(2000, "linear"), (20_000, "log")])
def test_plot_adds_a_second_call_to_the_same_axes(length, scale):
    axes = pyplot.subplots()[1]
    fq.plot(LAKE, {"short": np.zeros(200)}, ax=axes)
    fq.plot(LAKE, {"long": np.full(length, 5)}, ax=axes)
    left, right = axes.get_xlim()
    assert left == 0 if scale == "linear" else 0 < left < 10
    assert right >= length
    assert axes.get_xscale() == scale
    assert axes.get_ylim()[1] >= 5
    colours = [line.get_color() for line in axes.lines]
    assert len(set(colours)) == 2
    legend = axes.get_legend()
    assert [text.get_text() for text in legend.texts] == ["short", "long"]
    assert [handle.get_color() for handle in legend.legend_handles] == colours


@cases("panels", [["loss", "score"], ["score", "loss"], ["return", "residual"]])
def test_plot_has_one_legend_for_all_its_panels(panels):
    runs = {"run": fq.train(episodes=2, snapshot_interval=1), "planner": fq.solve(LAKE)}
    figure = fq.plot(LAKE, runs, panels=panels)
    (legend,) = filter(None, (axes.get_legend() for axes in figure.axes))
    assert [text.get_text() for text in legend.texts] == ["run", "planner"]


def test_plot_keeps_a_short_run_and_a_long_one_readable():
    (axes,) = fq.plot(LAKE, {"short": np.ones(30), "long": np.arange(2000) % 2}).axes
    assert set(axes.lines[1].get_ydata()) == {0.5}
    assert axes.get_xscale() == "log"


@cases("count", [2, 12, 25])
def test_plot_distinguishes_identical_curves(count):
    lines = fq.plot(LAKE, dict.fromkeys(range(count), (0, 1))).axes[0].lines
    assert len({line.get_color() for line in lines}) == count
    assert len({line.get_markevery() for line in lines}) == count
    assert lines[0].get_linestyle() != lines[1].get_linestyle()


@cases("panels", [None, ["return"]])
def test_plot_draws_the_returns_of_different_maps_together(panels):
    runs = {name: fq.train(fq.lake(name), episodes=3) for name in ("8x8", "4x4")}
    (axes,) = fq.plot(LAKE, runs, panels=panels).axes
    assert len(axes.lines) == 2


def test_plot_keeps_the_settings_that_a_backend_makes_with_the_first_figure(monkeypatch):
    def make_figure_in_notebook(**options):
        pyplot.rcParams["figure.dpi"] = 72.0
        return make_figure(**options)

    make_figure = pyplot.figure
    monkeypatch.setattr(pyplot, "figure", make_figure_in_notebook)
    with pyplot.rc_context():
        fq.plot(LAKE, [0, 1])
        assert pyplot.rcParams["figure.dpi"] == 72
        assert pyplot.rcParams["font.size"] == 10


@cases(
    "env, options, cause",
    [
        (LAKE, {"panels": ["scores"]}, "panels.*score"),
        (LAKE, {"panels": []}, "panels"),
        (LAKE, {"panels": ["score"]}, "snapshot_interval"),
        (LAKE, {"panels": ["residual"]}, "Solution"),
        (LAKE, {"panels": ["return", "map"], "ax": object()}, "ax"),
        (TAXI, {"panels": ["map"]}, "map"),
    ],
)
def test_plot_names_an_invalid_argument_and_opens_no_figure(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        fq.plot(env, fq.train(env, episodes=1), **options)
    assert not pyplot.get_fignums()


def test_plot_keeps_names_as_they_were_typed():
    names = ["$\\nonsense$", "_private", 0.1]
    figure = fq.plot(LAKE, dict.fromkeys(names, fq.train(episodes=3)))
    figure.savefig(io.BytesIO(), dpi=20)
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == list(map(str, names))


@cases("runs", [{}, np.zeros((16, 4)), {"Q": np.zeros((16, 4))}])
def test_plot_rejects_what_is_not_a_run(runs):
    with pytest.raises(TypeError, match="runs"):
        fq.plot(LAKE, runs)


# ---- Command line --------------------------------------------------------------------------------


def test_main_prints_the_ceiling_and_a_suggestion(capsys):
    out = run_cli(capsys, "--episodes", 150, "--gamma", 0.1)
    assert "0.740165" in out and "0.744190" in out and "--method optimistic" in out
    assert "No reward was seen" in run_cli(capsys, "--map", "SHG", "--episodes", 20)
    assert "real episodes" in run_cli(capsys, "--env", "Blackjack", "--episodes", 20)


def test_main_prints_the_mean_return_of_each_tenth(capsys):
    rows = [line.split() for line in run_cli(capsys, "--episodes", 500).split("\n")[1:11]]
    means = fq.train(episodes=500).returns.reshape(10, 50).mean(1)
    assert [int(row[0]) for row in rows] == list(range(50, 501, 50))
    assert_allclose([float(row[1]) for row in rows], means, atol=5e-4)
    assert rows[means.argmax()][2] == "#" * 30


def test_main_json_matches_train(capsys):
    result = run_cli(
        capsys, "--json", "--episodes", 200, "--seed", 4, "--lr", 0.2, "--max-steps", 150
    )
    run = fq.train(episodes=200, seed=4, lr=0.2, max_steps=150)
    assert result["policy"] == run.policy.tolist()
    assert result["score"] == fq.evaluate(LAKE, run.policy, max_steps=150).mean


def test_main_explain_uses_the_given_settings(capsys):
    out = run_cli(capsys, "--explain", "--method", "table", "--alpha", 0.6, "--gamma", 0.7)
    assert "+ 0.7 * " in out
    assert " - 0.3 * " in out


def test_main_explain_shows_the_largest_loss_of_a_step_that_moves_and_continues(capsys):
    steps, other_steps, agent = [], [], fq.train(episodes=100, seed=1).agent

    def record_step(agent, transition):
        s, _, _, s2, terminated = transition
        is_preferred = s2 != s and not terminated
        (steps if is_preferred else other_steps).append(fq.explain(agent.W, *transition))

    fq.train(LAKE, agent, episodes=1, watch=record_step)
    expected = max(steps, key=lambda step: step.loss)
    assert len(steps) > 2
    assert max(step.loss for step in other_steps) > expected.loss
    assert run_cli(capsys, "--explain", "--episodes", 100, "--seed", 1) == f"{expected}\n"


def test_main_respects_masks(capsys, monkeypatch, tmp_path):
    spec = gym.envs.registration.EnvSpec(
        "Shelves-v0", make_masked_corridor, disable_env_checker=True
    )
    monkeypatch.setitem(gym.registry, "Shelves-v0", spec)
    assert run_cli(capsys, "--env", "Shelves-v0", "--episodes", 0, "--json")["score"] == 12
    W = np.where(np.arange(4) == 3, -np.inf, np.full((16, 4), -7.0))
    np.save(path := tmp_path / "W.npy", W)
    assert "* -7 = " in run_cli(capsys, "--load", path, "--episodes", 0, "--explain").split("\n")[2]


@cases(
    "line, cause",
    [
        ("--env FrozenLake-v0", "FrozenLake-v1"),
        ("--env CartPole-v1", "discretise"),
        ("--env Taxi --no-slip", "--no-slip"),
        ("--env Taxi --map 4x4", "--map"),
        ("--map nowhere.txt", "nowhere.txt"),
        ("--lr -0.1", "lr"),
        ("--alpha 0.1", "has no setting alpha"),
        *(
            (f"--explain --method {m}", "--explain")
            for m in ("optimistic", "model", "sarsa", "double")
        ),
        ("--explain --freeze 5", "--explain"),
        ("--episodes many", "--episodes"),
        ("--load nowhere.npy", "nowhere.npy"),
        ("--load LICENSE --method optimistic", "--load"),
    ],
)
def test_main_reports_a_usage_error_in_one_line(line, cause, capsys, monkeypatch):
    monkeypatch.chdir(HERE)
    assert cause in get_error_line(capsys, *line.split())


def test_main_saves_and_loads_weights(tmp_path, capsys):
    real, link = tmp_path / "weights", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    trained = run_cli(capsys, "--method", "optimistic", "--episodes", 50, "--save", link, "--json")
    assert_array_equal(np.load(real), fq.train(LAKE, "optimistic", episodes=50).W)
    assert real.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2
    loaded = run_cli(capsys, "--load", link, "--episodes", 0, "--json")
    assert (loaded["policy"], loaded["score"]) == (trained["policy"], trained["score"])


@cases("method, seed_flags, seed", [("table", [], None), ("optimistic", ["--seed", 8], 8)])
def test_main_resumes_from_a_checkpoint_under_any_name(method, seed_flags, seed, tmp_path, capsys):
    command = "--method", method, "--episodes", 30, "--save", tmp_path / "agent.NPZ"
    run_cli(capsys, *command, "--seed", 3)
    (tmp_path / "agent.NPZ").rename(tmp_path / "renamed.npy")
    run_cli(capsys, *command, *seed_flags, "--load", tmp_path / "renamed.npy")
    agent = fq.train(LAKE, method, episodes=30, seed=3).agent
    fq.train(LAKE, agent, episodes=30, seed=seed)
    (resumed := fq.METHODS[method](16, 4)).load_checkpoint(tmp_path / "agent.NPZ")
    assert_same_run(*(fq.train(LAKE, each, episodes=9) for each in (agent, resumed)))


@cases(
    "agent, suggestion",
    [
        (fq.ModelBased(16, 4), "--method model"),
        (fq.Single(16, 4, gamma=0.5), "--gamma 0.5"),
        (fq.Single(64, 4), "--map"),
        (fq.Single(16, 4, features=BIAS), "Python"),
        (RandomStepTable(16, 4), "Python"),
    ],
)
def test_main_names_the_flag_that_a_checkpoint_needs(agent, suggestion, checkpoint_path, capsys):
    agent.save_checkpoint(checkpoint_path)
    assert suggestion in get_error_line(capsys, "--load", checkpoint_path)


@cases("path", ["", "/no/W.npy", "/new/", "/" + "W" * 300, "/map"])
def test_main_checks_the_path_of_the_weights_before_training(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fq, "train", lambda *args, **options: pytest.fail("it trained"))
    (tmp_path / "map").write_text(TEXT)
    assert "--save" in get_error_line(
        capsys, "--map", tmp_path / "map", "--save", f"{tmp_path}{path}"
    )


@cases("name", ["W.npy", "agent.npz"])
def test_main_keeps_the_old_file_if_the_disk_fills(name, tmp_path):
    pytest.importorskip("resource")
    (path := tmp_path / name).write_text("old")
    # Python ignores SIGXFSZ, so a write past this limit fails as it would on a full disk.
    code = (
        "import resource, frozen_q; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512)); frozen_q.main()"
    )
    process = start_python("-c", code, "--episodes=1", "--save", path)
    assert name.encode() in process.communicate()[1]
    assert process.returncode == 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


INVALID_FILES = {
    "empty": b"",
    "text": b"text",
    "a pickle": pickle.dumps(FailsIfUnpickled()),
    "objects": serialise_array(np.array([FailsIfUnpickled()])),
    "cut short": serialise_array(ZEROS)[:-8],
    "half a header": serialise_array(ZEROS)[:20],
    "a damaged header": serialise_array(ZEROS).replace(b"}", b" "),
    "an archive": serialise_array(ZEROS, np.savez),
    "NaN": serialise_array(ZEROS + np.nan),
    "strings": serialise_array(ZEROS.astype(str)),
    "transposed": serialise_array(ZEROS.T),
}


@cases("kind", INVALID_FILES)
def test_main_names_an_invalid_weights_file_and_never_unpickles_it(kind, tmp_path, capsys):
    (tmp_path / "W.npy").write_bytes(INVALID_FILES[kind])
    message = get_error_line(capsys, "--load", tmp_path / "W.npy")
    assert "W.npy" in message and (kind != "transposed" or "(16, 4)" in message)


@cases("masked_pairs", [[], [(0, 1), (9, 3)]], ids=["format 1", "format 2"])
@cases("name", ["old.npy", "old.npz"])
def test_main_loads_the_weights_of_every_release(name, masked_pairs, tmp_path, capsys):
    W = np.random.default_rng(0).normal(size=(16, 4))
    for pair in masked_pairs:
        W[pair] = -np.inf
    (tmp_path / name).write_bytes(serialise_array(W))
    run_cli(capsys, "--load", tmp_path / name, "--episodes", 0, "--save", tmp_path / "new.npy")
    assert_array_equal(np.load(tmp_path / "new.npy"), W)


@cases("name, start", [("run.PNG", b"\x89PNG"), ("run.pdf", b"%PDF")])
def test_main_saves_a_plot(name, start, tmp_path, capsys):
    assert run_cli(capsys, "--episodes", 20, "--plot", tmp_path / name, "--json")["planner"] > 0
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [start]


@cases(
    "env, titles",
    [(LAKE, ["Score", "Loss", "Values"]), (TAXI, ["Score", "Loss"]), ("Blackjack", ["Training"])],
)
def test_main_plots_the_curves_that_are_exact(env, titles, tmp_path, capsys):
    run_cli(capsys, "--env", env, "--episodes", 2, "--plot", tmp_path / "run.svg")
    assert [axes.get_title().split()[0] for axes in pyplot.gcf().axes] == titles


@cases("path", ["no/run.png", "run", "run.pgf", "weights.png"])
def test_main_checks_the_plots_path_before_training(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fq, "train", lambda *args, **options: pytest.fail("it trained"))
    assert "--plot" in get_error_line(
        capsys, "--save", tmp_path / "weights.png", "--plot", tmp_path / path
    )
    assert not list(tmp_path.iterdir())


def test_main_needs_matplotlib_only_for_a_plot(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; import frozen_q; frozen_q.main()"
    out, err = start_python("-c", code, "--episodes=1").communicate()
    assert b"planner" in out and not err
    out, err = start_python(
        "-c", code, "--episodes=50000000", "--plot", tmp_path / "a.png"
    ).communicate()
    assert b"pip install matplotlib" in err and err.count(b"\n") == 1


def test_main_prints_to_an_ascii_terminal():
    process = start_python(
        "frozen_q.py", "--episodes=9", env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    out, err = process.communicate()
    assert (process.returncode, err) == (0, b"") and b"planner" in out


def test_main_exits_silently_on_a_closed_pipe():
    process = start_python("frozen_q.py", "--episodes=9")
    process.stdout.close()
    assert (process.communicate()[1], process.returncode) == (b"", 141)


def test_main_exits_silently_on_ctrl_c_and_saves_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fq, "gradient", lambda *args: signal.default_int_handler(0, None))
    assert fq.main(["--save", str(tmp_path / "W.npy")]) == 130
    assert capsys.readouterr() == ("", "") and not list(tmp_path.iterdir())


# ==== The whole module, and the README ====


@cases(
    "call, cause",
    [
        (lambda: fq.train("FrozenLake-v0"), "FrozenLake-v1"),
        (lambda: fq.train("CartPole-v1"), "Box.*TransformObservation"),
        (lambda: fq.train(ROWS), "env"),
        (lambda: fq.train(gym.make_vec(LAKE, num_envs=4)), "vector environment.*train_many"),
        (lambda: fq.train(EchoEnv(spaces.Discrete(10**12))), "4,000,000"),
        (lambda: fq.train(EchoEnv(spaces.Box(0, 255, (210, 160, 3), np.uint8))), "4,000,000"),
        (lambda: fq.train_many(seeds=8), "seeds"),
        (lambda: fq.train_many(seeds=range(10**20)), "seeds.*1,000,000"),
        (lambda: fq.train_many(seeds=range(2000), features=np.ones((16, 100_000))), "seeds.*limit"),
        (lambda: fq.train_many(LAKE, fq.Table(16, 4), seeds=[0]), "method"),
        (lambda: fq.evaluate(LAKE, BEST_POLICY, episodes=10**10), "episodes"),
        (lambda: fq.train(LAKE, fq.Table(4, 16)), r"\(4, 16\), not \(16, 4\)"),
        (lambda: fq.train(LAKE, fq.Table(16, 4), gamma=0.5), "gamma"),
        (lambda: fq.train(LAKE, "sarsa", replay=1), "replay"),
        (lambda: fq.train(LAKE, watch=3), "callable"),
        (lambda: fq.train_many(seeds=[0], executor=ProcessPoolExecutor), "executor"),
        (lambda: fq.solve(LAKE, method="linear"), "method"),
        (lambda: fq.solve(fq.lake("8x8").unwrapped.P), "mdp.*start=.*max_steps="),
        (lambda: fq.solve(make_forest(50)), "mdp"),
        (
            lambda: fq.solve(
                type("WrapperWithTable", (gym.Wrapper,), {"P": {}})(EchoEnv(spaces.Discrete(2)))
            ),
            r"wrapper.*mdp\(P, start=.*max_steps=",
        ),
        (
            lambda: fq.train(type("Env", (), {"__module__": "gym.core"})()),
            "gymnasium",
        ),
        (lambda: fq.train_many(seeds=[]), "seeds"),
        (lambda: fq.train_many(seeds=[0], watch=print), "snapshot_interval"),
        (lambda: fq.show(LAKE, fq.train_many(seeds=[0], episodes=0)), r"runs\.Q\[i\]"),
        (lambda: fq.compute_curve(LAKE, fq.train(episodes=0), "score"), "snapshot_interval"),
        (lambda: fq.compute_curve(LAKE, fq.train(episodes=0), "reward"), "name.*return"),
        (lambda: fq.train(episodes=0).act(16), "observation"),
        (lambda: fq.train(episodes=0).act((0, {})), "observation"),
        (lambda: fq.evaluate(LAKE, np.zeros((16, 4))), r"\.policy, or Q\.argmax\(-1\)"),
        (lambda: fq.evaluate(LAKE, [-1] * 16), "policy"),
        (lambda: fq.solve("Blackjack-v1"), r"\bP\b"),
        (lambda: fq.ceiling("Blackjack-v1"), "ceiling"),
        (lambda: fq.show(LAKE, BEST_POLICY), r"\bQ\b"),
        (lambda: fq.explain(np.zeros((2, 2)), 2, 0, 0, 0, False), "state"),
        (lambda: fq.explain(np.zeros((2, 2)), 0, 0, 0, 0, False, lr=-1), "lr"),
        (lambda: fq.predict(3, np.zeros((16, 4))), r"\bX\b"),
        (lambda: fq.Model(10_000, 4).tensor(), "200,000,000"),
        (lambda: fq.Model(2, 2).add(0, 0, 0, -1, False), "next_state"),
        (lambda: fq.Model(2, 2).target(np.zeros(2)), r"\bQ\b"),
        (lambda: fq.Model(1, 1).target([[0]], sweeps=1.5), "sweeps"),
        (lambda: fq.lake("missing.txt"), r"missing\.txt"),
        (lambda: fq.lake("5x5"), "4x4, 8x8"),
        (lambda: fq.Model(2, 2).add([0, 1], [0, 1], [1, 1], [0, 0], [0, 0]), "terminated"),
        (lambda: fq.Model(2, 2).add(*np.zeros((5, 3))), "terminated"),
        (lambda: fq.Numbering(spaces.OneOf([spaces.Discrete(2)] * 2)), "OneOf.*not supported"),
        (lambda: fq.Numbering(spaces.Discrete(2)).element(2), "number"),
        (lambda: fq.train(gym.wrappers.TransformReward(fq.lake(), lambda r: [r, r])), "reward"),
        (lambda: fq.train(gym.wrappers.TransformReward(fq.lake(), lambda r: np.nan)), "reward"),
        (lambda: fq.lake(20), "generate_random_map"),
        (lambda: fq.lake(None), "generate_random_map"),
        (lambda: fq.evaluate(LAKE, fq.Table(16, 4)), "pass the run"),
        (lambda: fq.train(LAKE, fq.train(episodes=0)), "run.agent"),
        (lambda: fq.solve(HolePenaltyLake()), "start=.*max_steps="),
        (lambda: fq.lake(["SG" * 1000] * 1000), "limit"),
        (lambda: fq.lake(success_rate=1.5), "success_rate"),
        (lambda: fq.lake(is_slippery=False), "is_slippery"),
    ],
)
def test_module_names_an_invalid_argument_in_one_line(call, cause):
    with pytest.raises((ValueError, TypeError, OSError), match=cause) as error_info:
        call()
    assert "\n" not in str(error_info.value) and len(str(error_info.value)) < 250


@cases("name", sorted(set(fq.__all__) - {"METHODS"}))
def test_module_has_type_hints_that_resolve(name):
    public = getattr(fq, name)
    assert typing.get_type_hints(public) or typing.get_type_hints(public.__init__)


def test_module_works_alone_under_another_name(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "learner.py").write_bytes((HERE / "frozen_q.py").read_bytes())
    code = (
        "import pickle; from app import learner; "
        "print(pickle.loads(pickle.dumps(learner.train(episodes=5))).Q.shape, end='')"
    )
    assert start_python("-c", code, cwd=tmp_path).communicate() == (b"(16, 4)", b"")


def cut_source(part_count):
    """The text of frozen_q.py up to the end of this many parts."""
    source = (HERE / "frozen_q.py").read_text(encoding="utf-8")
    header, *parts = re.split(r"(?m)^(?=# ==== Part )", source)
    assert len(parts) == 6
    return header + "".join(parts[:part_count])


def find_global_references(table):
    names = {x.get_name() for x in table.get_symbols() if x.is_referenced() and x.is_global()}
    return names.union(*map(find_global_references, table.get_children()))


def load_source(source, monkeypatch):
    module = types.ModuleType("cut")
    monkeypatch.setitem(sys.modules, "cut", module)
    exec(source, vars(module))
    return module


@cases("part_count", range(1, 7))
def test_module_cut_after_any_part_has_no_undefined_name(part_count, monkeypatch):
    source = cut_source(part_count)
    module = load_source(source, monkeypatch)
    references = find_global_references(symtable.symtable(source, "cut.py", "exec"))
    implicit = {*dir(builtins), "__conditional_annotations__"}
    assert (references | set(module.__all__)) - set(vars(module)) - implicit == set()
    for name in set(module.__all__) - {"METHODS"}:
        typing.get_type_hints(getattr(module, name))


@cases("part_count", [1, 2])
def test_module_cut_after_the_core_or_the_agents_needs_no_gymnasium(
    part_count, monkeypatch, checkpoint_path
):
    for name in [*sys.modules]:
        if name.partition(".")[0] in ("gymnasium", "matplotlib"):
            monkeypatch.setitem(sys.modules, name, None)
    module = load_source(cut_source(part_count), monkeypatch)
    W = np.zeros((2, 2))
    module.single_update(W, 0, 1, 1.0, 1, True)
    assert W[0, 1] == 0.2
    if part_count == 2:
        agent = module.Single(2, 2, weights=W, epsilon=0)
        agent.learn(0, agent.act(0), 1.0, 1, True)
        assert agent.Q[0, 1] == pytest.approx(0.36)
        agent.save_checkpoint(checkpoint_path)
        (loaded := module.Single(2, 2)).load_checkpoint(checkpoint_path)
        assert_array_equal(loaded.Q, agent.Q)
    with pytest.raises(ImportError, match="gymnasium"):
        load_source(cut_source(3), monkeypatch)


README = (HERE / "README.md").read_text(encoding="utf-8")


def test_readme_snippets_print_what_they_show(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"(?s)```python\n(.*?)```(?:\s*```text\n(.*?)```)?", README)
    assert len(snippets) >= 6
    namespace = {"__name__": "__main__"}
    for code, shown in snippets:
        exec(code, namespace)
        assert capsys.readouterr().out == shown
    pictures = {path.stem for path in tmp_path.glob("*.png")}
    assert pictures == {"loop", "divergence", "step_sizes"}


@cases("diff_indices", [[], [0], [1, 2]], ids=["single", "batch", "tensor"])
def test_readme_loop_learns_the_lake_with_the_core_alone(diff_indices, monkeypatch):
    section = README.partition("## Your own loop")[2]
    code = re.search(r"(?s)```python\n(.*?)```", section)[1]
    diffs = re.findall(r"(?s)```diff\n(.*?)```", section)
    for i in diff_indices:
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", diffs[i])) for sign in "-+")
        assert old in code
        code = code.replace(old, new)
    monkeypatch.setitem(sys.modules, "frozen_q", load_source(cut_source(1), monkeypatch))
    exec(code, namespace := {})
    assert fq.evaluate(LAKE, namespace["W"].argmax(1)).mean > 0.7


def test_readme_event_loop_keeps_its_masks_with_the_agents_alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"(?s)your own events.*?```python\n(.*?)```", README)[1]
    exec(code, namespace := {"np": np, "fq": load_source(cut_source(2), monkeypatch)})
    assert_array_equal(namespace["loaded"].Q, namespace["agent"].Q)
    assert namespace["loaded"].Q[0, 2] == -np.inf


def test_readme_log_recipe_improves_on_a_policy_where_solve_alone_does_worse():
    env = make_inventory()
    current_policy = np.array([7 - held if held < 3 else 0 for held in range(11)])
    agent = fq.Table(11, 11, weights=np.identity(11)[current_policy], alpha=0, epsilon=0.1)
    log = []
    fq.train(env, agent, episodes=150, watch=lambda agent, transition: log.append(transition))
    namespace = {"np": np, "fq": fq, "lake": env, "n_states": 11, "n_actions": 11}
    namespace |= {"log": log, "current_policy": current_policy}
    exec(re.search(r"(?s)```python\n(model = fq.Model.*?)```", README)[1], namespace)
    policies = namespace["planned"], current_policy, namespace["policy"]
    alone, current, recipe = (fq.evaluate(env, policy).mean for policy in policies)
    assert alone < current < recipe


def test_readme_is_short_and_links_the_changelog_of_this_version():
    assert len(README.split()) < 3000
    path = re.search(r"\[changelog\]\((.*?)\)", README)[1]
    assert f"## {fq.__version__}\n" in (HERE / path).read_text(encoding="utf-8")


def test_readme_commands_of_the_original_experiments_run(capsys):
    table = README.partition("| Experiment |")[2].partition("\n\n")[0]
    commands = re.findall(r"`(frozen-q|python bench.py) (.*)`", table)
    assert len(commands) == 5
    for program, line in commands:
        if program == "frozen-q":
            assert "score" in run_cli(capsys, *line.split(), "--episodes=2")
        else:
            assert "softmax" in run_cli(
                capsys, *line.split(), "--episodes=2", "--seeds=1", main=bench.main
            )


def test_readme_commands_print_what_they_show(capsys):
    commands = re.findall(r"(?s)```console\n\$ frozen-q(.*?)\n(.*?)```", README)
    assert commands
    for line, shown in commands:
        fq.main(shlex.split(line))
        assert capsys.readouterr().out == shown


# ==== bench.py ====


def test_bench_uses_only_public_names():
    assert set(re.findall(r"\bfq\.(\w+)", (HERE / "bench.py").read_text())) <= {
        *fq.__all__,
        "__version__",
        "MAX_NUMBERS",
    }


def test_bench_learners_count_steps_alike():
    env = fq.lake("SG", slippery=False, max_steps=1)
    textbook = bench.train_function(bench.run_textbook_loop, env, 25, range(3))
    table = bench.train_method("table", env, 25, range(3))
    assert textbook.lengths.sum(1).tolist() == table.lengths.sum(1).tolist() == [25] * 3


def test_bench_textbook_loop_learns():
    env = gym.wrappers.RecordEpisodeStatistics(fq.lake("SFG", slippery=False))
    bench.run_textbook_loop(env, 200, 0)
    assert np.mean(env.length_queue) < 2.5


def get_bench_rows(capsys, *args):
    return run_cli(capsys, *args, "--json", main=bench.main)["rows"]


@pytest.fixture
def no_repeats(monkeypatch):
    monkeypatch.setattr(bench, "MIN_SECONDS", 1e-9)


@cases(
    "mode, rows",
    [([], 9), (["--grid"], 23), (["--many"], 10), (["--learning"], 9), (["--ablations"], 11)],
)
def test_bench_scores_every_row(mode, rows, capsys, no_repeats):
    args = [*mode, "--map", "SG", "--episodes", 3, "--seeds", 2]
    report = run_cli(capsys, *args, "--json", main=bench.main)
    text = bench.format_report(
        fq.lake("SG"), bench.parse_args(list(map(str, args))), report["rows"]
    )
    assert len(report["rows"]) == rows == text.split("\n\n")[1].count("\n")
    # On this map one action never reaches the goal, and each of the others does so almost surely.
    for row in report["rows"]:
        assert 0.4 < row["score"] <= 1 + 1e-9


@cases("mode", [[], ["--grid"], ["--learning"], ["--ablations"]])
def test_bench_gives_the_score_and_margin_of_train_many(mode, capsys, no_repeats):
    rows = get_bench_rows(capsys, *mode, "--methods", "single", "--episodes", 3, "--seeds", 6)
    scores = compute_scores(LAKE, "single", 6, 3)
    assert scores.std() > 0.001
    for row in filter(lambda row: row["method"] == "single", rows):
        assert row["score"] == pytest.approx(scores.mean())
        assert row["+-95%"] == pytest.approx(stats.t.ppf(0.975, 5) * stats.sem(scores), rel=0.02)


MINE = f"""
import gymnasium as gym
import numpy as np
import frozen_q as fq

class Copy(fq.Table):
    pass

def return_best_policy(env, episodes, seed):
    return np.identity(4)[{BEST_POLICY}], episodes

class Same(fq.Single):
    pass

def make_lake():
    return fq.lake("SFG")

LAKE_OBJECT = make_lake()

class Counter(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 0, action, True, False, {{}}

class Endless(Counter):
    def step(self, action):
        return 0, action, False, False, {{}}

class FailsToStep(Counter):
    def step(self, action):
        return int("not a number")

class Rebuilt(Counter, gym.utils.EzPickle):
    reward = 1

    def step(self, action):
        return 0, self.reward, True, False, {{}}

EDITED = Rebuilt()
EDITED.reward = 7

corridor = [[[], [(1, min(s + 1, 119), 3 * (s == 119), s == 119)]] for s in range(120)]
corridor[0][0] = [(1, 0, 1, True)]
DISTANT_REWARD = fq.mdp(corridor)

def omit_steps(env, episodes, seed):
    return np.zeros((16, 4))

def return_nan(env, episodes, seed):
    return np.full((16, 4), np.nan), episodes

def raise_value_error(env, episodes, seed):
    return int("not a number")

class RaisesValueError(fq.Agent):
    def learn(self, *transition):
        fq.table_update(self.Q, 99, 0, 0, 0, True)
"""


@pytest.fixture
def learner_path(tmp_path, no_repeats):
    (path := tmp_path / "my learner.py").write_text(MINE)
    return path


@cases(
    "single_seconds, answer",
    [([6, 6, 5, 9, 7], "takes 1.50 times as long"), ([6, 3, 4, 7, 7], "as fast as the table")],
)
def test_bench_prints_times_spreads_counts_and_an_answer(
    single_seconds, answer, capsys, monkeypatch
):
    def time_call(call):
        return dataclasses.replace(call(), lengths=np.array([2e6])), next(seconds)

    seconds = (time for single in single_seconds for time in [9, 2, 3, 4, single, 7, 8, 5, 1])
    monkeypatch.setattr(bench, "time_call", time_call)
    _, table, sentence, _ = run_cli(capsys, "--episodes", 2, main=bench.main).split("\n\n")
    _, *rows = (re.split(r"  +", line) for line in table.split("\n"))
    methods, descriptions, stepping, times, step_times, spreads, *_, seeds = zip(*rows, strict=True)
    expected = "textbook loop,table,table,matched table,single,single,batch,model,optimistic"
    assert methods == tuple(expected.split(","))
    assert [i for i, text in enumerate(descriptions) if "identity" in text] == [5]
    assert [i for i, text in enumerate(stepping) if text == "gymnasium"] == [0, 2]
    assert_array_equal(np.array(times, float), [9, 2, 3, 4, 6, 7, 8, 5, 1])
    assert_array_equal(np.array(step_times, float), np.array(times, float) / 2)
    assert_array_equal(np.array(spreads, float), np.identity(9)[4] * stats.iqr(single_seconds) / 2)
    assert_array_equal(np.array(seeds, int), [5, *[30] * 6, 5, 5])
    assert answer in sentence
    assert f"same score, {compute_scores(LAKE, 'single', 30, 2).mean():.3f}" in sentence


def test_bench_scores_the_matched_table_and_an_empty_subclass_as_single(learner_path, capsys):
    args = "--methods", "single", "--episodes", 60, "--seeds", 22, "--mine", f"{learner_path}:Same"
    textbook, *_, matched, single, identity, same = get_bench_rows(capsys, *args)
    assert single["score"] == pytest.approx(compute_scores(LAKE, "single", 22, 60).mean())
    for row in matched, identity, same:
        assert (row["score"], row["+-95%"]) == (single["score"], single["+-95%"])
        assert row["stepping"] == "simulator"
    policies = [bench.run_textbook_loop(fq.lake(), 60, seed)[0].argmax(1) for seed in range(5)]
    assert textbook["score"] == pytest.approx(fq.evaluate(LAKE, policies).mean.mean())


def test_bench_matched_table_learns_exactly_what_single_does():
    matched = fq.train(LAKE, bench.MatchedTable, episodes=100, seed=3)
    assert_same_run(matched, fq.train(episodes=100, seed=3))


def test_bench_many_gives_the_speed_up_of_train_configs(capsys, monkeypatch):
    seconds = iter([1, 1] * 3 + [8, 2])
    monkeypatch.setattr(bench, "time_call", lambda call: (call(), next(seconds)))
    args = "--many", "--methods", "single", "--episodes", 3, "--seeds", 1
    *_, loop, one_call = get_bench_rows(capsys, *args)
    assert (loop["speed-up"], one_call["speed-up"]) == (1, pytest.approx(4))
    assert one_call["ratio"] == pytest.approx(4 * loop["ratio"])
    assert one_call["score"] == loop["score"]


@cases("X", [None, np.array([[1.0, 0.5], [0.2, 0.4]])])
def test_bench_steps_by_hand_and_by_the_core_learn_alike(X):
    by_hand, by_core = np.ones((2, 2, 1))
    bench.run_hand_written_steps(by_hand, X, [0, 1, 1, 0, 1])
    bench.run_core_steps(by_core, X, [0, 1, 1, 0, 1])
    assert by_hand.min() > 1
    assert_allclose(by_core, by_hand)


def test_bench_steps_gives_the_time_of_the_core_as_a_multiple(capsys, monkeypatch):
    seconds = {bench.run_hand_written_steps: 0.002, bench.run_core_steps: 0.003}
    monkeypatch.setattr(bench, "time_call", lambda call: (None, seconds[call.func]))
    table = run_cli(capsys, "--steps", main=bench.main).split("\n\n")[1]
    assert [line.split()[-3:] for line in table.split("\n")[1:]] == [["2.00", "3.00", "1.50"]] * 5


@cases("args, seeds", [([], 30), (["--map", "8x8"], 16)])
def test_bench_scores_fewer_seeds_on_a_larger_problem(args, seeds, capsys, no_repeats):
    args = *args, "--methods", "single", "--episodes", 1, "--json"
    assert run_cli(capsys, *args, main=bench.main)["seeds"] == seeds


def test_bench_many_trains_new_seeds_in_each_repeat(capsys, no_repeats):
    _, row, _, _ = get_bench_rows(
        capsys, "--many", "--methods", "single", "--episodes", 30, "--seeds", 4
    )
    assert row["score"] == pytest.approx(compute_scores(LAKE, "single", 12, 30).mean())


@cases(
    "mode, keys",
    [
        ([], "method stepping inputs us/step ratio score +-95%"),
        (["--many"], "method stepping seeds us/step ratio score +-95%"),
        (["--learning"], "method episodes steps score +-95% solved"),
    ],
)
def test_bench_json_rows_keep_their_keys(mode, keys, capsys, no_repeats):
    rows = get_bench_rows(capsys, *mode, "--methods", "single", "--episodes", 1, "--seeds", 1)
    assert all(row.keys() >= set(keys.split()) for row in rows)


@cases("n", [2, 3, 5, 30])
def test_bench_summarise_uses_students_t(n):
    scores = np.arange(n) ** 2.0
    margin = stats.t.ppf(0.975, n - 1) * stats.sem(scores)
    assert bench.summarise_scores(scores, np.zeros(n))["+-95%"] == pytest.approx(margin, rel=0.02)
    assert bench.summarise_scores(np.ones(n), np.ones(n))["+-95%"] == pytest.approx(1.96 / n**0.5)


def test_bench_grid_rows_run_as_they_are_labelled(capsys, monkeypatch, no_repeats):
    def train_method(method, env, episodes, seeds, **settings):
        run = fq.train_many(env, method, episodes=episodes, seeds=seeds, **settings)
        taken.append((method, run.simulated, "features" in settings or method == "batch"))
        return run

    taken = []
    monkeypatch.setattr(bench, "train_method", train_method)
    _, *rows = get_bench_rows(capsys, "--grid", "--episodes", 1, "--seeds", 1)
    labels = [(r["method"], r["stepping"] == "simulator", r["inputs"] == "identity") for r in rows]
    assert taken == labels and {("single", True, False), ("single", False, True)} < set(labels)


def test_bench_benchmark_learners_repeats_a_quick_job_and_scores_its_result(monkeypatch):
    monkeypatch.setattr(bench.time, "process_time", itertools.count(0, 1 / 128).__next__)
    env, calls = fq.lake("SG", slippery=False, max_steps=1), []

    def idle_learner(env, episodes, seed):
        calls.append(seed)
        return np.zeros((2, 4)), 4 * episodes

    entry = {"method": "idle"}, functools.partial(bench.train_function, idle_learner)
    baseline, row = bench.benchmark_learners(env, 100, 2, [bench.TEXTBOOK, entry])
    assert calls == [0] * 7 + [1] * 7
    assert (baseline["ratio"], row["ratio"], row["us/step"]) == (1, 4, 1e6 / 128 / 400)
    assert (baseline["score"], row["score"]) == (1, 0)


def test_bench_learning_matches_train_many_and_evaluate(capsys):
    args = ["--learning", "--methods", "single", "--episodes", 150, 1, "--seeds", 9]
    row, first_episode, best, ceiling = get_bench_rows(capsys, *args)
    runs = fq.train_many(LAKE, "single", seeds=range(9), episodes=150)
    own = fq.evaluate(LAKE, runs.policy).mean
    assert (row["score"], row["solved"]) == (
        pytest.approx(own.mean()),
        np.mean(own >= 0.95 * best["score"]),
    )
    assert row["+-95%"] == pytest.approx(2.306 * own.std(ddof=1) / 3, rel=0.01)
    assert row["steps"] == round(runs.lengths.sum() / 9)
    assert first_episode["steps"] == round(runs.lengths[:, 0].mean())
    assert ceiling["score"] == pytest.approx(0.744190, abs=1e-6)


@cases(
    "means, expected",
    [([0, 9.6, 9.4, 9.6, 10], 30), ([9.5] * 5, 0), ([0, 10, 10, 10, 9.4], None)],
)
def test_bench_target_is_the_first_stage_from_which_the_score_stays(means, expected):
    scores = {10 * i: np.array([[mean - 1, mean + 1], [0, 0]]) for i, mean in enumerate(means)}
    assert bench.find_episodes_to_target(scores, 9.5) == expected


def test_bench_answer_names_the_first_method_and_the_fastest():
    rows = [
        {"method": name, "score": 1, "episodes to target": episodes, "seconds to target": seconds}
        for name, episodes, seconds in [("a", 9, 3), ("b", 5, 2), ("c", 7, 1), ("d", None, None)]
    ]
    rows += [{"method": "planner", "score": 0.863}, {"method": "ceiling", "score": 0.913}]
    answer = bench.format_learning_answer(rows)
    assert answer.startswith("b reaches the target in the fewest episodes (5)")
    assert answer.endswith("c in the least time (1.000 s).")


def test_bench_answer_says_if_the_planner_is_far_below_the_ceiling(learner_path, capsys):
    args = "--learning", "--env", f"{learner_path}:DISTANT_REWARD", "--methods", "table", "--json"
    answer = run_cli(capsys, *args, "--episodes", 1, "--seeds", 1, main=bench.main)["answer"]
    assert "planner scores 1, far below the ceiling of 3" in answer


def test_bench_learning_times_one_ordinary_run_up_to_the_target(capsys, monkeypatch):
    def time_call(call):
        run = call()
        assert run.snapshots.size == 0
        return run, run.returns.size / 1000

    monkeypatch.setattr(bench, "time_call", time_call)
    args = "--learning", "--methods", "double", "optimistic", "--episodes", 200, "--seeds", 4
    double, optimistic, *_ = get_bench_rows(capsys, *args)
    reached = optimistic["episodes to target"]
    before, after = (compute_scores(LAKE, "optimistic", 4, n) for n in (reached - 1, reached))
    assert before.mean() < 0.95 * 0.740165 <= after.mean()
    assert optimistic["seconds to target"] == reached / 1000
    assert double["episodes to target"] is double["seconds to target"] is None
    options = bench.parse_args(list(map(str, args)))
    out = bench.format_report(fq.lake(), options, [double, optimistic])
    assert re.search(r"(?m)^double .* never +never$", out)
    assert f"optimistic reaches the target in the fewest episodes ({reached})" in out


@cases("rows, initial_value, gamma, alpha", [
    ("4x4", 0.7, 0.99, lambda i: 0.85 / (1 + i / 40)),
    ("8x8", 1, 0.997, lambda i: 0.8 / (1 + i / 300)),
])  # fmt: skip
def test_bench_tuned_table_has_its_documented_settings(rows, initial_value, gamma, alpha):
    env = fq.lake(rows)
    run = bench.make_tuned_table(env)(env, 20, range(1))
    options = {"weights": np.full(run.Q.shape[1:], initial_value), "gamma": gamma, "alpha": alpha}
    assert_same_run(fq.train(env, "table", episodes=20, epsilon=0, **options), run, 0)


def test_bench_tuned_table_is_strong_and_runs_only_on_a_lake(capsys):
    args = "--learning", "--methods", "table", "--seeds"
    _, tuned, *_ = get_bench_rows(capsys, *args, 32, "--episodes", 180)
    assert tuned["score"] > 0.715
    rows = get_bench_rows(capsys, *args, 1, "--episodes", 1, "--env", CLIFF)
    assert [row["method"] for row in rows] == ["table", "planner", "ceiling"]


def test_bench_samples_scores_on_half_the_training_episodes_with_separate_seeds():
    env = gym.wrappers.RecordEpisodeStatistics(CoinGuessEnv())
    bench.get_untrained_run(env)
    scores, errors = bench.score_policies(env, np.zeros((4, 100, 2)), 60)
    assert env.episode_count == 4 * 30
    assert len(set(scores)) > 1
    assert_allclose(errors, np.sqrt(scores * (1 - scores) / 29))


def test_bench_ablation_bootstraps_from_terminal_states():
    env = bench.NeverTerminates(fq.lake("HSHG", slippery=False))
    run = fq.train(env, "table", episodes=20, alpha=1, gamma=0.5, weights=np.ones((4, 4)))
    assert run.Q[1, 0] == run.Q[1, 2] == 0.5


def test_bench_ablation_starts_the_model_from_the_weights_of_single():
    assert_array_equal(bench.ModelFromRandomWeights(16, 4, seed=3).W, fq.Single(16, 4, seed=3).W)


in_each_mode = cases("mode", [[], ["--learning"]])


@in_each_mode
def test_bench_mine_runs_each_learner(mode, learner_path, capsys):
    (other := learner_path.with_name("other.py")).write_text(MINE)
    args = [*mode, "--methods", "table", "--episodes", 150, "--seeds", 2]
    args += [
        f"--mine={name}"
        for name in (
            f"{learner_path}:Copy",
            f"{learner_path}:return_best_policy",
            f"{other}:return_best_policy",
        )
    ]
    found = {row["method"]: row["score"] for row in get_bench_rows(capsys, *args)}
    assert found["your Copy"] == found["table"] > 0
    assert_allclose(
        [found[f"your {path}:return_best_policy"] for path in (learner_path, other)],
        0.740165,
        atol=1e-6,
    )


@in_each_mode
@cases("name", ["Counter", "make_lake", "LAKE_OBJECT"])
def test_bench_env_loads_a_class_a_function_or_an_instance(mode, name, learner_path, capsys):
    args = *mode, "--methods", "optimistic", "--episodes", 20, "--seeds", 6
    rows = get_bench_rows(capsys, *args, "--env", f"{learner_path}:{name}")
    assert next(row["score"] for row in rows if row["method"] == "optimistic") > 0.99


def test_bench_env_scores_an_ezpickle_instance_with_its_edits(learner_path, capsys):
    args = "--learning", "--methods", "table", "single", "--episodes", 4, "--seeds", 2
    rows = get_bench_rows(capsys, *args, "--env", f"{learner_path}:EDITED")
    assert [(row["method"], row["score"]) for row in rows] == [("table", 7), ("single", 7)]


def test_bench_env_that_never_ends_an_episode_needs_a_time_limit(learner_path, capsys, monkeypatch):
    monkeypatch.setattr(fq, "_MAX_UNLIMITED_STEPS", 50)
    monkeypatch.setattr(bench, "MAX_UNLIMITED_STEPS", 60)
    line = get_error_line(capsys, "--env", f"{learner_path}:Endless", main=bench.main)
    assert re.search("50 steps.*time limit", line)
    env = bench.load_user_env(f"{learner_path}:Endless")
    with pytest.raises(bench.UsageError, match=r"60 steps.*time limit"):
        bench.run_textbook_loop(env, 1, 0)
    assert bench.run_textbook_loop(gym.wrappers.TimeLimit(env, 70), 1, 0)[1] == 70


def test_bench_env_keeps_the_traceback_of_the_users_error(learner_path):
    with pytest.raises(ValueError, match="not a number"):
        bench.main(["--env", f"{learner_path}:FailsToStep"])


def test_bench_plot_keeps_the_old_file_if_the_disk_fills(tmp_path, capsys, monkeypatch):
    def save_in_part(figure, path, **options):
        Path(path).write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pyplot.Figure, "savefig", save_in_part)
    (path := tmp_path / "a.png").write_text("old")
    args = "--plot", path, "--methods", "single", "--episodes", 1, "--seeds", 1
    assert "No space" in get_error_line(capsys, *args, main=bench.main)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@cases("name", ["np", "missing"])
def test_bench_env_rejects_what_is_not_an_environment(name, learner_path, capsys):
    assert name in get_error_line(capsys, "--env", f"{learner_path}:{name}", main=bench.main)


def test_bench_plot_checks_its_path_before_any_work(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench, "map_learners", lambda *args: pytest.fail("it trained"))
    (path := tmp_path / "directory.png").mkdir()
    assert "--plot" in get_error_line(capsys, "--plot", path, main=bench.main)


@in_each_mode
@cases(
    "name, cause",
    [(":omit_steps", "Q"), (":return_nan", "NaN"), (":np", "np"), ("", "FILE.py:NAME")],
)
def test_bench_mine_rejects_what_is_not_a_learner(mode, name, cause, learner_path, capsys):
    args = [
        *mode,
        "--methods",
        "table",
        "--episodes",
        1,
        "--seeds",
        1,
        "--mine",
        f"{learner_path}{name}",
    ]
    assert cause in get_error_line(capsys, *args, main=bench.main)


@in_each_mode
@cases("name", ["raise_value_error", "RaisesValueError"])
def test_bench_mine_keeps_the_traceback_of_the_users_error(mode, name, learner_path):
    with pytest.raises(ValueError) as caught:
        bench.main(
            [*mode, "--episodes=1", "--seeds=1", "--methods=table", f"--mine={learner_path}:{name}"]
        )
    assert f'{learner_path}", line' in "".join(traceback.format_exception(caught.value))


def test_bench_learning_handles_negative_scores(capsys):
    args = ["--learning", "--env", CLIFF, "--methods", "optimistic", "--seeds", 2, "--episodes"]
    early, late, best, _ = get_bench_rows(capsys, *args, 1, 40)
    assert (early["solved"], late["solved"], late["score"], best["score"]) == (0, 1, -13, -13)


COIN = [{0: [(0.5, 0, -1, True), (0.5, 0, 0.9, True)], 2: [(1, 0, -1, True)]}]


@pytest.fixture
def registered(monkeypatch):
    makers = {
        "Coin-v0": functools.partial(TableEnv, COIN, 3),
        "Sums-v0": functools.partial(ActionSumEnv, spaces.MultiDiscrete([2, 2]), ([1, 0], [1, 1])),
    }
    for name, make in makers.items():
        spec = gym.envs.registration.EnvSpec(name, make, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, name, spec)


def test_bench_learning_has_no_target_for_sampled_scores(registered, capsys):
    args = ["--learning", "--env", "Coin-v0", "--methods", "optimistic", "--seeds", 6]
    report = run_cli(capsys, *args, "--episodes", 200, "--json", main=bench.main)
    row, best = report["rows"]
    assert row.keys().isdisjoint(["solved", "episodes to target"])
    assert re.search(r"no target.*mdp\(P", report["answer"])
    assert 0.07 < row["+-95%"] < 0.2  # 600 episodes whose returns have a deviation of 0.95
    assert best["score"] == pytest.approx(-0.05, abs=2 * best["+-95%"])
    out = run_cli(capsys, *args, "--episodes", 1, "--env", "Sums-v0", main=bench.main)
    assert "sampled" in out and "solved" not in out and "no target" in out


def test_bench_times_any_finite_environment_under_its_masks(registered, capsys, no_repeats):
    rows = get_bench_rows(capsys, "--env", "Sums-v0", "--episodes", 30, "--seeds", 1)
    assert {row["stepping"] for row in rows} == {"gymnasium"} and len(rows) == 8
    assert rows[0]["score"] == rows[-1]["score"] == 1
    Q, _ = bench.run_textbook_loop(gym.make("Sums-v0"), 30, 0)
    assert_allclose(Q, [[0, 1, -np.inf, -np.inf]])


@cases(
    "line, cause",
    [
        ("--env Taxi --map 4x4", "--map"),
        ("--env Nowhere-v0", "Nowhere"),
        ("--env CartPole-v1", "not finite"),
        ("--planning --env Taxi", "--env"),
        ("--peers --methods table", "--methods"),
        ("--many --mine a.py:b", "--mine"),
        ("--episodes 1 2", "--episodes"),
        ("--seeds 0", "--seeds"),
        ("--map 1", "map"),
        ("--learning --seeds 1000000", "--seeds.*limit"),
        ("--seeds 1000000", "--seeds.*limit"),
        ("--many --episodes 1000000", "--episodes.*limit"),
        ("--env nowhere.py:Shop", "nowhere.py"),
        ("--plot run.txt", "--plot"),
    ],
)
def test_bench_reports_a_usage_error_in_one_line(line, cause, capsys):
    assert re.search(cause, get_error_line(capsys, *line.split(), main=bench.main))


def test_bench_exits_silently_on_ctrl_c(tmp_path):
    learner = "import os, signal\ndef interrupt(*args): os.killpg(0, signal.SIGINT)"
    (path := tmp_path / "learner.py").write_text(learner)
    process = start_python(
        "bench.py", "--learning", f"--mine={path}:interrupt", start_new_session=True
    )
    assert (process.communicate(), process.returncode) == ((b"", b""), -signal.SIGINT)


def test_bench_planning_times_each_method_on_each_problem(capsys, monkeypatch):
    seconds = itertools.cycle([2, 2, 3, 3, 8, 8])
    monkeypatch.setattr(bench, "time_call", lambda call: (call(), next(seconds)))
    monkeypatch.setattr(bench.util, "find_spec", lambda name: None)
    *rows, absent = get_bench_rows(capsys, "--planning", "--map", "4x4", "--seeds", 2)
    counts = [len(fq.solve(LAKE, method=m).residuals) for m in (None, "value", "policy")]
    assert [row["iterations"] for row in rows[:3]] == counts
    assert [row["problem"] for row in rows[::3]] == ["lake", "maze", "queue"]
    assert [row["times default"] for row in rows] == [1, 1.5, 4] * 3 and rows[0]["ms"] == 2000
    assert 0 < max(row["error"] for row in rows) < 1e-6 and "quantecon" in absent["method"]


def test_bench_maze_leads_to_its_last_cell_and_queue_never_terminates():
    V = fq.solve(fq.mdp(bench.make_maze(7)), 1).Q.max(1)
    assert_allclose(V, [y + x - 12 for y, x in np.ndindex(7, 7)])
    assert_allclose(fq.Model.from_env(fq.mdp(bench.make_queue(9))).tensor()[2].sum(-1), 1)


def test_bench_plot_draws_the_longest_run_of_each_agent(learner_path, tmp_path, capsys):
    args = (
        "--methods",
        "single",
        "--mine",
        f"{learner_path}:Copy",
        "--mine",
        f"{learner_path}:return_best_policy",
    )
    run_cli(
        capsys,
        "--plot",
        tmp_path / "a.png",
        *args,
        "--episodes",
        4,
        2,
        "--seeds",
        2,
        main=bench.main,
    )
    curves = pyplot.gcf().axes[0]
    assert [text.get_text() for text in curves.get_legend().texts] == [
        "single",
        "your Copy",
        "planner",
    ]
    assert curves.lines[0].get_xdata().max() == 4
    assert curves.get_title().startswith("Score")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "--plot" in get_error_line(capsys, "--plot", tmp_path / "no" / "a.png", main=bench.main)
