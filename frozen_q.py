# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy>=1.23.2", "gymnasium>=1.0"]
# ///
# SPDX-License-Identifier: MIT
# Copyright (c) 2027 The frozen-q contributors
"""Q-learning in NumPy: a Q-table, and a linear Q-network with a hand-written gradient.

An agent in state s takes action a, receives a reward r, and arrives in the next state s'. That is
one transition. The action value Q[s,a] estimates the sum of r and all later rewards, where each
reward counts gamma times as much as the one before it. Q-learning moves Q[s,a] toward the target
r + gamma max Q[s'] after every transition.

There are S states, A actions and F features. A batch is the inputs of B states, one in each row.
Square brackets give the shape of an array. States and actions are integers from 0, and the code
writes s' as `s2`.

    X [B,F]  inputs, one row for each state      Q [S,A]  action values
    W [F,A]  weights                             V [S]    state values: the maximum of each row of Q
    T        targets, shaped like a prediction   gamma    the discount factor, from 0 to 1
    alpha    the step size of the Q-table        lr       the step size of the network

Each part of this file uses only the parts above it, so a copy may end at any "Part" heading, and
may have any file name. Part 1 is enough to write a training loop. The complete file also has agents
(Part 2), environments (3), planning (4), `train` and `evaluate` (5), and plots (6).

Invalid input raises ValueError, TypeError or OSError, and divergence raises FloatingPointError.
"""

__version__ = "0.6.0"

# ==== Part 1. Core ====
#
# Functions for your own training loop. They need only NumPy. Start from W = np.zeros((S, A)), and
# run about 1,000 episodes like this one, in a gymnasium environment such as FrozenLake:
#
#     s, info = env.reset()
#     terminated = truncated = False
#     while not (terminated or truncated):
#         a = select_action(W[s], 0.2, rng)
#         s2, reward, terminated, truncated, info = env.step(a)
#         single_update(W, s, a, reward, s2, terminated)
#         s = s2
#
# The maths comes first. On a first reading, skip the calls named `_check_...`. They only validate
# arguments, and are defined at the end of this part.

import inspect
import math
import reprlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "predict", "loss", "gradient", "numerical_gradient", "td_target", "select_action",
    "table_update", "single_update", "batch_update", "build_tensor_target",
]  # fmt: skip

Array = NDArray[Any]
Features = Array | None  # the inputs X [S,F] of all the states, or None for one-hot inputs
Number = float | Array  # one number, or an array of them
Row = Array | Sequence[Any]  # a value for each action

_UNAVAILABLE = -math.inf  # set Q[s,a] to this to forbid the action: no maximum selects it

# ---- The network and its gradient ----------------------------------------------------------------
#
# The network is one matrix of weights W, with no hidden layer. Each state has a row of inputs x. By
# default x is one-hot: it has a 1 at the state's index, and 0 elsewhere. The rows of all the states
# then form the identity matrix, so F equals S, and W is a Q-table.


def predict(X: ArrayLike | None, W: ArrayLike) -> Any:
    """Q = X W, shaped [B,F] [F,A] -> [B,A]. `X=None` is the identity, so Q is a copy of W.

    >>> predict([[1.0, 2.0]], [[3.0], [4.0]])
    array([[11.]])
    """
    if X is None:
        return W if isinstance(W, float) else np.array(W)  # one number needs no copy
    return _check_inputs(X, W).dot(W)


def loss(X: ArrayLike | None, W: ArrayLike, T: ArrayLike) -> float:
    """L = sum((T - X W)^2) over all [B,A] entries, with no 1/2 and no mean.

    >>> loss([[1.0, 2.0]], [[3.0], [4.0]], [[8.0]])
    9.0
    """
    Q = predict(X, W)
    T = _check_targets(T, Q)
    return float(np.sum((T - Q) ** 2))


def gradient(X: ArrayLike | None, W: ArrayLike, T: ArrayLike) -> Array:
    """dL/dW = X^T dL/dQ = 2 X^T (X W - T), shaped like W. T is held constant.

    dQ[b,a]/dW[f,a] = X[b,f], so the chain rule sums X[b,f] dL/dQ[b,a] over the rows b.

    T must be shaped like `predict(X, W)`. X may be one row [F], and W one action's column [F]. With
    `X=None`, W may be a single weight.

    >>> gradient([[1.0, 2.0]], [[3.0], [4.0]], [[8.0]]).tolist()
    [[6.0], [12.0]]
    """
    Q = predict(X, W)
    T = _check_targets(T, Q)
    dL_dQ: Array = 2.0 * (Q - T)
    if X is None:  # Q equals W, so dL/dW is dL/dQ
        return dL_dQ
    X = np.asarray(X)
    if X.ndim == 2:
        dL_dW: Array = X.T.dot(dL_dQ)
    else:  # X is one row, so there is no sum: dL/dW[f,a] = X[f] dL/dQ[a]
        dL_dW = np.multiply.outer(X, dL_dQ)
    return dL_dW


def numerical_gradient(
    X: ArrayLike | None, W: ArrayLike, T: ArrayLike, loss: Callable[..., float] = loss
) -> Array:
    """dL/dW[i] = (L(W + h) - L(W - h)) / (2 h[i]), where the array h is zero except at weight i.

    Use it to check a gradient. L is the sum of squares, or your own function `loss(X, W, T)`.

    >>> numerical_gradient(None, [[3.0]], [[1.0]]).round(6)
    array([[4.]])
    """
    W = np.asarray(W)
    dL_dW = np.zeros(W.shape)
    for i in np.ndindex(W.shape):
        h = np.zeros(W.shape)
        # A larger h[i] would approximate the derivative poorly, and a smaller one amplify rounding.
        h[i] = 1e-5 * (1 + abs(W[i]))
        dL_dW[i] = (loss(X, W + h, T) - loss(X, W - h, T)) / (2 * h[i])
    return dL_dW


# ---- Targets and actions -------------------------------------------------------------------------


def td_target(
    reward: Number, next_values: Row, terminated: bool | Array, gamma: Number = 0.99
) -> Any:
    """The temporal-difference (TD) target: r + gamma max Q[s'], or r alone if `terminated`.

    `next_values` is the row Q[s'], [A]. For SARSA, pass a row of one value, [Q[s',a']].
    A time limit (gymnasium's `truncated`) ends an episode too, but it is not termination.

    >>> td_target(1.0, [2.0, 4.0], False, gamma=0.5), td_target(1.0, [2.0, 4.0], True)
    (3.0, 1.0)
    """
    reward, next_values, terminated = _check_td_arguments(reward, next_values, terminated, gamma)
    if next_values.ndim == 1:  # one transition; the item at `argmax` is faster to get than `max`
        future: Any = 0.0 if terminated else next_values.item(next_values.argmax())
    else:  # B transitions: next_values is [B,A], and the result is [B]
        future = np.where(terminated, 0.0, next_values.max(-1))
    return reward + gamma * future


def select_action(values: Row, epsilon: float, rng: Any) -> int:
    """Epsilon-greedy selection: a random action with probability epsilon, or else a best one.

    `values` is the row Q[s], [A], and `rng` is a generator such as `np.random.default_rng()`. An
    action whose value is -inf is never selected. Ties are broken at random, because `np.argmax`
    would always select action 0 from a row of zeros.

    >>> select_action([0.0, 2.0, 1.0], 0.0, np.random.default_rng(0))
    1
    """
    values, epsilon = _check_selection(values, epsilon, rng)
    best_action = int(values.argmax())
    best_value = values.item(best_action)
    if not math.isfinite(best_value):
        raise _make_divergence_error(best_value)

    # One uniform draw from [0, 1) decides whether to explore. Its relative position on its own side
    # of epsilon is again uniform, so that position then selects one of the candidate actions.
    # With epsilon 0.2, the draw 0.15 has position 0.75, which is index 3 of 4 candidates.
    draw = rng.random()
    if draw < epsilon:
        is_candidate = values != _UNAVAILABLE
        position = draw / epsilon
    elif _is_tied(values, best_action, best_value):
        is_candidate = values == best_value
        position = (draw - epsilon) / (1.0 - epsilon)
    else:
        return best_action
    (candidates,) = is_candidate.nonzero()
    index = int(position * len(candidates))
    return int(candidates[index % len(candidates)])  # % only matters if `position` rounds up to 1


def _is_tied(values: Array, best_action: int, best_value: float) -> bool:
    """Whether another action has the best value. `best_action` is the first that has it."""
    if len(values) < 16:  # below about this length, a list is faster than an array
        row: list[float] = values.tolist()
        return row.count(best_value) > 1
    later = values[best_action + 1 :]
    return len(later) > 0 and later.item(later.argmax()) == best_value


# ---- The three updates ---------------------------------------------------------------------------
#
# Each update computes a target, and then takes a step that moves Q[s,a] toward it, in place. It
# returns the loss from before the step, (target - Q[s,a])^2. The target depends on the weights too,
# but the step treats it as a constant. That is called a semi-gradient.
#
# A step lands exactly on its target if alpha is 1, or if lr is 0.5 and the inputs are one-hot. A
# larger step size overshoots, and runs with a warning. A negative one is an error.
#
# These three are for your own loop. `train` does not call them: its agents (Part 2) call
# `td_target` and `gradient`, and take the same steps.
#
# The default step sizes and discounts, which differ between the table and the network, are those of
# Arthur Juliani's tutorial "Simple Reinforcement Learning with Tensorflow, Part 0".


def table_update(
    Q: Array,
    state: int,
    action: int,
    reward: float,
    next_state: int,
    terminated: bool,
    *,
    alpha: float = 0.8,
    gamma: float = 0.95,
) -> float:
    """Q[s,a] += alpha (target - Q[s,a]), in place. It returns the loss from before the step.

    >>> Q = np.array([[0.0, 0.0], [2.0, 4.0]])
    >>> table_update(Q, 0, 1, 1.0, 1, False, alpha=0.5, gamma=0.5), Q[0]
    (9.0, array([0. , 1.5]))
    """
    s, a, r, s2 = _check_update(Q, None, state, action, reward, next_state, terminated)
    alpha = _check_step_size("alpha", alpha, maximum=1.0)

    target = td_target(r, Q[s2], terminated, gamma)
    prediction = Q.item(s, a)
    td_error: float = target - prediction
    Q[s, a] = prediction + alpha * td_error
    return td_error * td_error


def single_update(
    W: Array,
    state: int,
    action: int,
    reward: float,
    next_state: int,
    terminated: bool,
    *,
    lr: float = 0.1,
    gamma: float = 0.99,
    features: Features = None,
) -> float:
    """W -= lr dL/dW, in place, on the one input row of `state`. It returns the loss.

    `features` is the inputs [S,F] of all the states. By default they are one-hot.

    >>> W = np.array([[0.0, 0.0], [2.0, 4.0]])
    >>> single_update(W, 0, 1, 1.0, 1, False, lr=0.25, gamma=0.5, features=np.identity(2)), W[0]
    (9.0, array([0. , 1.5]))
    """
    s, a, r, s2 = _check_update(W, features, state, action, reward, next_state, terminated)
    lr = _check_lr(lr, features, s)

    if features is None:
        # The prediction is the one weight W[s,a], so only it has a gradient. That gradient is
        # 2 (W[s,a] - target), so this is the table's step with alpha = 2 lr.
        prediction = W.item(s, a)
        target = td_target(r, W[s2], terminated, gamma)
        W[s, a] = prediction - lr * gradient(None, prediction, target)
    else:
        # The prediction uses only column a of W, so only that column has a gradient.
        x, column = features[s], W[:, a]  # `column` is a view, so its step changes W
        prediction = predict(x, column)
        target = td_target(r, predict(features[s2], W), terminated, gamma)
        column -= lr * gradient(x, column, target)
    td_error = float(target - prediction)
    return td_error * td_error


def batch_update(
    W: Array,
    state: int,
    action: int,
    reward: float,
    next_state: int,
    terminated: bool,
    *,
    lr: float = 0.1,
    gamma: float = 0.99,
    features: Features = None,
) -> float:
    """The step and the loss of `single_update`, computed on the inputs of all S states at once.

    The batch is all the states, with one transition. This form shows the matrix product.

    >>> W = np.array([[0.0, 0.0], [2.0, 4.0]])
    >>> batch_update(W, 0, 1, 1.0, 1, False, lr=0.25, gamma=0.5), W[0]
    (9.0, array([0. , 1.5]))
    """
    s, a, r, s2 = _check_update(W, features, state, action, reward, next_state, terminated)
    lr = _check_lr(lr, features, s)
    if not np.isfinite(W).all():  # in Q - T, -inf minus -inf would be NaN
        raise ValueError("W must be finite in a batch: for -inf entries, use single_update")

    X = _get_one_hot_inputs(len(W)) if features is None else features
    Q = predict(X, W)
    T = Q.copy()  # every other target equals its prediction, and so has no error
    T[s, a] = td_target(r, Q[s2], terminated, gamma)
    W -= lr * gradient(X, W, T)
    td_error = float(T[s, a] - Q[s, a])
    return td_error * td_error


@cache  # this decorator stores the result for each n_states, so the matrix is built only once
def _get_one_hot_inputs(n_states: int) -> Features:
    """The identity matrix [S,S]. Above 100 states it is None, which skips the slow product."""
    return np.identity(n_states) if n_states <= 100 else None


# ---- The transition tensor -----------------------------------------------------------------------
#
# The updates above learn from one transition, and then discard it. Counts of all the transitions so
# far give a target for every state-action pair at once, with less noise.


def _compute_bellman_backup(rewards: Array, C: Any, V: Array, gamma: float) -> Array:
    """The right-hand side of the Bellman equation, rewards + gamma C V, for every pair: [S,A].

    C [S,A,S] has non-terminal counts or probabilities, and `C @ V` sums C[s,a,s'] V[s'] over s'.
    With counts and total rewards, the result is the sum of each pair's targets. With probabilities
    and mean rewards, it is their mean.
    """
    backup: Array = rewards + C @ (gamma * V)
    return backup


def build_tensor_target(
    Q: ArrayLike, counts: Any, reward_sums: ArrayLike, visits: ArrayLike, gamma: float = 0.99
) -> Array:
    """The targets T [S,A]: each pair's mean `td_target` over its visits.

    counts       [S,A,S] the number of transitions from s by a to s' that did not terminate
    reward_sums  [S,A] the total reward of all the transitions from s by a
    visits       [S,A] the number of all those transitions, including the ones that terminated

    An unvisited pair's target is Q[s,a], so its error is 0. If Q[s,a] is -inf, the target is 0.

    Start the three arrays at zero, and do this after each transition. W must have no -inf. With
    features, the step size (here 0.1) must be below 1 / (the largest eigenvalue of X^T X).

        counts[s, a, s2] += not terminated
        reward_sums[s, a] += reward
        visits[s, a] += 1
        T = build_tensor_target(predict(X, W), counts, reward_sums, visits)
        W -= 0.1 * gradient(X, W, T)    # X is np.identity(S), or None

    In this example, state 0 has had two visits. One terminated with reward 1, and one led to state
    1 with reward 0, so their targets are 1 and 0.5 * 4.

    >>> Q = [[0.0], [4.0]]
    >>> counts = [[[0, 1]], [[0, 0]]]
    >>> build_tensor_target(Q, counts, [[1], [0]], [[2], [0]], gamma=0.5).tolist()
    [[1.5], [4.0]]
    """
    Q, reward_sums, visits = _check_tensor_arguments(Q, counts, reward_sums, visits, gamma)
    V = Q.max(1)
    target_sums = _compute_bellman_backup(reward_sums, counts, V, gamma)
    T = Q.astype(float)  # a copy, in which the unvisited pairs keep their values
    T[T == _UNAVAILABLE] = 0.0
    np.divide(target_sums, visits, out=T, where=visits.astype(bool))
    return T


# ---- Validation ----------------------------------------------------------------------------------
#
# Each check raises TypeError or ValueError with the name of the argument. Most also return the
# argument in a standard form, such as a Python int or an array of float64.


def _format_value(value: object) -> str:
    """An abbreviated `repr` of any value, on one line of at most 60 characters."""
    return " ".join(reprlib.repr(value).split())[:60]


def _emit_warning(message: str) -> None:
    """Warn, and attribute the warning to the nearest caller outside this file."""
    # A frame is one active function call, and `f_back` is its caller. Count those in this module.
    frame, stack_level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals is globals():
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, stacklevel=stack_level)


def _check_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """One number of any type, as a float. It may be the only element of an array."""
    if type(value) is float and low <= value <= high:  # a fast path for the usual case
        return value
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    # `Real` is the abstract type of all real numbers. It includes float and int, but is slower.
    if not isinstance(value, (float, int, Real, np.bool_)):
        raise TypeError(f"{name} must be one number, not {_format_value(value)}")
    number = float(value)
    if not low <= number <= high:  # which is also the case for NaN
        raise ValueError(f"{name} must be a number from {low:,} to {high:,}, not {value}")
    return number


def _check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """An integer of any numeric type, as an int."""
    if type(value) is int and low <= value <= high:  # a fast path for the usual case
        return value
    if isinstance(value, np.integer) and low <= (number := int(value)) <= high:
        return number
    if not _check_float(name, value, low, high).is_integer():
        raise ValueError(f"{name} must be an integer, not {value}")
    return int(np.asarray(value).item())


def _check_bool(name: str, value: Any) -> bool:
    """True or False, or a number that equals one of them, as a bool."""
    is_array = getattr(value, "ndim", 0) > 0
    if not isinstance(value, np.bool_) and (is_array or value not in (True, False)):
        raise TypeError(f"{name} must be True or False, not {_format_value(value)}")
    return bool(value)


def _check_array_shape(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """An array in exactly this shape. Only axes of length 1 are added or dropped to fit.

    Without this, NumPy would silently broadcast one target to all the actions.
    """
    given = np.asarray(value)
    if given.shape == shape:
        return given
    if given.squeeze().shape != tuple(n for n in shape if n != 1):
        raise ValueError(f"{name} must have shape {shape}, not {given.shape}")
    return given.reshape(shape)


def _check_inputs(X: ArrayLike, W: ArrayLike) -> Array:
    """The inputs X as an array. A state's index, passed by mistake, would only scale W."""
    inputs = np.asarray(X)
    if inputs.ndim == 0 and np.ndim(W) == 2:
        raise ValueError(f"X must be inputs such as np.identity(S)[state], not one number, {X!s}")
    return inputs


def _check_targets(T: ArrayLike, Q: ArrayLike) -> Any:
    """The targets T, in the shape of the predictions Q."""
    if isinstance(T, float) and (type(Q) is float or isinstance(Q, np.floating)):
        return T  # a fast path for single numbers
    return _check_array_shape("T", T, np.asarray(Q).shape)


def _check_td_arguments(
    reward: Any, next_values: Row, terminated: Any, gamma: Number
) -> tuple[Any, Array, Any]:
    """Check the arguments of `td_target`, and return the first three."""
    values = np.asarray(next_values)
    has_usual_types = type(reward) is type(gamma) is float and type(terminated) is bool
    if has_usual_types and values.ndim == 1 and 0.0 <= gamma <= 1.0 and math.isfinite(reward):
        return reward, values, terminated  # a fast path for the usual case
    if values.ndim == 0:
        raise ValueError(f"next_values must be the row Q[next_state], not one number, {values}")

    batch_shape = values.shape[:-1]
    is_one_row_batch = batch_shape == (1,) and np.ndim(reward) == np.ndim(terminated) == 0
    if values.ndim == 1 or is_one_row_batch:
        terminated = _check_bool("terminated", terminated)
        _check_float("gamma", gamma, 0, 1)
        return _check_reward(reward), values.ravel(), terminated
    # In a batch, each of the other arguments is one number, or has one for each transition.
    reward, terminated = np.asarray(reward), np.asarray(terminated)
    if reward.ndim:
        reward = _check_array_shape("reward", reward, batch_shape)
    if terminated.ndim:
        terminated = _check_array_shape("terminated", terminated, batch_shape)
    else:
        _check_bool("terminated", terminated.item())
    if not isinstance(gamma, np.ndarray):
        _check_float("gamma", gamma, 0, 1)
    return reward, values, terminated


def _check_transition(
    shape: tuple[int, int], s: Any, a: Any, r: Any, s2: Any, terminated: Any
) -> tuple[int, int, float, int]:
    """The state, action, reward and next state as Python numbers. Integral floats are accepted."""
    S, A = shape
    has_usual_types = type(s) is type(a) is type(s2) is int and type(terminated) is bool
    if has_usual_types and 0 <= s < S and 0 <= a < A and 0 <= s2 < S:  # a fast path
        is_usual_reward = type(r) is float and math.isfinite(r)
        return s, a, (r if is_usual_reward else _check_reward(r)), s2
    try:
        _check_bool("terminated", terminated)
        s = _check_integer("state", s, 0, S - 1)
        a = _check_integer("action", a, 0, A - 1)
        s2 = _check_integer("next_state", s2, 0, S - 1)
        return s, a, _check_reward(r), s2
    except TypeError as error:
        raise TypeError(f"{error}: each call takes one transition") from None


def _check_reward(reward: Any) -> float:
    """One finite number of any type, as a float."""
    number = float(reward) if type(reward) is int else _check_float("the reward", reward)
    if math.isinf(number):
        raise ValueError(f"the reward must be finite, not {number}")
    return number


def _check_update(
    W: Array, features: Features, s: Any, a: Any, r: Any, s2: Any, terminated: Any
) -> tuple[int, int, float, int]:
    """Check the arguments of an update, and return its state, action, reward and next state."""
    if not isinstance(W, np.ndarray) or W.dtype.kind != "f" or W.ndim != 2:
        raise TypeError("the weights must be a 2-D NumPy array of floats, to be changed in place")
    n_states, n_actions = W.shape
    if features is not None:
        if not isinstance(features, np.ndarray) or features.shape[1:] != (len(W),):
            raise ValueError(f"features must be an array (S, {len(W)}), since W is {W.shape}")
        n_states = len(features)
    s, a, r, s2 = _check_transition((n_states, n_actions), s, a, r, s2, terminated)
    if features is None and W.item(s, a) == _UNAVAILABLE:
        raise _make_unavailable_error(s, a)
    return s, a, r, s2


def _make_unavailable_error(s: int, a: int) -> ValueError:
    """The error for learning from an unavailable action. A step from -inf would store NaN."""
    return ValueError(f"action {a} is unavailable in state {s}: its value is -inf")


def _check_step_size(name: str, value: Any, maximum: float) -> float:
    """A step size as a float. Above `maximum` it overshoots its target, which gives a warning."""
    if type(value) is float and 0.0 <= value <= maximum:  # a fast path for the usual case
        return value
    step_size = _check_float(name, value, 0)
    if step_size > maximum and not math.isclose(step_size, maximum):
        # The text omits the value, so that Python shows it only once in a loop.
        _emit_warning(
            f"{name} exceeds {maximum:g}, so a step overshoots its target and may diverge"
        )
    return step_size


def _check_lr(lr: Any, features: Features, s: int) -> float:
    """A step on the input row x overshoots its target if lr * (x @ x) exceeds 0.5."""
    if features is None:
        return _check_step_size("lr", lr, 0.5)
    step_size = _check_float("lr", lr, 0)
    # The product x @ x would overflow in Booleans or small integers.
    x = features[s] if features.dtype.kind == "f" else features[s].astype(float)
    if step_size * x.dot(x) <= 0.5:  # which avoids reading all the rows
        return step_size
    # The warning gives the largest lr that overshoots in no state, so it uses all the rows.
    return _check_step_size("lr", lr, 0.5 / np.square(features, dtype=float).sum(1).max())


def _check_selection(values: Row, epsilon: float, rng: Any) -> tuple[Array, float]:
    """Check the arguments of `select_action`, and return the first two."""
    row = np.asarray(values)
    if row.ndim != 1 or len(row) == 0:
        if row.size == 0 or row.shape != (1, row.size):  # a batch of one row is accepted
            raise ValueError(f"values must be one state's row Q[s], [A], not shaped {row.shape}")
        row = row[0]
    if not hasattr(rng, "random"):
        raise TypeError(f"rng must be like np.random.default_rng(), not {_format_value(rng)}")
    if type(epsilon) is float and 0.0 <= epsilon <= 1.0:  # a fast path for the usual case
        return row, epsilon
    return row, _check_float("epsilon", epsilon, 0, 1)


def _check_tensor_arguments(
    Q: ArrayLike, counts: Any, reward_sums: ArrayLike, visits: ArrayLike, gamma: float
) -> tuple[Array, Array, Array]:
    """Check the arguments of `build_tensor_target`, and return Q, reward_sums and visits."""
    _check_float("gamma", gamma, 0, 1)
    shape = getattr(counts, "shape", None) or np.shape(counts)  # the first is much faster
    if len(shape) != 3 or shape[0] != shape[2]:
        raise ValueError(f"counts must have shape (S, A, S), not {shape}")
    visits = _check_array_shape("visits", visits, shape[:2])
    flat_visits = visits.ravel("K")  # a view, whose `argmin` is faster than `min`
    _check_float("each of visits", flat_visits.item(flat_visits.argmin()), 0.0)
    reward_sums = _check_array_shape("reward_sums", reward_sums, visits.shape)
    return _check_array_shape("Q", Q, visits.shape), reward_sums, visits


def _make_divergence_error(value: float) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged, and Q reached {value:.3g}. Check the sign of the gradient, the step "
        "size, the features and the target. No target may be -inf, nor a whole row of Q."
    )


# ==== Part 2. Agents ====
#
# An agent has two main methods, `act` and `learn`, and `_run_episode` calls them in turn. `Agent`
# supplies action selection and holds the settings, so each learning rule is a small subclass.
# `Table` is the Q-table. `Network` adds inputs and a gradient step, and its subclasses differ in
# their target (`Single`, `Sarsa`, `Double`) or in their step (`Batch`).
#
# Some environments allow only certain actions in each state, which they announce with an action
# mask. Q is -inf for the other actions, so that no maximum ever picks them.
#
# A first reading can skip the methods named `_export_arrays` and `_import_arrays`. They convert an
# agent to and from a checkpoint.

import copy
import errno
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

__all__ += ["Agent", "Table", "Network", "Single", "Batch", "Sarsa", "Double", "explain", "Step"]

Transition = tuple[int, int, float, int, bool]  # state, action, reward, next_state, terminated
Schedule = float | Callable[[int], float]  # a number, or a function of the episode
Watch = Callable[[Any, Transition], object]  # called with the agent and each transition
FilePath = str | os.PathLike[str]
_Checkpoint = dict[str, Any]  # the contents of a checkpoint file: arrays, numbers and text, by key
_ResetFunction = Callable[[], int]  # returns the first state
# Takes a state and an action, and returns next_state, reward, terminated and truncated.
_StepFunction = Callable[[int, int], tuple[int, float, bool, bool]]


def _run_episode(
    agent: "Agent", reset: _ResetFunction, step: _StepFunction, step_limit: int, watch: Watch | None
) -> tuple[float, int]:
    """The training loop: run one episode of at most `step_limit` steps, and learn from each step.

    It returns the episode's total reward and its length.
    """
    state = reset()
    total_reward = 0.0
    step_count = 0
    while step_count < step_limit:
        action = agent.act(state)
        next_state, reward, terminated, truncated = step(state, action)
        if watch is not None:
            watch(agent, (state, action, reward, next_state, terminated))
        agent.learn(state, action, reward, next_state, terminated)
        total_reward += reward
        step_count += 1
        if terminated or truncated:
            break
        state = next_state
    agent.end_episode()
    return total_reward, step_count


def _compute_default_epsilon(episode: int) -> float:
    """The schedule of Juliani's tutorial: 0.1 at first, and 0.02 after 2,000 episodes."""
    return 1 / (10 + episode / 50)


class _Schedule:
    """Lets a setting be given as a number or as a function of the episode, and read as a number.

    A first reading can skip this descriptor. A function is called once in each episode, when the
    setting is first read, and its result is kept for the rest of that episode.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, agent: "Agent", setting: Schedule | None) -> None:
        function = number = None
        if callable(setting):
            function = setting
        else:
            number = agent._check_rate(self.name, setting)
        episode_of_number = None
        agent._schedules[self.name] = function, number, episode_of_number
        agent._record_initial_rate(self.name, number)

    def __get__(self, agent: "Agent | None", owner: type) -> Any:
        if agent is None:  # it was read from the class, as `help` does
            return self
        function, number, episode_of_number = agent._schedules[self.name]
        if function is not None and episode_of_number != agent.episode:
            number = agent._check_rate(self.name, function(agent.episode), agent.episode)
            agent._schedules[self.name] = function, number, agent.episode
        return number


class Agent:
    """The base of every method, and of your own: write `learn`, which edits the table `self.Q`.

    seed      fixes every random choice, including those that you make with `self.rng`; None means 0
    gamma     the discount factor; by default 0.99
    epsilon   the probability of a random action; by default 1 / (10 + i / 50) in episode i
    weights   the starting W; by default zeros

    Pass these settings as keywords. A subclass can change a default with a class attribute, such as
    `gamma = 0.9`. `Agent` has no step size: `Table` adds alpha, and `Network` adds lr. Those two
    and epsilon take a number or a function of the episode, and read as the number for the current
    episode. A function's epsilon is clipped to [0, 1]. You may assign to any of the three later,
    and to gamma, W and Q.

    `episode` counts the episodes that have ended. Schedules advance only in `end_episode`, so a
    continuing task should call that at intervals. `available` [S,A] is false for the actions that
    `restrict` has masked, and Q is -inf there.

    An agent is not thread-safe, so guard it with a lock. Its transitions may come from several
    interleaved episodes, except for `Sarsa`, which serves one episode at a time.
    """

    epsilon = _Schedule()
    features: Features = None  # only a `Network` can have features
    _default_epsilon: Any = staticmethod(_compute_default_epsilon)
    _max_step_size = math.inf  # the largest that does not overshoot; each built-in rule has its own
    _divergence_margin = math.inf  # see `_ValueBound`

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        seed: int | None = None,
        gamma: float | None = None,
        epsilon: Schedule | None = None,
        weights: ArrayLike | None = None,
        **unknown: Any,
    ) -> None:
        _reject_unknown_settings(type(self), Agent, unknown)
        self.n_states, self.n_actions = self._shape = _check_shape(n_states, n_actions)
        self.available = np.ones(self._shape, bool)
        self._has_masks = False  # whether any action is unavailable
        self.episode = 0
        self._schedules: dict[str, tuple[Any, Any, Any]] = {}  # see `_Schedule`
        self._initial_rates: dict[str, list[float]] = {}  # see `_record_initial_rate`
        self._visited_states: set[int] = set()  # see `_record_visit`
        self._has_received_mask = False
        self._value_bound = _ValueBound(self._divergence_margin)
        cls = type(self)
        self.reseed(_resolve_setting(cls, "seed", seed, 0))
        # A class attribute hides the property's own check, so the constructor checks too.
        self.gamma = _check_float("gamma", _resolve_setting(cls, "gamma", gamma, 0.99), 0, 1)
        self._initialise_rate("epsilon", epsilon, self._default_epsilon)
        weights = _resolve_setting(cls, "weights", weights, None)
        self._set_weights(self._make_initial_weights() if weights is None else weights)

    def values(self, state: int) -> Array:
        """A copy of the row Q[state], [A], with -inf where an action is unavailable.

        Overriding this changes how the agent acts in training, but not a run's policy, which is
        read from Q. For that, override the property `Q`. A table's `values` then follows it.
        """
        row: Array = self.Q[state].copy()
        return row

    def act(self, state: int) -> int:
        """Choose an available action."""
        s = _check_integer("state", state, 0, self.n_states - 1)
        return select_action(self.values(s), self.epsilon, self._action_rng)

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        """Learn from one transition. The built-in agents first check it, and its action's mask."""
        raise NotImplementedError(f"{type(self).__name__} must define learn")

    def end_episode(self) -> None:
        """Count the episode, which advances the schedules. If you override this, call it too."""
        self.episode += 1

    def restrict(self, state: int, available: ArrayLike) -> None:
        """Mask the actions whose flag in `available` [A] is 0, permanently. One must be 1.

        `train` calls this with info["action_mask"] before `act` or `learn` sees the state. It
        ignores Taxi's mask, which marks actions that are useless but legal.
        """
        s = _check_integer("state", state, 0, self.n_states - 1)
        self.available[s] = _check_restriction(s, self.available[s], available)
        self._has_masks |= not self.available[s].all()
        self._apply_masks(s)

    def _apply_masks(self, states: int | slice) -> None:
        """Update whatever depends on `available`, after it has changed in these states."""
        self._W[states] = _apply_mask(self._W[states], self.available[states])

    def _record_visit(self, state: int, has_mask: bool) -> None:
        """Record that a real environment reached `state`, with or without an action mask."""
        self._visited_states.add(state)
        self._has_received_mask |= has_mask

    def _find_states_with_unknown_masks(self) -> Array:
        """Flags [S] for the states that may have an action mask which the agent has not seen."""
        if not (self._has_received_mask or self._has_masks):
            return np.zeros(self.n_states, bool)
        # A state's mask is known if it has masked an action, or if the agent has visited it.
        is_unknown: Array = np.all(self.available, axis=1)
        is_unknown[list(self._visited_states)] = False
        return is_unknown

    def reseed(self, seed: int) -> None:
        """Let `seed` determine the random choices from here on."""
        self.seed = _check_integer("seed", seed, 0)
        # `act` has a generator of its own, so that draws in `learn` do not change its choices.
        self._action_rng = _BufferedGenerator(_make_rng(self.seed, "acting", self.episode))
        self.rng = _make_rng(self.seed, "learning", self.episode)

    @property
    def gamma(self) -> float:
        """The discount, from 0 to 1."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = _check_float("gamma", gamma, 0, 1)

    @property
    def Q(self) -> Array:
        """The action values [S,A]. In a table they are the weights W themselves."""
        return self.W

    @Q.setter
    def Q(self, table: Array) -> None:
        self.W = table

    @property
    def W(self) -> Array:
        """The weights [F,A]. An array that you assign is checked and copied."""
        return self._W

    @W.setter
    def W(self, weights: Array) -> None:
        if weights is not self._W:  # `self.W -= step` assigns the same array back
            self._set_weights(weights)

    def _make_initial_weights(self) -> Array:
        return np.zeros((self.n_states, self.n_actions))

    def _set_weights(self, weights: ArrayLike) -> None:
        """Store a copy of the weights. On one-hot inputs, -inf masks an action permanently."""
        W = _check_weights(self, weights)
        is_finite = np.isfinite(W)
        self._W: Array = np.where(is_finite, W, 0.0)
        if self.features is None:
            self.available &= is_finite
            self._has_masks = not self.available.all()
        self._apply_masks(slice(None))  # a table puts the -inf back, but a network does not

    def _check_available(self, s: int, a: int) -> None:
        if not self.available[s, a]:
            raise _make_unavailable_error(s, a)

    def _initialise_rate(self, name: str, keyword: Schedule | None, default: Any) -> None:
        """Set one of the three rates, which are epsilon, alpha and lr."""
        setting = _resolve_setting(type(self), name, keyword, default)
        # A class attribute hides the check in `_Schedule`, so a number is checked here too.
        number = None if callable(setting) else self._check_rate(name, setting)
        setattr(self, name, setting if number is None else number)
        self._initial_rates[name] = [math.nan if number is None else number]

    def _record_initial_rate(self, name: str, number: float | None) -> None:
        """Keep a rate's first two values, by which a checkpoint recognises the same settings.

        The first is the built-in constructor's, and a subclass's constructor may assign the second.
        """
        values = self._initial_rates.get(name, [])
        if len(values) == 1:
            self._initial_rates[name] = [*values, math.nan if number is None else number]

    def _get_constant_rate(self, name: str) -> float:
        """A rate's number, or NaN if the rate is a function or None. It calls no schedule."""
        function, *_ = self._schedules.get(name, [None])
        number = getattr(self, name) if function is None else None
        return math.nan if number is None else float(number)

    def _check_rate(self, name: str, value: Any, episode: int | None = None) -> float | None:
        """epsilon, alpha or lr as a float. `episode` is given if a schedule returned the value."""
        if type(value) is not float and np.size(value) > 1 and episode is None:
            raise TypeError(f"{name} must be a number, or a function such as lambda i: values[i]")
        label = name if episode is None else f"{name}({episode})"
        if name != "epsilon":
            step_size = _check_float(label, value, 0)
            if step_size > self._max_step_size:
                _check_step_size(name, step_size, self._max_step_size)
                self._max_step_size = math.inf  # so that the agent warns only once
            return step_size
        if value is None and self._default_epsilon is None:  # a table explores by noise
            return None
        if episode is None:
            return _check_float(label, value, 0, 1)
        return min(max(_check_float(label, value), 0.0), 1.0)

    def _list_schedule_functions(self) -> list[Callable[[int], float]]:
        return [function for function, _, _ in self._schedules.values() if function is not None]

    def save_checkpoint(self, path: FilePath) -> None:
        """Save all that the agent has learned, so that `load_checkpoint` can continue exactly.

        It may be called inside an episode. An existing file is replaced only when the new one is
        complete. An agent that has diverged raises ValueError, and the old file is kept.

        A subclass's own attributes are saved if they are numbers, numeric arrays or None. Text and
        functions count as settings. A warning names any other attribute, such as a list, a `Model`
        or a generator. The environment is not saved, and neither is any state of a schedule.

        The file is an .npz archive with no pickle, whatever its name. These are its keys:

        format                    3; formats 1 and 2 are weights in an .npy file
        class, gamma              the name of the agent's class, and its discount
        weights                   [F,A] W; for `Double`, W1; for `Optimistic`, its optimistic values
        available                 [S,A] the action masks
        visited_states            the states that a real environment reached, whose masks are known
        has_received_mask         whether a real environment gave any mask
        episode, seed             the episode count, and the seed as decimal text
        acting_rng, learning_rng  the states of the two PCG64 generators, as JSON text
        value_scale, value_size   the divergence bound, and the largest |Q| at its last check
        epsilon, alpha, lr        each only if a number was assigned to it after construction
        initial_<rate>            beside each, its first one or two values; NaN for a function
        attribute.<name>          each of a subclass's own numbers and arrays
        none_attributes           the names of its attributes that are None, if there are any

        Each class adds its own keys:

        Single, Batch   step_count; frozen_weights [F,A]; replay_buffer, a transition in each row
        Sarsa           next_action, which is empty or has one row of a state and an action
        Double          second_weights [F,A], which is W2
        ModelBased      visits and rewards [S,A]; nonterminal_counts, terminal_counts and
                        reward_sums, whose rows are a state, an action, a next state and an amount
        Optimistic      the keys of ModelBased; optimistic_V [S]; visits_for_replan [S,A];
                        steps_until_replan; max_abs_reward; max_abs_step_reward; max_step_reward
        """
        _save_checkpoint(self, path)

    def load_checkpoint(self, path: FilePath) -> None:
        """Restore what `save_checkpoint` saved. The program supplies the class and the settings.

        After the same constructor call, the agent continues exactly as the saved one would. Each
        call of `train` reseeds the environment, so two calls differ from one longer call, with or
        without a checkpoint between them.

        The class, shape, feature count and gamma must match the file's. Other settings may differ,
        so a server can load into an agent with `epsilon=0`. Masks that are already set are kept.

        The file supplies the seed, and a subclass's own attributes. It also supplies a number that
        was assigned to epsilon, alpha or lr, as in `self.epsilon *= 0.99`, unless this agent
        started from a different number than the saved one. If you changed any other setting during
        training, change it again.

        A file that is damaged or does not match raises ValueError, and the agent is unchanged.
        """
        _load_checkpoint(self, path)

    def _export_arrays(self) -> _Checkpoint:
        """What this class contributes to a checkpoint."""
        return {
            "weights": self._W,
            "available": self.available,
            "visited_states": np.array(sorted(self._visited_states), int),
            "has_received_mask": self._has_received_mask,
            "episode": self.episode,
            "seed": str(self.seed),  # it may not fit in 64 bits
            "acting_rng": _encode_generator(self._action_rng.rewind_generator()),
            "value_scale": self._value_bound.scale,
            "value_size": self._value_bound.checked_size,
        }

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        """The inverse of `_export_arrays`. It must replace attributes, and not edit them in place.

        That lets `_check_loadable` try it on a shallow copy of the agent.
        """
        self.available = np.logical_and(self.available, arrays["available"])
        self._has_masks = not self.available.all()
        self._set_weights(arrays["weights"])
        has_action: Any = self.available.any(1)
        if not has_action.all():
            state = has_action.argmin()
            raise ValueError(f"its masks and the agent's leave no action in state {state}")
        visited_states = _check_indices("visited_states", arrays["visited_states"], self.n_states)
        self._visited_states = self._visited_states.union(visited_states.tolist())
        self._has_received_mask |= bool(arrays["has_received_mask"])
        self.episode = _check_integer("episode", arrays["episode"], 0)
        self.seed = _check_integer("seed", int(str(arrays["seed"])), 0)
        self._action_rng = _BufferedGenerator(_decode_generator(arrays["acting_rng"]))
        self._value_bound = _ValueBound(self._divergence_margin)
        self._value_bound.scale = float(arrays["value_scale"])
        self._value_bound.checked_size = float(arrays["value_size"])

    def _has_diverged(self) -> bool:
        """Whether Q has overflowed, or is still too large after `train` reported divergence."""
        with np.errstate(all="ignore"):
            Q = self.Q
        return not _is_finite_table(Q) or self._value_bound.has_rejected(Q[self.available])


def _compute_noise_scale(episode: int) -> float:
    """The standard deviation of the table's exploration noise, as in the tutorial."""
    return 1 / (episode + 1)


class Table(Agent):
    """The Q-table: Q[s,a] += alpha (target - Q[s,a]). Its other settings are `Agent`'s.

    alpha     the step size; by default 0.8. Above 1 it overshoots, and runs with a warning.
    gamma     the discount factor; by default 0.95
    epsilon   the probability of a random action. Without it, the table explores by adding Gaussian
              noise to its values, which suits rewards of about 1.
    """

    alpha = _Schedule()
    _default_epsilon = None
    _max_step_size = 1.0
    _divergence_margin = 10_000.0  # a subclass may scale the rewards

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        alpha: Schedule | None = None,
        gamma: float | None = None,
        **settings: Any,
    ) -> None:
        gamma = _resolve_setting(type(self), "gamma", gamma, 0.95)
        super().__init__(n_states, n_actions, gamma=gamma, **settings)
        self._initialise_rate("alpha", alpha, 0.8)

    def act(self, state: int) -> int:
        s = _check_integer("state", state, 0, self.n_states - 1)
        epsilon = self.epsilon
        if epsilon is not None:
            return select_action(self.values(s), epsilon, self._action_rng)
        rng = self._action_rng.rewind_generator()
        noise = rng.normal(0.0, _compute_noise_scale(self.episode), self.n_actions)
        return int((self.values(s) + noise).argmax())

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        s, a, r, s2 = _check_transition(self._shape, state, action, reward, next_state, terminated)
        if self._has_masks:
            self._check_available(s, a)
        target = td_target(r, self.values(s2), terminated, self.gamma)
        value = self._W.item(s, a)
        self._W[s, a] = value + self.alpha * (target - value)


class Network(Agent):
    """The base of the agents with Q = X W, and of your own: write `learn`, which edits `self.W`.

    Let k be the largest squared length of a row of X, which is 1 for one-hot inputs. The largest
    step size that never overshoots a target is 0.5 / k, and the built-in methods warn about more.

    features  the inputs X [S,F]; by default one-hot
    lr        the step size; by default 0.1 / k
    weights   the starting W [F,A]; by default uniform in [0, 0.01 / sqrt(k))

    Those small positive weights encourage exploration. On the lake, `Single` scores 0.54 after 500
    episodes, but 0.35 from a table's zeros (means of 200 seeds).

    The other settings are `Agent`'s. W is always finite: `values` and `Q` put in the -inf of
    unavailable actions. So to save the masks with one-hot weights, save Q. To build targets for
    `gradient` under masks, start from `predict(self.inputs(state), self.W)`, which has no -inf.
    """

    lr = _Schedule()
    _divergence_margin = 100.0  # which allows for the approximation error of shared features

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        features: ArrayLike | None = None,
        lr: Schedule | None = None,
        **settings: Any,
    ) -> None:
        features = _resolve_setting(type(self), "features", features, None)
        self.features = _check_features(features, n_states)
        self.n_features = n_states if self.features is None else self.features.shape[1]
        self._k = 1.0 if self.features is None else self._compute_feature_scale(self.features)
        super().__init__(n_states, n_actions, **settings)
        self._max_step_size /= self._k
        self._initialise_rate("lr", lr, 0.1 / self._k)

    def _compute_feature_scale(self, X: Array) -> float:
        """k: a step moves a prediction up to k times as far as it would on one-hot inputs."""
        return float((X**2).sum(1).max())

    def _make_initial_weights(self) -> Array:
        rng = _make_rng(self.seed, "weights")
        return rng.uniform(0, 0.01 / self._k**0.5, (self.n_features, self.n_actions))

    @property
    def Q(self) -> Array:
        """The action values [S,A]. With features or masks, they are a read-only copy."""
        W = self.W
        Q: Array = W if self.features is None else predict(self.features, W)
        if self._has_masks:
            Q = _apply_mask(Q, self.available)
        return Q if Q is W else _make_read_only(Q)

    @Q.setter
    def Q(self, table: Array) -> None:
        if self.features is not None:
            raise ValueError("with features, Q is computed from the weights: assign to W")
        self.W = table

    def inputs(self, state: int) -> Array:
        """The input row x [F]. With no features it is one-hot: 1 at `state`, and 0 elsewhere."""
        return _build_input_row(self.features, self.n_states, state)

    def values(self, state: int) -> Array:
        return self._predict_values(self._W, state).copy()

    def _predict_values(self, W: Array, state: int) -> Array:
        """The row Q[state] that the weights W give. It may be a view of W."""
        row: Array = W[state] if self.features is None else predict(self.features[state], W)
        if self._has_masks:
            return _apply_mask(row, self.available[state])
        return row

    def descend(self, state: int, action: int, target: float) -> None:
        """Take one gradient step of Q[state, action] toward `target`."""
        W = self._W
        if self.features is None:  # the two cases of `single_update`
            weight = W.item(state, action)
            W[state, action] = weight - self.lr * gradient(None, weight, target)
        else:
            column = W[:, action]  # a view, so the step changes W
            column -= self.lr * gradient(self.features[state], column, target)

    def _apply_masks(self, states: int | slice) -> None:
        """W is left finite, because a weight may be shared with states that allow the action."""

    def _has_diverged(self) -> bool:
        return super()._has_diverged() or not np.isfinite(self.W).all()


_REPLAY_CAPACITY = 10_000  # the transitions kept for replay: a few hundred episodes of the lake


class Single(Network):
    """Q-learning by a gradient step on one input row. Its other settings are `Network`'s.

    replay    experience replay: how many past transitions to learn from after each new one,
              drawn from the last 10,000; by default 0
    freeze    a target network: compute the targets from a copy of W that is refreshed every
              `freeze` steps; by default 1, which turns it off
    """

    _max_step_size = 0.5

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        replay: int | None = None,
        freeze: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(n_states, n_actions, **settings)
        replay = _resolve_setting(type(self), "replay", replay, 0)
        freeze = _resolve_setting(type(self), "freeze", freeze, 1)
        self.replay = _check_integer("replay", replay, 0)
        self.freeze = _check_integer("freeze", freeze, 1)
        self._frozen_W = self.W.copy()
        self._replay_buffer: list[Transition] = []
        self._step_count = 0

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        s, a, r, s2 = _check_transition(self._shape, state, action, reward, next_state, terminated)
        if self._has_masks:
            self._check_available(s, a)
        if self.freeze > 1 and self._step_count % self.freeze == 0:  # off by default
            self._frozen_W = self.W.copy()
        self._update_weights(s, a, r, s2, terminated)
        if self.replay:  # off by default
            self._replay_transitions((s, a, r, s2, terminated))
        self._step_count += 1

    def _update_weights(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        """The Q-learning rule: step toward the reward plus the best value of the next state."""
        W = self._frozen_W if self.freeze > 1 else self._W
        next_values = self._predict_values(W, next_state)
        target = td_target(reward, next_values, terminated, self.gamma)
        self.descend(state, action, target)

    def _replay_transitions(self, newest: Transition) -> None:
        """Remember the newest transition, and learn again from some chosen at random."""
        if len(self._replay_buffer) < _REPLAY_CAPACITY:
            self._replay_buffer.append(newest)
        else:
            oldest = self._step_count % _REPLAY_CAPACITY
            self._replay_buffer[oldest] = newest
        for _ in range(self.replay):
            chosen = int(self.rng.random() * len(self._replay_buffer))
            self._update_weights(*self._replay_buffer[chosen])

    def _export_arrays(self) -> _Checkpoint:
        return super()._export_arrays() | {
            "step_count": self._step_count,
            # Without `freeze` the copy is never refreshed, but the loading agent may use it.
            "frozen_weights": self._frozen_W if self.freeze > 1 else self.W,
            "replay_buffer": np.array(self._replay_buffer, float).reshape(-1, 5),
        }

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        super()._import_arrays(arrays)
        self._step_count = _check_integer("step_count", arrays["step_count"], 0)
        self._frozen_W = _check_weights(self, arrays["frozen_weights"], "frozen_weights")
        self._replay_buffer = []
        for s, a, r, s2, terminated in arrays["replay_buffer"].tolist():
            transition = int(s), int(a), r, int(s2), bool(terminated)
            _check_transition(self._shape, *transition)
            self._replay_buffer.append(transition)


class Batch(Single):
    """Q-learning by a gradient step on all S input rows at once. Its settings are `Single`'s.

    The batch is the inputs of every state, not a minibatch of transitions. Only one row has an
    error, so it learns exactly what `Single` does, with more arithmetic. With one-hot inputs it
    multiplies by an identity matrix, unless there are more than 100 states.
    """

    def descend(self, state: int, action: int, target: float) -> None:
        X = _get_one_hot_inputs(self.n_states) if self.features is None else self.features
        W = self._W
        T = predict(X, W)
        T[state, action] = target
        W -= self.lr * gradient(X, W, T)


class Sarsa(Network):
    """SARSA, whose target uses the action that it takes next. Its settings are `Network`'s."""

    _max_step_size = 0.5

    def __init__(self, n_states: int, n_actions: int, **settings: Any) -> None:
        # This is {s': a'}, from `learn` until `act` takes that action.
        self._next_action_by_state: dict[int, int] = {}
        super().__init__(n_states, n_actions, **settings)

    def act(self, state: int) -> int:
        s = _check_integer("state", state, 0, self.n_states - 1)
        if s in self._next_action_by_state:
            return self._next_action_by_state.pop(s)
        return select_action(self.values(s), self.epsilon, self._action_rng)

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        s, a, r, s2 = _check_transition(self._shape, state, action, reward, next_state, terminated)
        if self._has_masks:
            self._check_available(s, a)
        self._next_action_by_state.clear()
        next_action = self.act(s2)
        self._next_action_by_state[s2] = next_action
        next_value = self.values(s2)[next_action, np.newaxis]  # as a row of one value
        target = td_target(r, next_value, terminated, self.gamma)
        self.descend(s, a, target)

    def end_episode(self) -> None:
        self._next_action_by_state.clear()
        super().end_episode()

    def _apply_masks(self, states: int | slice) -> None:
        """Discard a next action that is now masked, so that `act` selects another."""
        pairs = self._next_action_by_state.items()
        self._next_action_by_state = {s: a for s, a in pairs if self.available[s, a]}

    def _export_arrays(self) -> _Checkpoint:
        pairs = list(self._next_action_by_state.items())
        return super()._export_arrays() | {"next_action": np.array(pairs, int).reshape(-1, 2)}

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        pairs = _check_indices("next_action", arrays["next_action"], self._shape)
        self._next_action_by_state = dict(pairs.tolist())
        super()._import_arrays(arrays)


class Double(Network):
    """Double Q-learning, on two sets of weights, W1 and W2. Its settings are `Network`'s.

    Each step updates one set, chosen at random. That set picks the next action, and the other set
    gives its value. The agent acts on the mean of the two. `descend` steps the chosen set.
    """

    _max_step_size = 0.5

    def _set_weights(self, weights: ArrayLike) -> None:
        super()._set_weights(weights)
        self.W1 = self._W
        self.W2 = self._W.copy()

    @property
    def W(self) -> Array:
        """The mean of W1 and W2, which is read-only. An array that you assign goes to both."""
        return _make_read_only((self.W1 + self.W2) / 2)

    @W.setter
    def W(self, weights: Array) -> None:
        self._set_weights(weights)

    def values(self, state: int) -> Array:
        total: Array = self._predict_values(self.W1, state) + self._predict_values(self.W2, state)
        return 0.5 * total

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        s, a, r, s2 = _check_transition(self._shape, state, action, reward, next_state, terminated)
        if self._has_masks:
            self._check_available(s, a)
        updated, other = (self.W1, self.W2) if self.rng.random() < 0.5 else (self.W2, self.W1)
        self._W = updated  # the weights that `descend` steps
        next_action = int(self._predict_values(updated, s2).argmax())
        next_value = self._predict_values(other, s2)[next_action, np.newaxis]
        target = td_target(r, next_value, terminated, self.gamma)
        self.descend(s, a, target)

    def _export_arrays(self) -> _Checkpoint:
        return super()._export_arrays() | {"weights": self.W1, "second_weights": self.W2}

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        super()._import_arrays(arrays)
        self.W2 = _check_weights(self, arrays["second_weights"], "second_weights")


# ---- One step, explained -------------------------------------------------------------------------


@dataclass(frozen=True, eq=False)
class Step:
    """The result of `explain`. Print it to see the arithmetic.

    prediction  Q[s,a] before the step
    target      its target
    loss        the square of their difference
    gradient    dL/dW, [F,A]
    weights     W after the step, [F,A]
    working     the arithmetic, as text
    """

    prediction: float
    target: float
    loss: float
    gradient: Array
    weights: Array
    working: str

    def __repr__(self) -> str:
        return self.working


def explain(
    W: ArrayLike,
    state: int,
    action: int,
    reward: float,
    next_state: int,
    terminated: bool,
    *,
    lr: float = 0.1,
    gamma: float = 0.99,
    features: Features = None,
    available: Array | None = None,
) -> Step:
    """Work through the step that `single_update` would take, without changing W.

    `available` [S,A] flags the actions that the target may use. By default it may use them all.

    To explain an agent's step, pass `agent.lr` and `agent.gamma`. With features, an agent's default
    lr is not the default here.
    """
    W, features = _check_network(W, features)
    s, a, r, s2 = _check_update(W, features, state, action, reward, next_state, terminated)
    lr = _check_lr(lr, features, s)
    next_values = W[s2] if features is None else predict(features[s2], W)
    if available is not None:
        next_values = _apply_mask(next_values, available[s2])
    target = float(td_target(r, next_values, terminated, gamma))

    # To keep the printout short, show only the weights that matter: those of action a whose
    # inputs are not zero.
    inputs = _build_input_row(features, len(W), s)
    used = np.flatnonzero(inputs)
    x, w = inputs[used], W[used, a]
    dL_dW = np.zeros(W.shape)
    dL_dW[used, a] = gradient(x, w, target)
    new_W = W - lr * dL_dW

    step = Step(float(predict(x, w)), target, loss(x, w, target), dL_dW, new_W, working="")
    transition = s, a, r, s2, terminated
    return _format_step(step, W, inputs, transition, max(next_values), lr, gamma)


# The text of `explain`. The second part is repeated for each weight that has a gradient.
_STEP_TEMPLATE = """\
state {s}, action {a} -> state {s2}, reward {r:g}{ending}
prediction  Q = x W[:,{a}] = {products} = {Q:g}
target      T = {target_sum} = {T:g}, held constant
loss        L = (T - Q)^2 = ({T:g} - {Q:g})^2 = {loss:g}"""
_WEIGHT_TEMPLATE = """
gradient    dL/dW[{f},{a}] = 2 x (Q - T) = 2 * {x:g} * ({Q:g} - {T:g}) = {gradient:g}
numerical   (L(W + h) - L(W - h)) / 2h = {estimate:g}
step        W[{f},{a}] - lr dL/dW = {old:g} - {lr:g} * {gradient:g} = {new:g}"""


def _format_step(
    step: Step, W: Array, x: Array, transition: Transition, best: float, lr: float, gamma: float
) -> Step:
    """The step with its arithmetic written out. `best` is the best value of the next state."""
    s, a, r, s2, terminated = transition
    used = np.flatnonzero(x)
    products = " + ".join(f"{x[f]:g} * {W[f, a]:g}" for f in used) or "0"
    ending = ", terminated" if terminated else ""
    target_sum = "r" if terminated else f"r + gamma max Q[{s2}] = {r:g} + {gamma:g} * {best:g}"
    shared = dict(s=s, a=a, r=r, s2=s2, lr=lr, Q=step.prediction, T=step.target, loss=step.loss)
    text = _STEP_TEMPLATE.format(ending=ending, products=products, target_sum=target_sum, **shared)
    estimates = numerical_gradient(x[used], W[used, a], step.target)
    for f, estimate in zip(used, estimates, strict=True):
        weight = dict(old=W[f, a], gradient=step.gradient[f, a], new=step.weights[f, a])
        text += _WEIGHT_TEMPLATE.format(f=f, x=x[f], estimate=estimate, **weight, **shared)
    return replace(step, working=text)


# ---- Checkpoints ---------------------------------------------------------------------------------
#
# A checkpoint is a dict of plain arrays in one .npz file, and `Agent.save_checkpoint` lists its
# keys. Each built-in class converts its own attributes, in `_export_arrays` and `_import_arrays`.
# This section adds what a program may have added or replaced, and reads and writes the file.

_CHECKPOINT_FORMAT = 3  # formats 1 and 2 are weights in an .npy file
_ATTRIBUTE_PREFIX = "attribute."  # of the keys of a subclass's own attributes


class _MismatchError(ValueError):
    """The checkpoint is of another kind of agent. The command line reads `name` and `saved`."""

    name: str
    saved: Any


def _save_checkpoint(agent: Agent, path: FilePath) -> None:
    failure = f"the agent was not saved to {path}"
    if agent._has_diverged():
        raise ValueError(f"{failure}: it has diverged, so its weights are too large or not finite")
    # A damaged archive can lose its last keys. Required keys come last, so that this is detected.
    contents = _export_own_attributes(agent) | _export_assigned_rates(agent)
    contents |= {"class": type(agent).__name__, "gamma": agent.gamma, **agent._export_arrays()}
    contents["format"] = _CHECKPOINT_FORMAT
    arrays: _Checkpoint = {key: np.asarray(value) for key, value in contents.items()}
    _check_loadable(agent, arrays, failure)
    _write_file("checkpoint", path, lambda file: np.savez(file, **arrays))


def _load_checkpoint(agent: Agent, path: FilePath) -> None:
    arrays = _read_archive(path)
    _check_loadable(agent, arrays, f"{path} cannot be loaded")
    # After `self.table = self.Q`, the attribute must remain the same array as the weights.
    aliases = [name for name, value in _get_own_attributes(agent).items() if value is agent._W]
    _import_checkpoint(agent, arrays)
    for name in aliases:
        setattr(agent, name, agent._W)


def _check_loadable(agent: Agent, arrays: _Checkpoint, failure: str) -> None:
    """Load into a copy of the agent. If that fails, raise an error that starts with `failure`."""
    try:
        _import_checkpoint(copy.copy(agent), arrays)
    except _MismatchError as error:
        error.args = (f"{failure}: {error}",)
        raise
    except KeyError as error:
        raise ValueError(f"{failure}: it is not a checkpoint, as it has no key {error}") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"{failure}: {error}") from None


def _import_checkpoint(agent: Agent, arrays: _Checkpoint) -> None:
    file_format = arrays["format"].item()
    if file_format != _CHECKPOINT_FORMAT:
        raise ValueError(
            f"it has format {file_format}, but frozen-q {__version__} reads checkpoints of format "
            f"{_CHECKPOINT_FORMAT}: upgrade frozen-q"
        )
    _check_match("class", str(arrays["class"]), type(agent).__name__)
    _check_match("shape", arrays["available"].shape, agent.available.shape)
    _check_match("feature count", len(arrays["weights"]), len(agent._W))
    _check_match("gamma", float(arrays["gamma"]), agent.gamma)
    agent._import_arrays(arrays)
    _import_assigned_rates(agent, arrays)
    _import_own_attributes(agent, arrays)


def _check_match(name: str, saved: Any, expected: Any) -> None:
    if saved != expected:
        error = _MismatchError(f"its {name} is {saved}, but the agent's is {expected}")
        error.name, error.saved = name, saved
        raise error


def _export_assigned_rates(agent: Agent) -> _Checkpoint:
    """Each rate that has been assigned a number since construction, and its first values."""
    arrays: _Checkpoint = {}
    for name, initial_values in agent._initial_rates.items():
        current = agent._get_constant_rate(name)
        # An assignment is not recorded if a class attribute hides `_Schedule`, so compare too.
        is_assigned = len(initial_values) > 1 or current != initial_values[0]
        if is_assigned and not math.isnan(current):
            arrays[name] = current
            arrays[f"initial_{name}"] = initial_values
    return arrays


def _import_assigned_rates(agent: Agent, arrays: _Checkpoint) -> None:
    """Assign the saved rates, except where the program gave this agent a different number."""
    agent._schedules = agent._schedules.copy()  # a copy of the agent shares these two dicts
    agent._initial_rates = agent._initial_rates.copy()
    for name in agent._initial_rates.keys() & arrays.keys():
        own_values = agent._initial_rates[name]
        saved_values = arrays[f"initial_{name}"].tolist()
        pairs = zip(own_values, saved_values, strict=False)
        if all(math.isnan(own) or own == saved for own, saved in pairs):
            setattr(agent, name, float(arrays[name]))
            agent._initial_rates[name] = saved_values


def _get_own_attributes(agent: Agent) -> dict[str, Any]:
    """The attributes that an instance of the nearest built-in base class does not have."""
    classes = type(agent).__mro__
    public_objects = [globals()[name] for name in __all__]
    builtin_base = next(cls for cls in classes if cls in public_objects)
    slots = [name for cls in classes for name in getattr(cls, "__slots__", [])]
    own_names = {*vars(agent), *slots} - set(dir(builtin_base(1, 1)))
    return {name: getattr(agent, name, None) for name in sorted(own_names)}


def _is_numeric(value: Any) -> bool:
    """Whether a value is a number or an array of numbers, which an archive holds with no pickle."""
    is_number_or_array = isinstance(value, int | float | complex | np.generic | np.ndarray)
    return is_number_or_array and np.asarray(value).dtype.kind in "biufc"


def _export_own_attributes(agent: Agent) -> _Checkpoint:
    """A subclass's own attributes, and `rng`, which a subclass may have replaced."""
    arrays: _Checkpoint = {}
    omitted_names = []
    for name, value in _get_own_attributes(agent).items():
        if _is_numeric(value):
            arrays[_ATTRIBUTE_PREFIX + name] = value
        elif value is None:
            arrays.setdefault("none_attributes", []).append(name)
        elif not (isinstance(value, str) or callable(value)):
            omitted_names.append(name)
    if isinstance(getattr(agent.rng, "bit_generator", None), np.random.PCG64):
        arrays["learning_rng"] = _encode_generator(agent.rng)
    else:
        omitted_names.append("rng")
    if omitted_names:
        _emit_warning(
            f"the checkpoint omits these attributes of {type(agent).__name__}, which are not "
            f"numbers or numeric arrays: {', '.join(omitted_names)}"
        )
    return arrays


def _import_own_attributes(agent: Agent, arrays: _Checkpoint) -> None:
    if "learning_rng" in arrays:
        agent.rng = _decode_generator(arrays["learning_rng"])
    for name in map(str, arrays.get("none_attributes", [])):
        if _is_numeric(getattr(agent, name, None)):  # any other value may be a setting
            setattr(agent, name, None)
    for key, value in arrays.items():
        if key.startswith(_ATTRIBUTE_PREFIX):
            is_python_number = value.ndim == 0 and value.dtype in (bool, int, float, complex)
            # The index () converts any other single number to its NumPy type, such as float32.
            attribute = value.item() if is_python_number else value[()]
            setattr(agent, key.removeprefix(_ATTRIBUTE_PREFIX), attribute)


def _encode_generator(rng: np.random.Generator) -> str:
    """The state of a generator as JSON, since it has integers of 128 bits."""
    return json.dumps(rng.bit_generator.state)


def _decode_generator(text: Array) -> np.random.Generator:
    bit_generator = np.random.PCG64(0)
    bit_generator.state = json.loads(str(text))
    return np.random.Generator(bit_generator)


def _is_archive(path: FilePath) -> bool:
    """Whether a file starts as every .npz file does, even one that is truncated."""
    with Path(path).open("rb") as file:
        return file.read(2) == b"PK"


def _read_archive(path: FilePath) -> _Checkpoint:
    """The arrays of an .npz file. It verifies their checksums, and never unpickles."""
    if not _is_archive(path):
        suggestion = "to start from weights in an .npy file, pass weights=np.load(path)"
        raise ValueError(f"{path} is not a checkpoint, which is an .npz file: {suggestion}")
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            damaged_name = archive.zip.testzip()
            if damaged_name is not None:
                raise ValueError(f"wrong checksum for {damaged_name}")
            return {key: np.asarray(archive[key]) for key in archive}
    except Exception as error:  # a damaged archive can raise nearly anything
        cause = "is truncated or damaged, or is not a checkpoint"
        raise ValueError(f"{path} {cause}: {error!s:.80}") from None


@contextmanager
def _open_temporary_file(label: str, path: FilePath) -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`. Any OSError is reported with `label` and `path`."""
    target_path = Path(os.path.realpath(path))
    try:
        is_replaceable = target_path.is_file() and os.access(target_path, os.W_OK)
        if not os.path.basename(path) or (target_path.exists() and not is_replaceable):
            raise OSError(errno.EACCES, "not a file that can be written")
        temporary_directory = tempfile.TemporaryDirectory(dir=target_path.parent)
        with (
            temporary_directory,
            Path(temporary_directory.name, target_path.name).open("wb") as temporary_file,
        ):
            yield temporary_file
    except OSError as error:
        raise OSError(error.errno, f"{label} {path}: {error.strerror or error}") from None


def _write_file(label: str, path: FilePath, write: Callable[[BinaryIO], object]) -> None:
    """Write a temporary file, and replace `path` with it only when it is complete."""
    target_path = os.path.realpath(path)
    content = io.BytesIO()  # on a real file, `np.save` does not report a full disk
    write(content)
    with _open_temporary_file(label, path) as temporary_file:
        temporary_file.write(content.getvalue())
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        temporary_file.close()
        if os.path.exists(target_path):
            shutil.copymode(target_path, temporary_file.name)
        os.replace(temporary_file.name, target_path)


# ---- Helpers and validation ----------------------------------------------------------------------


def _build_input_row(features: Features, n_states: int, state: int) -> Array:
    """The input x [F] of a state: its row of `features` [S,F], or else a one-hot row."""
    x: Array = np.eye(1, n_states, state)[0] if features is None else features[state]
    return x


def _apply_mask(values: ArrayLike, available: ArrayLike) -> Array:
    """A copy of the action values, with -inf where an action is unavailable."""
    return np.where(available, values, _UNAVAILABLE)


def _is_finite_table(Q: Array) -> bool:
    """Whether action values [...,A] are finite, apart from -inf in part of a row."""
    return bool(np.isfinite(Q.max(-1)).all())


def _make_read_only(result: Array) -> Array:
    """Forbid edits of a computed array, since they would not change the weights behind it."""
    result.setflags(write=False)
    return result


def _make_rng(seed: int, purpose: str, episode: int = 0) -> np.random.Generator:
    """A generator that is independent of those for any other seed, purpose or starting episode.

    None of them is `default_rng(seed)`, which is the stream that the environment draws from.
    """
    purpose_number = ("weights", "acting", "learning", "resuming", "evaluation").index(purpose)
    key = [purpose_number, episode] if episode else [purpose_number]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


_RANDOM_BLOCK_SIZE = 1000  # random numbers are drawn in blocks, to share the cost of a call


class _BufferedGenerator:
    """A generator whose `random` is five times faster, and gives the same numbers."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator: Any = generator
        self.unread: list[float] = []  # the next draw is last

    def random(self) -> float:
        if not self.unread:
            self.unread = self.generator.random(_RANDOM_BLOCK_SIZE)[::-1].tolist()
        return self.unread.pop()

    def rewind_generator(self) -> Any:
        """The underlying generator, in the state that it would have without buffering."""
        if self.unread:
            self.generator.bit_generator.advance(-len(self.unread))
            self.unread = []
        return self.generator


# Each MAX_ limit rejects, at once, a job that would exhaust the memory of an ordinary computer.
MAX_PAIRS = 4_000_000  # states times actions: a 1000x1000 lake, which needs about 4 GB


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} is at least {size:,}, which exceeds the limit of {limit:,}")


def _to_float_array(name: str, value: Any) -> Array:
    """An array of float64, of any shape. It is copied only if it must be converted."""
    try:
        return np.asarray(value).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        kind = f"this {type(value).__name__}"
        raise TypeError(f"{name} must be a dense array of real numbers, not {kind}") from None


def _check_matrix(
    name: str, value: Any, rows: int | None = None, columns: int | None = None, masks: bool = False
) -> Array:
    """A finite float64 copy, [rows, columns]. `masks` allows -inf, but not in a whole row."""
    matrix = _to_float_array(name, value).copy()
    shape = matrix.shape
    is_matrix = matrix.ndim == 2 and matrix.size > 0
    if not is_matrix or rows not in (None, shape[0]) or columns not in (None, shape[1]):
        expected = f"({rows or 'n'}, {columns or 'm'})"
        suggestion = ""
        if is_matrix and rows == shape[1] and columns in (None, shape[0]):
            suggestion = ": transpose it"
        elif rows and columns and matrix.size == rows * columns:
            suggestion = f": use .reshape{expected}"
        raise ValueError(f"{name} must have shape {expected}, not {shape}{suggestion}")
    is_finite = _is_finite_table(matrix) if masks else np.isfinite(matrix).all()
    if not is_finite:
        exception = ", except for -inf in part of a row" if masks else ""
        raise ValueError(f"{name} must be finite{exception}")
    return matrix


def _check_shape(n_states: int, n_actions: int) -> tuple[int, int]:
    S = _check_integer("n_states", n_states, 1)
    A = _check_integer("n_actions", n_actions, 1)
    _check_size("n_states * n_actions", S * A, MAX_PAIRS)
    return S, A


def _reject_unknown_settings(
    cls: type[Agent], last_base: type[Agent], unknown: dict[str, Any]
) -> None:
    """Raise an error for a keyword that no class from `cls` to `last_base` has consumed."""
    if not unknown:
        return
    settings = set()
    for base in cls.__mro__[: cls.__mro__.index(last_base) + 1]:
        parameters = inspect.signature(base).parameters
        settings |= {name for name, p in parameters.items() if p.default is not p.empty}
    listed = ", ".join(sorted(settings))
    raise TypeError(f"{cls.__name__} has no setting {min(unknown)}: it takes {listed}")


def _check_features(features: Any, n_states: int) -> Features:
    if features is None:
        return None
    X = _check_matrix("features", features, n_states)
    if not 1e-150 < abs(X).max() < 1e150:  # `Network` divides by their squares
        raise ValueError("features are all zero, or too small or large to square")
    return X


def _check_network(W: Any, features: Any) -> tuple[Array, Features]:
    """Copies of the weights and the features that were given to `explain`."""
    if features is None:
        return _check_matrix("W", W, masks=True), None
    X = _check_matrix("features", features)
    return _check_matrix("W", W, rows=X.shape[1]), X


def _check_weights(agent: Agent, weights: ArrayLike, name: str = "weights") -> Array:
    """The weights as floats [F,A]. They may hold -inf only if the inputs are one-hot."""
    if agent.features is None:
        return _check_matrix(name, weights, agent.n_states, agent.n_actions, masks=True)
    return _check_matrix(name, weights, agent.features.shape[1], agent.n_actions)


def _check_indices(name: str, indices: Array, limits: int | tuple[int, ...]) -> Array:
    """Indices as integers. `limits` is an exclusive upper limit, or has one for each column."""
    if not np.all((indices >= 0) & (indices < limits)):
        raise ValueError(f"{name} must have indices from 0 and below {limits}")
    return indices.astype(int)


def _check_restriction(state: int, old_mask: Array, available: ArrayLike) -> Array:
    """The flags [A] of the actions that `Agent.restrict` leaves available."""
    flags = np.ravel(available)
    if flags.shape != old_mask.shape or not set(flags.tolist()) <= {0, 1}:
        raise ValueError(
            f"available must be {len(old_mask)} flags, each 0 or 1, not {_format_value(available)}"
        )
    new_mask: Array = old_mask & flags.astype(bool)
    if not new_mask.any():
        raise ValueError(
            f"available leaves no action in state {state}: masks are permanent, and a terminal "
            "state needs none"
        )
    return new_mask


def _resolve_setting(cls: type[Agent], name: str, keyword: Any, default: Any) -> Any:
    """A setting's keyword if it was given, or else the class attribute, or else `default`."""
    setting = _find_class_attribute(cls, name) if keyword is None else keyword
    if setting is None:
        setting = default
    is_rate = name in ("epsilon", "alpha", "lr")
    if is_rate and callable(setting) and not inspect.isdatadescriptor(getattr(cls, name)):
        raise TypeError(  # because the attribute hides `_Schedule`
            f"{name} cannot be a function while {cls.__name__}.{name} is a class attribute: "
            f"delete that, and pass {name}= to train or to super().__init__"
        )
    return setting


def _find_class_attribute(cls: type[Agent], name: str) -> Any:
    """A subclass's or a mixin's default for a setting, or None. A mixin may come after `Agent`."""
    for base in cls.__mro__:
        if base is not Agent and name in vars(base):
            attribute = getattr(base, name)
            if not inspect.isdatadescriptor(attribute):
                return attribute
    return None


class _ValueBound:
    """Detects divergence: an agent's largest |Q| must stay below `margin` times `scale`.

    `scale` is the largest size that the values could correctly have had, over all calls of `train`.
    """

    def __init__(self, margin: float) -> None:
        self.margin = margin
        self.scale = 0.0
        self.checked_size = 0.0

    def include_initial_values(self, values: Array) -> None:
        """Count the values toward the scale, unless they are still those of the last check."""
        size = float(abs(values).max())
        if size != self.checked_size:
            self.scale = max(self.scale, size)

    def check_values(self, values: Array, max_abs_return: float) -> None:
        self.scale = max(self.scale, max_abs_return)
        self.checked_size = float(abs(values).max())
        if not self.checked_size < self.margin * self.scale:  # which is also the case for NaN
            raise _make_divergence_error(self.checked_size)

    def has_rejected(self, values: Array) -> bool:
        """Whether the last check failed, and the values still exceed its limit."""
        if self.scale == 0:  # there has been no check
            return False
        limit = self.margin * self.scale
        return not (self.checked_size < limit or abs(values).max() < limit)


# ==== Part 3. Environments ====
#
# This part needs gymnasium. `lake` and `mdp` make environments, and `Numbering` converts their
# observations and actions to integers. `_EnvAdapter` connects any finite environment to an agent.

import array
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import accumulate, chain, count, product, repeat
from typing import NamedTuple

import gymnasium as gym
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.envs.toy_text import TaxiEnv, frozen_lake

__all__ += ["lake", "mdp", "Numbering"]

Env = gym.Env[Any, Any]
EnvOrId = Env | str  # a gymnasium environment, or an id such as "FrozenLake-v1"

_DEFAULT_MAX_STEPS = 1000  # for `mdp`, and for a toy-text environment that has no time limit


# ---- Maps ----------------------------------------------------------------------------------------
#
# `lake` makes gymnasium's FrozenLake from a map. gymnasium does not check maps, and treats any
# unknown letter as ice. So this section reads a map however it was typed or saved, and names the
# line of any error.

# Matches a character that is neither a cell nor punctuation.
_INVALID_MAP_CHARACTER = re.compile(r"""[^SFHGsfhg#\s,;'"\[\]()]""")
_CLOSING_BRACKET = r"[\])]"


def lake(
    map: FilePath | Iterable[Any] = "4x4",
    *,
    slippery: bool = True,
    max_steps: int | None = None,
    **gymnasium_options: Any,
) -> Env:
    """A FrozenLake environment.

    map        "4x4", "8x8", a list of rows, the text of a map, or the path of a UTF-8 file
    slippery   whether two moves in three slip sideways
    max_steps  the episode limit; by default 25 times the longer side, and at least 100

    Other keywords, such as `render_mode`, go to gymnasium. A map's letters are S (start), F (ice),
    H (hole) and G (goal). Rows can be on separate lines, or on one, as in "SF,FG". Case, spacing,
    commas, semicolons, Python's quotes and brackets, and comments after # are all accepted.
    """
    renamed = {"desc", "map_name", "is_slippery", "max_episode_steps"} & set(gymnasium_options)
    if renamed:
        raise TypeError(f"lake takes map, slippery and max_steps instead of {min(renamed)}")
    _check_float("success_rate", gymnasium_options.get("success_rate", 1), 0, 1)
    rows = _read_map(map)
    if max_steps is None:  # this gives gymnasium's own limits for its 4x4 and 8x8 lakes
        max_steps = 25 * max(len(rows), len(rows[0]), 4)
    desc = [list(row) for row in rows]
    slippery = _check_bool("slippery", slippery)
    return _make_env(
        "FrozenLake-v1", max_steps, desc=desc, is_slippery=slippery, **gymnasium_options
    )


def _read_map(source: Any) -> list[str]:
    """The rows of a map that is given in any of the forms that `lake` takes."""
    if not isinstance(source, Iterable | os.PathLike):
        raise TypeError(
            f"map must be a name, rows or a path, not {_format_value(source)}: for a random map, "
            "pass generate_random_map(size), from gymnasium.envs.toy_text.frozen_lake"
        )
    if not isinstance(source, str | os.PathLike):
        lines = ["".join(np.array(row, str).flat) for row in source]  # cells may be str or bytes
        return _parse_map("\n".join(lines), "map")
    if isinstance(source, str) and source.lower() in frozen_lake.MAPS:
        return frozen_lake.MAPS[source.lower()]
    if isinstance(source, os.PathLike) or os.path.exists(source):
        text = Path(source).read_text("utf-8", errors="replace")
        name = f"map file {source}"
    else:
        text = source
        name = f"map {_format_value(source)} (not 4x4, 8x8 or a file)"
    rows = _parse_map(text, name)
    if len(rows) == 1 and "[" not in text:
        _reject_flattened_square(rows[0], name)
    return rows


def _reject_flattened_square(row: str, name: str) -> None:
    """One row of 9, 16, ... cells with a hole is probably a square that lost its line breaks."""
    side = math.isqrt(len(row))
    if "H" in row and side >= 3 and side**2 == len(row):
        square = ",".join(row[i : i + side] for i in range(0, len(row), side))
        raise ValueError(f"{name} is one row: for a square write {square:.80}, or else [{row:.80}]")


def _parse_map(text: str, name: str) -> list[str]:
    """The rows in the text of a map. `name` stands for the map in error messages."""
    lines = text.lstrip("\ufeff").splitlines()  # Windows may start a file with a byte order mark
    content = "".join(line.partition("#")[0] for line in lines)
    n_cells = sum(map(content.upper().count, "SFHG"))
    _check_size("the map's n_states * n_actions", 4 * n_cells, MAX_PAIRS)
    expected_widths = {len(row) for line in lines if "#" not in line for row in _split_rows(line)}

    rows: list[str] = []
    for line_number, line in enumerate(lines, 1):
        location = f"{name}, line {line_number}"
        for row in _parse_line(line, location, expected_widths):
            if rows and len(row) != len(rows[0]):
                raise ValueError(
                    f"{location}: rows of unequal length, {len(rows[0])} and {len(row)}"
                )
            rows.append(row)
    if not rows:
        raise ValueError(f"{name} is empty")
    is_list_of_letters = re.match(r"""\s*[\[(]\s*['"]\w['"]""", content)
    if len(rows) == 1 and is_list_of_letters:
        rows = list(rows[0])  # ["S", "F", "G"] means three rows, just as it does in Python
    for letter, meaning in ("S", "start"), ("G", "goal"):
        if letter not in content.upper():
            raise ValueError(f"{name} has no {meaning}, {letter}")
    return rows


def _parse_line(line: str, location: str, expected_widths: set[int]) -> list[str]:
    """The rows on one line of a map. `expected_widths` come from the lines without a #."""
    content, hash_sign, _ = line.partition("#")
    invalid_match = _INVALID_MAP_CHARACTER.search(content)
    if invalid_match:
        is_undecodable = invalid_match[0] == "\ufffd"
        cause = "not UTF-8" if is_undecodable else f"{invalid_match[0]!r} is not S, F, H or G"
        raise ValueError(f"{location}: {cause}")
    # A # may be meant as a wall. That is likely if counting it as a cell makes the rows equal.
    if hash_sign and not _INVALID_MAP_CHARACTER.search(line):
        widths = {len(row) for row in _split_rows(line.replace("#", "H"))}
        if len(widths | expected_widths) == 1:
            raise ValueError(f"{location}: # is not a cell. Use H for a hole, and # for a comment")
    return _split_rows(content.upper())


def _split_rows(line: str) -> list[str]:
    """The rows on one line: "S,F" is one, while "SF,FG", "S,F;F,G" and "[S,F],[F,G]" are two.

    A closing bracket always ends a row. A semicolon, comma or space ends a row only if some piece
    between those separators has several cells. Otherwise it just separates the cells.
    """
    line = re.sub(r"^\W+|\W+$", "", line)  # strip the punctuation at both ends
    for separator in _CLOSING_BRACKET, ";", ",", r"\s":
        pieces = [re.sub(r"\W", "", piece) for piece in re.split(separator, line)]
        ends_rows = separator == _CLOSING_BRACKET or max(map(len, pieces)) > 1
        if len(pieces) > 1 and ends_rows:
            return [piece for piece in pieces if piece]
    return [re.sub(r"\W", "", line)] if line else []


# ---- Spaces --------------------------------------------------------------------------------------
#
# An agent works with states and actions numbered from 0. An environment may use tuples, dicts or
# arrays for them. `Numbering` converts between the two, treating the parts of a compound space as
# the digits of one number.


class Numbering:
    """Numbers the `n` elements of a finite space from 0, in the order of Q's rows or columns.

    The space may be `Discrete`, `MultiDiscrete`, `MultiBinary`, a bounded integer `Box`, or a
    `Tuple` or `Dict` of these. The last part changes fastest. A `Dict` follows the order of its
    keys, which `Dict({...})` sorts and `Dict(a=..., b=...)` keeps.

    To build `features`, make one row for each of `map(states.element, range(states.n))`.

    >>> states = Numbering(spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]))
    >>> states.n, states.number((1, 0)), states.element(5)
    (6, 3, (1, 2))
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        self.space: Any = space
        self._parts: dict[Any, Numbering] = {}  # by key or index; a `Discrete` space has none
        self._first: int | None = None  # the first element of a `Discrete` space
        if isinstance(space, spaces.Discrete):
            self.n = int(space.n)
            self._first = int(space.start)
        else:
            self.n = 1
            for key, subspace in _list_subspaces(space):
                self._parts[key] = Numbering(subspace)
                self.n *= self._parts[key].n
                # Stop as soon as it is too large, since an image has very many parts.
                _check_size(f"the size of the {type(space).__name__} space", self.n, MAX_PAIRS)
        self._sizes = [part.n for part in self._parts.values()]

    def number(self, element: Any) -> int:
        """The number of an observation or an action."""
        try:
            if self._first is None:
                return self._number_compound_element(element)
            number = int(element) - self._first
            is_integer = number + self._first == element
            if is_integer and 0 <= number < self.n:
                return number
        except (LookupError, TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"observation {_format_value(element)} is outside its space, {self.space}")

    def _number_compound_element(self, element: Any) -> int:
        if self.space.shape is not None:  # the elements are arrays
            element = np.asarray(element).reshape(self.space.shape)
        elif len(element) != len(self._parts):
            raise ValueError("wrong number of parts")
        number = 0
        for key, part in self._parts.items():
            number = number * part.n + part.number(element[key])
        return number

    def element(self, number: int) -> Any:
        """The observation or action that has this number."""
        number = _check_integer("number", number, 0, self.n - 1)
        if self._first is not None:
            return number + self._first
        digits = np.unravel_index(number, self._sizes)
        parts = self._parts.values()
        items = [part.element(int(digit)) for part, digit in zip(parts, digits, strict=True)]
        space = self.space
        if isinstance(space, spaces.Dict):
            return dict(zip(self._parts, items, strict=True))
        if isinstance(space, spaces.Tuple):
            return tuple(items)
        return np.array(items, space.dtype).reshape(space.shape)

    def allowed(self, mask: Any) -> list[Any]:
        """A flag for each numbered action, from an environment's action mask.

        The mask may have a 0 or 1 for each action. For a compound action it may instead have flags
        for each part, as a tuple, a dict or one joined array. An action is then allowed if all its
        parts are. For MultiDiscrete([2, 2]) both forms have four flags, so only a tuple or a
        dict of parts is accepted.
        """
        sizes = self._sizes
        if sizes and isinstance(mask, Mapping) and mask.keys() == self._parts.keys():
            mask = tuple(mask[key] for key in self._parts)
        may_be_ragged = sizes and isinstance(mask, tuple | list) and len(mask) > 0
        joined = np.concatenate(mask, axis=None) if may_be_ragged else np.asarray(mask)
        flags: list[Any] = joined.ravel().tolist()

        is_by_action = len(flags) == self.n
        is_by_part = len(sizes) > 1 and len(flags) == sum(sizes)
        is_binary = flags.count(0) + flags.count(1) == len(flags)
        if not is_binary or not (is_by_action or is_by_part):
            raise ValueError(f"action_mask must flag each action 0 or 1, not {_format_value(mask)}")
        if not is_by_part:
            return flags
        is_tuple_of_parts = isinstance(mask, tuple) and len(mask) == len(sizes)
        if is_by_action and not is_tuple_of_parts:
            raise ValueError("this action_mask may be by action or by part: give a tuple of parts")
        flags_by_part = np.split(flags, np.cumsum(sizes)[:-1])
        return [all(combination) for combination in product(*flags_by_part)]


def _list_subspaces(space: Any) -> Iterator[tuple[Any, Any]]:
    """The key and the space of each part of a compound space. Each cell of an array is a part."""
    if isinstance(space, spaces.Dict):
        yield from space.items()
    elif isinstance(space, spaces.Tuple):
        yield from enumerate(space)
    elif isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        box: Any = gym.vector.utils.batch_space(space, 1)  # all three become a Box, with bounds
        if box.dtype.kind not in "iub" or not box.is_bounded():
            raise ValueError(
                "a Box space is not finite: discretise it, with TransformAction or "
                "gym.wrappers.TransformObservation(env, lambda x: np.digitize(x, [-0.1, 0, 0.1]), "
                "gym.spaces.Box(0, 3, env.observation_space.shape, int))"
            )
        for index in np.ndindex(box.shape[1:]):
            low, high = int(box.low[0][index]), int(box.high[0][index])
            size = min(high - low + 1, 2**62)  # it must fit in an int64 to reach the size check
            yield index, spaces.Discrete(size, start=low)
    else:
        raise ValueError(f"{type(space).__name__} is not supported: give a space like Discrete")


# ---- Tables and arrays ---------------------------------------------------------------------------
#
# A finite problem can be written as a table in gymnasium's form, or as arrays in the forms that
# textbooks and MDP toolboxes use. Both are read into an `_Outcomes`, which is one checked list of
# everything that can happen. The simulator samples from that list, and the planner's `Model` is
# built from it.

# Probabilities are normalised if their sum is this near 1. Six sixths, each rounded to 0.17, sum to
# 1.02, and the extra 0.0001 allows for floating-point error.
_PROBABILITY_TOLERANCE = 0.0201
MAX_OUTCOMES = 50_000_000  # non-zero entries in the arrays P, which need about 4 GB to read
_IMPOSSIBLE_ACTION_HINT = "give an impossible action a row of zeros in P"


def mdp(
    P: Mapping[int, Any] | Sequence[Any] | Array,
    R: Sequence[Any] | Array | None = None,
    *,
    start: int | ArrayLike = 0,
    max_steps: int | None = None,
    action_axis: int | None = None,
) -> Env:
    """A gymnasium environment for any finite problem, from a table or from arrays.

    P            a table, where P[s][a] lists (probability, next_state, reward, terminated). Or an
                 array of probabilities, [A,S,S], [S,A,S] or [S,S,A]. Or A sparse matrices [S,S].
                 Of the two state axes, the first is the state and the second is the next state.
    R            the rewards, if P is not a table: [S,A], [S], or shaped like P
    start        the start state, or a distribution [S]
    max_steps    the episode limit; by default 1,000
    action_axis  which axis of P holds the actions. It is needed only if S equals A.

    Probabilities that sum to within 0.02 of 1 are normalised. An action is unavailable if it has no
    outcomes, only zero probabilities, or a reward of -inf. `reset` and `step` report the
    available actions in info["action_mask"].

    S * A may be at most 4 million, and arrays P may have 50 million non-zero entries.

    Arrays have no `terminated` flag, so two kinds of state end the episode. In an absorbing state,
    every action is a self-loop with zero reward. In an exit state, every row of P is zeros. An exit
    state has one terminal step, which gives its reward if R is [S,A] or [S].

    >>> solve(mdp([[[0, 1]], [[0, 1]]], [3, 0])).Q.tolist()
    [[3.0], [0.0]]
    """
    outcomes = _read_user_table(P) if R is None else _read_arrays(P, R, action_axis)
    if np.ndim(start) == 0:
        S = len(outcomes.available)
        start = np.arange(S) == _check_integer("start", start, 0, S - 1)
    entry_point: Any = partial(_TabularEnv, outcomes, start)
    spec = EnvSpec("FiniteProblem-v0", entry_point)
    return _make_env(spec, _DEFAULT_MAX_STEPS if max_steps is None else max_steps)


class _Outcomes(NamedTuple):
    """Every possible outcome of every available action, sorted by pair number, a * S + s.

    Each array but the first has one entry for each outcome.
    """

    available: Array  # [S,A]; a terminal state may have no available action
    pair: Array
    probability: Array
    next_state: Array
    reward: Array
    terminated: Array

    def find_masked_pairs(self) -> Array:
        """Like `~available`, but all false for a state with no actions, to keep its V finite."""
        has_actions = self.available.any(1, keepdims=True)
        is_masked: Array = ~self.available & has_actions
        return is_masked


def _read_user_table(P: Any) -> _Outcomes:
    """Read a table that has no spaces. Its largest keys give the numbers of states and actions."""
    states = _get_table_keys(P, "P")
    actions = [action for state in states for action in _get_table_keys(P[state], f"P[{state}]")]
    S, A = _check_shape(max(states, default=-1) + 1, max(actions, default=-1) + 1)
    state_numbering = Numbering(spaces.Discrete(S))
    action_numbering = Numbering(spaces.Discrete(A))
    return _read_table(P, state_numbering, action_numbering, _PROBABILITY_TOLERANCE)


def _get_table_keys(table: Any, name: str) -> list[int]:
    if not isinstance(table, Mapping | list | tuple):
        raise TypeError(f"{name} must be a dict or a list, or P an array given with R")
    keys = table if isinstance(table, Mapping) else range(len(table))
    return [_check_integer(f"each key of {name}", key, 0) for key in keys]


def _read_table(P: Any, states: Numbering, actions: Numbering, tolerance: float) -> _Outcomes:
    """Read a table in gymnasium's form, whose keys are the elements of two spaces."""
    all_states = map(states.element, range(states.n))
    all_actions = map(actions.element, range(actions.n))
    numbers = array.array("d")  # five for each outcome; far smaller than a list of lists
    for pair, (action, state) in enumerate(product(all_actions, all_states)):
        try:
            outcomes = P[state][action]
        except LookupError:
            outcomes = None
        if outcomes is None:  # the action is unavailable
            continue
        try:
            for probability, next_state, reward, terminated in outcomes:
                numbers.fromlist([pair, probability, states.number(next_state), reward, terminated])
        except (TypeError, ValueError) as error:
            form = "a list of (probability, next_state, reward, terminated), if there is no R"
            raise ValueError(f"state {state}, action {action} needs {form}: {error}") from None
    fields = np.reshape(numbers, (-1, 5)).T
    return _check_outcomes(states.n, actions.n, fields, tolerance)


def _read_arrays(P: Any, R: Any, action_axis: int | None) -> _Outcomes:
    """Read P and R, and determine which transitions terminate."""
    P, R, has_pair_rewards = _split_by_action(P, R, action_axis)
    A, S = len(P), P[0].shape[0]
    outcome_counts = sum(np.ravel((matrix != 0).sum(1)) for matrix in P)  # [S]
    _check_size("the number of non-zero entries in P", int(np.sum(outcome_counts)), MAX_OUTCOMES)
    is_exit = np.equal(outcome_counts, 0)
    (exits,) = is_exit.nonzero()

    def list_outcomes(a: int) -> list[Array]:
        """The pairs, probabilities, next states and rewards of one action, sorted by pair."""
        # Give each exit state one terminal self-loop, which carries its reward.
        exit_reward = R[a][exits, 0] if has_pair_rewards else np.zeros(len(exits))
        pieces = [[a * S + exits, np.ones(len(exits)), exits, exit_reward]]
        s, s2 = P[a].nonzero()
        if len(s):  # a sparse matrix cannot be indexed by empty arrays
            pieces.append([a * S + s, np.ravel(P[a][s, s2]), s2, np.ravel(R[a][s, s2])])
        fields = [np.concatenate(field) for field in zip(*pieces, strict=True)]
        order = fields[0].argsort(kind="stable")
        return [field[order] for field in fields]

    fields_by_action = map(list_outcomes, range(A))
    pair, probability, next_state, reward = map(np.concatenate, zip(*fields_by_action, strict=True))
    state = pair % S  # like the four above, this has one entry for each outcome

    # A state is absorbing if every available action is a zero-reward self-loop, and there is one.
    is_available = ~np.isin(pair, pair[reward == _UNAVAILABLE])
    moves_or_rewards = (next_state != state) | (reward != 0)
    is_absorbing = np.zeros(S, bool)
    is_absorbing[state[reward == 0]] = True
    is_absorbing[state[is_available & moves_or_rewards]] = False
    terminated = is_absorbing[next_state] | is_exit[state]
    fields = pair, probability, next_state, reward, terminated
    sum_hint = ": if P has the next state before the state, transpose those two axes"
    return _check_outcomes(S, A, fields, _PROBABILITY_TOLERANCE, sum_hint)


def _split_by_action(P: Any, R: Any, action_axis: int | None) -> tuple[Any, Any, bool]:
    """P and R as one matrix [S,S] for each action, and whether R was given as [S,A] or [S]."""
    P, R = _read_matrices("P", P), _read_matrices("R", R)
    if isinstance(P, list):
        shape = (len(P), *P[0].shape)
        axis = _find_action_axis(shape, action_axis, candidates=[0])
    else:
        shape = P.shape
        axis = _find_action_axis(shape, action_axis, candidates=[0, 1, 2])
        P = np.moveaxis(P, axis, 0)
    A, S = shape[axis], shape[axis - 1]  # another axis gives S; -1 wraps round to the last
    _check_shape(S, A)

    has_pair_rewards = isinstance(R, np.ndarray) and R.shape in ((S, A), (S,))
    if has_pair_rewards:  # repeat them for every next state, without copying
        R = np.broadcast_to(R.T[..., np.newaxis], (A, S, S))
    elif isinstance(R, np.ndarray) and R.shape == shape:
        R = np.moveaxis(R, axis, 0)
    for name, matrices in ("P", P), ("R", R):
        if not np.iterable(matrices) or [matrix.shape for matrix in matrices] != [(S, S)] * A:
            raise ValueError(f"{name} must have shape {shape}, though R may be {(S, A)} or {(S,)}")
    return P, R, has_pair_rewards


def _find_action_axis(shape: tuple[int, ...], given: int | None, candidates: list[int]) -> int:
    """The axis of P that holds the actions. The other two are states, so they must be equal."""
    if len(shape) == 3 and 0 not in shape:
        # Negative indices wrap round, so i - 1 and i - 2 are always the two other axes.
        axes = [i for i in candidates if shape[i - 1] == shape[i - 2] and given in (None, i)]
        if len(axes) == 1:
            return axes[0]
    raise ValueError(f"P is {shape}: give [A,S,S], [S,A,S] or [S,S,A], and action_axis if S = A")


def _read_matrices(name: str, given: Any) -> Any:
    """An array of floats, or else a list of matrices if any is sparse or is held as an object."""
    # SciPy is not a dependency, so its sparse matrices are recognised by their method `tocoo`.
    has_sparse = isinstance(given, list | tuple) and any(hasattr(x, "tocoo") for x in given)
    has_objects = isinstance(given, np.ndarray) and given.dtype == object
    try:
        if has_sparse or has_objects:
            return [
                x.tocoo().tocsr() if hasattr(x, "tocoo") else _to_float_array(name, x)
                for x in given
            ]
        return _to_float_array(name, given)
    except TypeError as error:
        raise TypeError(f"{error}: {_IMPOSSIBLE_ACTION_HINT}") from None


def _check_outcomes(
    S: int, A: int, fields: Iterable[Array], tolerance: float, sum_hint: str = ""
) -> _Outcomes:
    """Check and normalise outcomes. `fields` holds the last five arrays of `_Outcomes`.

    `sum_hint` ends the error message for probabilities that do not sum to 1.
    """
    pair, p, next_state, reward, terminated = fields
    is_possible = p != 0
    unavailable_pairs = pair[is_possible & (reward == _UNAVAILABLE)]
    is_kept = is_possible & ~np.isin(pair, unavailable_pairs)
    if not is_kept.all():  # the arrays may be large, so they are copied only if necessary
        pair, p, next_state, reward, terminated = (field[is_kept] for field in fields)
    pair, next_state = pair.astype(int, copy=False), next_state.astype(int, copy=False)
    reward = np.ascontiguousarray(reward, float)
    if len(pair) == 0:
        raise ValueError("P has no transitions for these states and actions")

    def reject_outcomes(is_invalid: Array, message: str, values: Array) -> None:
        """Raise an error for the first invalid outcome, with its value in the message's {}."""
        if is_invalid.any():
            first = is_invalid.argmax()
            action, state = divmod(pair[first], S)
            raise ValueError(f"state {state}, action {action}: {message.format(values[first])}")

    reject_outcomes(np.isnan(p), "{} is not a probability: " + _IMPOSSIBLE_ACTION_HINT, p)
    reject_outcomes(p < 0, "{} is not a probability", p)
    reject_outcomes(~np.isfinite(reward), "the reward is {}", reward)
    reject_outcomes((terminated != 0) & (terminated != 1), "terminated is {}", terminated)
    total_by_pair = np.bincount(pair, p, A * S)
    total = total_by_pair[pair]
    sum_message = "the probabilities sum to {:g}, not 1" + sum_hint
    reject_outcomes(abs(total - 1) > tolerance, sum_message, total)
    available = total_by_pair.reshape(A, S).T > 0
    has_actions: Any = available.any(1)
    has_no_action = ~has_actions[next_state] & (terminated == 0)
    reject_outcomes(
        has_no_action, "it leads to state {}, which has no available action", next_state
    )
    return _Outcomes(available, pair, p / total, next_state, reward, terminated == 1)


# ---- The simulator -------------------------------------------------------------------------------
#
# `_TabularEnv` samples transitions from an `_Outcomes`. It is the environment that `mdp` returns.
# It is also the simulator: a much faster substitute for FrozenLake, Taxi and CliffWalking. It uses
# random numbers exactly as they do, so a seed gives the same run on either. Each reset and each
# step takes one uniform draw, and picks the first outcome whose cumulative probability exceeds it.


class _TabularEnv(Env):
    """An environment that is defined by a list of outcomes and a start distribution [S]."""

    def __init__(self, outcomes: _Outcomes, start: ArrayLike) -> None:
        self.outcomes = outcomes
        self.available = outcomes.available
        self.max_abs_reward = float(max(outcomes.reward.max(), -outcomes.reward.min()))
        self.initial_state_distrib = _check_start(start, self.available.any(1))  # gymnasium's name
        self.start_thresholds = self.initial_state_distrib.cumsum()[:-1]
        self.observation_space, self.action_space = map(spaces.Discrete, self.available.shape)
        self.cache: dict[
            int, dict[int, Any]
        ] = {}  # the result of `cache_outcomes`, by state and action

    def make_sampler(self, draws: Iterator[float]) -> tuple[_ResetFunction, _StepFunction]:
        """The `reset` and `step` functions for `_run_episode`. Both consume `draws`."""
        start_thresholds = self.start_thresholds.data  # a memoryview is faster to search
        cache = self.cache

        def reset() -> int:
            return bisect_right(start_thresholds, next(draws))

        def step(state: int, action: int) -> Any:
            try:
                thresholds, results = cache[state][action]
            except KeyError:
                thresholds, results = self.cache_outcomes(state, action)
            return results[bisect_right(thresholds, next(draws))]

        return reset, step

    def cache_outcomes(self, state: int, action: int) -> tuple[list[float], list[Any]]:
        """A pair's cumulative probabilities, and the results that `step` chooses among."""
        action = _check_action(action, state, self.available[state])
        outcomes = self.outcomes
        pair = action * len(self.available) + state
        span = slice(*outcomes.pair.searchsorted([pair, pair + 1]))
        fields = outcomes.probability, outcomes.next_state, outcomes.reward, outcomes.terminated
        probabilities, next_states, rewards, terminated = (x[span].tolist() for x in fields)
        thresholds = list(accumulate(probabilities[:-1]))  # the last outcome takes what is left
        truncated = repeat(False)
        results = list(zip(next_states, rewards, terminated, truncated, strict=False))
        self.cache.setdefault(state, {})[action] = thresholds, results
        return thresholds, results

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        """gymnasium's `reset`."""
        super().reset(seed=seed)
        # `iter(function, None)` is an infinite stream of draws.
        reset, _ = self.make_sampler(iter(self.np_random.random, None))
        self.s = reset()
        return self.s, self.build_info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """gymnasium's `step`. Its checker tries unavailable actions, so those do nothing."""
        n_actions = self.available.shape[1]
        reward, terminated = 0.0, False
        if self.available[self.s, _check_integer("action", action, 0, n_actions - 1)]:
            _, step = self.make_sampler(iter(self.np_random.random, None))
            self.s, reward, terminated, _ = step(self.s, action)
        return self.s, reward, terminated, False, self.build_info()

    def build_info(self) -> dict[str, Any]:
        return {"action_mask": self.available[self.s].astype(np.int8)}


def _check_start(start: ArrayLike, has_actions: Any) -> Array:
    """The start distribution [S], normalised."""
    start = _to_float_array("start", start)
    sums_to_one = abs(start.sum() - 1) < _PROBABILITY_TOLERANCE
    if start.shape != has_actions.shape or not sums_to_one or start.min() < 0:
        raise ValueError(f"the start must be {len(has_actions)} probabilities that sum to 1")
    has_no_action = (start > 0) & ~has_actions
    if has_no_action.any():
        raise ValueError(f"the start, state {has_no_action.argmax()}, has no available action")
    normalised: Array = start / start.sum()
    return normalised


def _check_action(action: Any, state: int, available: Any) -> int:
    """The action as an int, if it is one of those flagged in `available` [A]."""
    if type(action) is int and 0 <= action < len(available) and available[action]:
        return action  # a fast path for the usual case
    if isinstance(action, bool):  # as an index into Q, it would pick a whole row
        raise ValueError(f"the action must be an integer, not {action}")
    index = _check_integer("the action", action, 0, len(available) - 1)
    if not available[index]:
        hint = "if this is a run's policy, use evaluate(env, run), which applies each mask"
        raise ValueError(f"action {index} is unavailable in state {state}: {hint}")
    return index


# ---- Any gymnasium environment -------------------------------------------------------------------
#
# Every public function wraps its environment in a `_EnvAdapter`, which inspects it once. The main
# question is whether the table P describes the environment completely. If it does, `solve` can read
# it. If, in addition, nothing needs to see the real steps, the simulator replaces it. Otherwise
# `_GymnasiumStepper` steps the environment itself.

_MAX_UNLIMITED_STEPS = 100_000  # with no time limit, a longer episode is assumed never to terminate
_MDP_CALL = "mdp(P, start=..., max_steps=...)"  # for error messages; P holds neither argument
_DEFAULT_WRAPPERS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
_RECORDING_WRAPPERS = (  # these change no transition, but they need to see the real steps
    gym.Wrapper,  # types are matched exactly, so this admits only the wrapper that does nothing
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)


class _EnvAdapter:
    """An environment, and what is known about it. Use it in a `with` block.

    base             the environment without its wrappers
    states           the `Numbering` of its observations; `actions` is that of its actions
    table_error      why its table P cannot be used and what to pass instead, or None
    can_simulate     whether the simulator would give the same transitions
    is_simulated     whether the simulator replaces it in training, which rendering prevents
    has_known_masks  whether every state's action mask can be read from the table
    step_limit       the most steps in an episode
    has_step_limit   false if `step_limit` is only a guard against non-termination

    `is_watched` says that a `watch` function will run, and might render the environment.
    """

    def __init__(
        self, env: EnvOrId, max_steps: int | None = None, is_watched: bool = False
    ) -> None:
        self.must_close = isinstance(env, str)  # a caller's own environment is left open
        if isinstance(env, str):
            env = _make_env(env, max_steps)
        if isinstance(env, gym.vector.VectorEnv):
            hint = "pass one environment or its id, and use train_many to train many seeds together"
            raise TypeError(f"env is a vector environment: {hint}")
        if not isinstance(env, gym.Env):
            hint = f"call a class, wrap a table in {_MDP_CALL}, or port old gym code to gymnasium"
            raise TypeError(
                f"env must be a gymnasium.Env or its id, not {_format_value(env)}: {hint}"
            )
        self.env = env
        self.states = Numbering(env.observation_space)
        self.actions = Numbering(env.action_space)
        self.shape = _check_shape(self.states.n, self.actions.n)

        layers = _list_layers(env)
        *outer_layers, base = layers
        self.base = base
        self.table_error = _find_table_error(layers)
        has_complete_P = self.table_error is None
        has_default_wrappers = all(type(layer) in _DEFAULT_WRAPPERS for layer in outer_layers)
        is_unmodified = _is_standard(type(base)) and has_default_wrappers
        is_rendered = base.render_mode == "human" or (is_watched and base.render_mode)
        self.can_simulate = has_complete_P and is_unmodified
        self.is_simulated = self.can_simulate and not is_rendered
        self.has_known_masks = self.is_simulated or (
            has_complete_P and isinstance(base, _TabularEnv)
        )

        step_limit = _find_time_limit(layers, max_steps)
        self.has_step_limit = step_limit is not None
        self.step_limit = step_limit or _MAX_UNLIMITED_STEPS

    def __enter__(self) -> "_EnvAdapter":
        return self

    def __exit__(self, *error: object) -> None:
        if self.must_close:
            self.env.close()

    @cached_property
    def outcomes(self) -> _Outcomes:
        """The contents of the table P."""
        if self.table_error:
            alternatives = "pass a Model filled by Model.add, or use train"
            raise ValueError(f"{self.table_error}, {alternatives}")
        base = self.base
        if isinstance(base, _TabularEnv):
            return base.outcomes
        # gymnasium's own sampler does not normalise, so its tables must already sum to 1.
        tolerance = 1e-6 if _extends_standard(base) else _PROBABILITY_TOLERANCE
        return _read_table(base.P, self.states, self.actions, tolerance)

    @cached_property
    def simulator(self) -> _TabularEnv:
        return _TabularEnv(self.outcomes, self.base.initial_state_distrib)

    def apply_known_masks(self, agent: Agent) -> None:
        """Give the agent every state's mask, if they can all be read from the table."""
        if not self.has_known_masks:
            return
        available = self.outcomes.available
        # Check only an `mdp`. gymnasium's tables offer every action, so they would fail the check
        # whenever a user had restricted the agent on purpose.
        if isinstance(self.base, _TabularEnv):
            nonterminal = np.flatnonzero(available.any(1))
            _check_not_masked(agent, nonterminal, available[nonterminal])
        for state in np.flatnonzero(self.outcomes.find_masked_pairs().any(1)).tolist():
            agent.restrict(state, available[state])

    def make_stepper(self, agent: Agent, seed: int) -> "_SimulatorStepper | _GymnasiumStepper":
        """The `reset` and `step` for `_run_episode`. The agent receives each action mask."""
        self.apply_known_masks(agent)
        if self.is_simulated:
            return _SimulatorStepper(self.simulator, seed)
        return _GymnasiumStepper(self, agent, seed)


class _SimulatorStepper:
    """Steps the simulator for one agent."""

    def __init__(self, simulator: _TabularEnv, seed: int) -> None:
        rng = np.random.default_rng(seed)  # the stream that `env.reset(seed=seed)` starts
        blocks = (rng.random(_RANDOM_BLOCK_SIZE).tolist() for _ in count())
        self.reset, self.step = simulator.make_sampler(chain.from_iterable(blocks))
        self.max_abs_reward = simulator.max_abs_reward


class _GymnasiumStepper:
    """Steps a real environment for one agent, with numbered states and actions."""

    def __init__(self, adapter: _EnvAdapter, agent: Agent, seed: int) -> None:
        self.adapter = adapter
        self.agent = agent
        self.seed: int | None = seed
        self.masks: dict[int, list[Any]] = {}  # by state
        self.max_abs_reward = 0.0  # among the steps so far
        self.all_actions = [True] * adapter.actions.n
        self.ignores_masks = isinstance(adapter.base, TaxiEnv)  # it masks useless but legal moves

    def reset(self) -> int:
        observation, info = self.adapter.env.reset(seed=self.seed)
        self.seed = None  # only the first reset is seeded
        state = self.adapter.states.number(observation)
        self.record_mask(state, info, truncated=False)
        return state

    def step(self, state: int, action: int) -> tuple[int, float, bool, bool]:
        adapter = self.adapter
        action = _check_action(action, state, self.masks.get(state, self.all_actions))
        env_action = adapter.actions.element(action)
        observation, reward, terminated, truncated, info = adapter.env.step(env_action)
        reward = _check_reward(reward)
        if abs(reward) > self.max_abs_reward:
            self.max_abs_reward = abs(reward)
        next_state = adapter.states.number(observation)
        if not terminated:
            self.record_mask(next_state, info, truncated)
        return next_state, reward, bool(terminated), truncated

    def record_mask(self, state: int, info: dict[str, Any], truncated: bool) -> None:
        """Pass a state's action mask on to the agent, the first time that it appears.

        No action follows a truncated step, so that step may omit the mask or leave it all zeros.
        """
        given = info.get("action_mask")
        if given is None or self.ignores_masks:
            if not truncated:
                self.agent._record_visit(state, has_mask=False)
            return
        mask = self.adapter.actions.allowed(given)
        if not any(mask):
            if truncated:
                return
            raise ValueError(f"action_mask is all zeros in state {state}")
        if state not in self.masks:
            _check_not_masked(self.agent, state, mask)
            self.agent.restrict(state, mask)
            self.agent._record_visit(state, has_mask=True)
            self.masks[state] = mask
        elif mask != self.masks[state]:
            cause = "changed, but it must depend only on the state"
            raise ValueError(f"the action_mask of state {state} {cause}")


def _check_not_masked(agent: Agent, states: Array | int, env_mask: ArrayLike) -> None:
    """Raise an error if the environment allows an action that the agent has already masked."""
    if np.greater(env_mask, agent.available[states]).any():
        raise ValueError(
            "the environment allows an action that is unavailable to this agent, whose masks come "
            "from another environment: make a new agent, with weights=np.nan_to_num(W, neginf=0)"
        )


def _make_env(id_or_spec: Any, max_steps: int | None, **options: Any) -> Env:
    """`gym.make`, without its warnings about versions, and with its errors as ValueError."""
    max_steps = None if max_steps is None else _check_integer("max_steps", max_steps, 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(latest versioned environment|is out of date)")
            return gym.make(id_or_spec, max_steps, **options)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"env {_format_value(id_or_spec)}: {str(error)[:200]}") from None


def _list_layers(env: Env) -> list[Any]:
    """The wrappers from the outside in, followed by the base environment."""
    return [env, *_list_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _is_standard(cls: type) -> bool:
    """Whether this very class is `mdp`'s or one of gymnasium's toy-text environments."""
    return cls is _TabularEnv or cls.__module__.startswith("gymnasium.envs.toy_text.")


def _extends_standard(base: Env) -> bool:
    """Whether an environment is of a standard class, or of a subclass of one."""
    return any(map(_is_standard, type(base).__mro__))


def _is_patched(layer: Any, method: str) -> bool:
    """Whether a method has been replaced on this one object."""
    return inspect.getattr_static(layer, method) is not inspect.getattr_static(type(layer), method)


def _is_original(layer: Any, method: str) -> bool:
    """Whether a method of an environment or a wrapper is as gymnasium or this file wrote it."""
    function = getattr(type(layer), method)
    # Unlike `__module__`, the function's globals are not copied by a decorator that wraps it.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    is_ours = function is getattr(_TabularEnv, method)
    return (is_ours or module.startswith("gymnasium.")) and not _is_patched(layer, method)


def _find_table_error(layers: list[Any]) -> str | None:
    """The message "reason: suggestion" if the table P is missing or incomplete, or else None."""
    base = layers[-1]
    if not isinstance(base, _TabularEnv) and not hasattr(base, "P"):
        name = type(base).__name__
        return f"{name} has no transition table P: if a wrapper has one, pass {_MDP_CALL}"
    if getattr(base, "fickle_passenger", False):  # an option of Taxi
        return "P leaves out fickle_passenger: turn that off"
    for wrapper in layers[:-1]:
        if type(wrapper) not in _DEFAULT_WRAPPERS + _RECORDING_WRAPPERS:
            name = type(wrapper).__name__
            return f"P leaves out the wrapper {name}: pass env.unwrapped to ignore it"
    for layer, method in product(layers, ("step", "reset")):
        if layer is base and not _extends_standard(base):
            is_changed = _is_patched(layer, method)  # a user's class is assumed to follow its P
        else:
            is_changed = not _is_original(layer, method)
        if is_changed:
            name = type(layer).__name__
            return f"P leaves out the changed {name}.{method}: pass {_MDP_CALL} to ignore it"
    return None


def _find_time_limit(layers: list[Any], max_steps: int | None) -> int | None:
    """The most steps in an episode, or None if the environment is left to end it."""
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, wrappers.TimeLimit)]
    if max_steps is not None:
        # For an environment given by id, `_make_env` has already set TimeLimit to `max_steps`.
        return _check_integer("max_steps", max_steps, 1, min(limits, default=math.inf))
    if limits:
        return int(min(limits))
    never_truncates = _extends_standard(layers[-1]) and all(_is_original(x, "step") for x in layers)
    return _DEFAULT_MAX_STEPS if never_truncates else None


# ==== Part 4. Models and planning ====
#
# A `Model` counts transitions, or holds an environment's true probabilities. `ModelBased` takes its
# targets from a model, `solve` computes a model's optimal values, and `Optimistic` explores by
# solving a model repeatedly.

from typing import Literal

__all__ += ["Model", "ModelBased", "solve", "Solution", "Optimistic"]

# ---- The transition tensor -----------------------------------------------------------------------
#
# A model-based agent counts the transitions that it sees. The counts estimate the transition tensor
# P[s,a,s'], the probability that action a in state s leads to s'. With P, every state-action pair
# gets its expected target at once, instead of one sampled target for one pair.


class _CooTensor:
    """A sparse tensor N[s,a,s'] in coordinate (COO) form: a list of its non-zero entries.

    Entry i adds `amount[i]` at the state-action pair `pair[i]` and the state `next_state[i]`.
    Throughout this file, the pair (s, a) is numbered a * S + s. That keeps each action's values
    together in memory, which makes a maximum over the actions fast.
    """

    def __init__(self, n_states: int, n_actions: int) -> None:
        self.n_states, self.n_actions = n_states, n_actions
        self.shape = n_states, n_actions, n_states
        self.pair = np.zeros(0, int)
        self.next_state = np.zeros(0, int)
        self.amount = np.zeros(0)
        self.n_entries = 0  # the three arrays may be longer, with zeros as room to grow

    @cached_property
    def entry_index(self) -> dict[tuple[int, int, int], int]:
        """The map (s, a, s') -> i. It is built on first use, since only counting needs it."""
        s, a, s2 = self.to_rows()[:, :3].astype(int).T.tolist()
        return dict(zip(zip(s, a, s2, strict=True), count()))

    def find_entry(self, s: int, a: int, s2: int) -> int:
        """The index of the entry for N[s,a,s']. If there is none, one is added with amount 0."""
        i = self.entry_index.get((s, a, s2))
        if i is None:
            i = self.n_entries
            if i == len(self.amount):
                arrays = self.pair, self.next_state, self.amount
                self.pair, self.next_state, self.amount = map(_extend_with_zeros, arrays)
            self.pair[i] = a * self.n_states + s
            self.next_state[i] = s2
            # In this order, an interrupt can leave an unused entry, but never a shared one.
            self.n_entries = i + 1
            self.entry_index[s, a, s2] = i
        return i

    def set_entries(self, outcomes: _Outcomes, amount: Array, is_included: Array) -> None:
        """Give an empty tensor one entry for each included outcome."""
        self.pair = outcomes.pair[is_included]
        self.next_state = outcomes.next_state[is_included]
        self.amount = amount[is_included]
        self.n_entries = len(self.amount)

    def to_rows(self) -> Array:
        """A row of floats (s, a, s', amount) for each entry."""
        action, state = np.divmod(self.pair, self.n_states)
        return np.column_stack([state, action, self.next_state, self.amount])[: self.n_entries]

    def set_rows(self, name: str, rows: Array) -> None:
        """Give an empty tensor the entries of `to_rows`. `name` is for error messages."""
        state, action, next_state = _check_indices(name, rows[:, :3], self.shape).T
        self.pair = action * self.n_states + state
        self.next_state = next_state.copy()
        self.amount = rows[:, 3].astype(float)
        self.n_entries = len(rows)
        if not np.isfinite(self.amount).all():
            raise ValueError(f"{name} must be finite")

    def __matmul__(self, V: Array) -> Array:
        """N @ V, [S,A]: the sum over s' of N[s,a,s'] V[s']."""
        products = self.amount * V[self.next_state]
        sum_by_pair = np.bincount(self.pair, products, self.n_actions * self.n_states)
        return sum_by_pair.reshape(self.n_actions, self.n_states).T

    def to_dense(self) -> Array:
        """N as an ordinary array [S,A,S]."""
        N = np.zeros(self.shape)
        action, state = np.divmod(self.pair, self.n_states)
        np.add.at(N, (state, action, self.next_state), self.amount)
        return N


class Model:
    """The transition tensor, learned by counting transitions.

    P[s,a,s'] is the probability of a transition, and R[s,a,s'] is its mean reward. C is the part of
    P that continues the episode, so it leaves out the transitions that terminate.

    `visits` [S,A] counts the visits to each state-action pair, and `rewards` [S,A] sums their
    rewards. An unavailable action has a reward of -inf. A model from `from_env` is stored the same
    way: each pair has one visit, which is split among its outcomes by their probabilities.

    >>> model = Model(2, 1)
    >>> model.add(0, 0, 0.0, 0, False)
    >>> model.add(0, 0, 1.0, 1, True)
    >>> model.target(np.zeros((2, 1)), gamma=0.5, sweeps=2).tolist()
    [[0.625], [0.0]]
    """

    def __init__(self, n_states: int, n_actions: int) -> None:
        self.n_states, self.n_actions = S, A = self._shape = _check_shape(n_states, n_actions)
        self.visits: Array = np.zeros((S, A), order="F")  # stored in the order of pair numbers
        self.rewards: Array = np.zeros((S, A), order="F")
        self._nonterminal_counts = _CooTensor(S, A)
        self._terminal_counts = _CooTensor(S, A)
        self._reward_sums = _CooTensor(S, A)  # by next state, which only `tensor` needs

    @staticmethod
    def from_env(env: EnvOrId) -> "Model":
        """The true model of an environment, read from its table `env.unwrapped.P`."""
        with _EnvAdapter(env) as adapter:
            return Model._from_outcomes(adapter.outcomes)

    @staticmethod
    def _from_outcomes(outcomes: _Outcomes) -> "Model":
        """The true model, in which each available pair has one visit."""
        S, A = outcomes.available.shape
        _, pair, probability, _, reward, terminated = outcomes
        weighted_reward = probability * reward
        model = Model(S, A)
        model.visits[:] = outcomes.available
        model.rewards[:] = np.bincount(pair, weighted_reward, A * S).reshape(A, S).T
        model.rewards[outcomes.find_masked_pairs()] = _UNAVAILABLE
        model._nonterminal_counts.set_entries(outcomes, probability, ~terminated)
        model._terminal_counts.set_entries(outcomes, probability, terminated)
        model._reward_sums.set_entries(outcomes, weighted_reward, weighted_reward != 0)
        return model

    def add(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        """Count one transition. Its action must be available."""
        s, a, r, s2 = _check_transition(self._shape, state, action, reward, next_state, terminated)
        if self.rewards.item(s, a) == _UNAVAILABLE:
            raise _make_unavailable_error(s, a)
        counts = self._terminal_counts if terminated else self._nonterminal_counts
        count_index = counts.find_entry(s, a, s2)
        if r != 0:
            reward_index = self._reward_sums.find_entry(s, a, s2)
            # No call follows, so Ctrl-C cannot leave the transition partly counted.
            self._reward_sums.amount[reward_index] += r
            self.rewards[s, a] += r
        counts.amount[count_index] += 1.0
        self.visits[s, a] += 1.0

    def _mask_actions(self, states: int | slice, available: Array) -> None:
        """Mark the unavailable actions of these states, by giving them a reward of -inf."""
        self.rewards[states] = _apply_mask(self.rewards[states], available)

    def target(self, Q: ArrayLike, gamma: float = 0.99, sweeps: int = 1) -> Array:
        """The expected target of every pair: T = (P * R).sum(-1) + gamma C @ Q.max(-1), [S,A].

        It is 0 for an unvisited pair, whose rows of P and C are zeros. With more than one sweep, T
        is fed back in as Q, which is value iteration.
        """
        gamma = _check_float("gamma", gamma, 0, 1)
        T = _check_array_shape("Q", Q, self._shape)
        T = np.asarray(T, float, order="F")  # this order makes the maximum of each row fast
        visits = np.maximum(self.visits, 1.0)  # an unvisited pair gives 0 / 1
        for _ in range(_check_integer("sweeps", sweeps, 1)):
            totals = _compute_bellman_backup(
                self.rewards, self._nonterminal_counts, T.max(1), gamma
            )
            T = totals / visits
        return T

    def _build_visited_targets(self, Q: Array, gamma: float, sweeps: int) -> Array:
        """Like `target`, except that an unvisited pair keeps its value in Q in every sweep."""
        T = build_tensor_target(Q, self._nonterminal_counts, self.rewards, self.visits, gamma)
        for _ in range(sweeps - 1):
            T[Q == _UNAVAILABLE] = _UNAVAILABLE  # their targets were set to 0
            T = build_tensor_target(T, self._nonterminal_counts, self.rewards, self.visits, gamma)
        return T

    def tensor(self) -> tuple[Array, Array, Array]:
        """P, R and C as arrays, each [S,A,S].

        They give every pair's expected target. Feeding that back in as Q is value iteration, which
        converges because each round multiplies the largest error by at most gamma.

        >>> P, R, C = Model.from_env("FrozenLake-v1").tensor()
        >>> Q = np.zeros((16, 4))
        >>> for _ in range(1000):
        ...     Q = (P * R).sum(-1) + 0.99 * C @ Q.max(-1)
        >>> np.allclose(Q, solve("FrozenLake-v1").Q)
        True
        """
        _check_size(
            "the element count of tensor()", 3 * self.visits.size * self.n_states, MAX_NUMBERS
        )
        nonterminal_counts = self._nonterminal_counts.to_dense()
        counts = nonterminal_counts + self._terminal_counts.to_dense()
        visits = np.maximum(self.visits, 1.0)[..., np.newaxis]
        P = counts / visits
        R = self._reward_sums.to_dense() / np.where(counts > 0, counts, 1)
        C = nonterminal_counts / visits
        return P, R, C

    def value(self, policy: ArrayLike, gamma: float = 0.99) -> Array:
        """The state values V [S] of a policy, given as actions [S] or as probabilities [S,A]."""
        return _compute_policy_value(self, policy, gamma)

    def _export_arrays(self) -> _Checkpoint:
        return {
            "visits": self.visits,
            "rewards": self.rewards,
            "nonterminal_counts": self._nonterminal_counts.to_rows(),
            "terminal_counts": self._terminal_counts.to_rows(),
            "reward_sums": self._reward_sums.to_rows(),
        }

    @staticmethod
    def _from_arrays(arrays: _Checkpoint) -> "Model":
        """The inverse of `_export_arrays`."""
        S, A = arrays["available"].shape
        model = Model(S, A)
        model.visits[:] = _check_matrix("visits", arrays["visits"], S, A)
        model.rewards[:] = _check_matrix("rewards", arrays["rewards"], S, A, masks=True)
        model._nonterminal_counts.set_rows("nonterminal_counts", arrays["nonterminal_counts"])
        model._terminal_counts.set_rows("terminal_counts", arrays["terminal_counts"])
        model._reward_sums.set_rows("reward_sums", arrays["reward_sums"])
        return model


class ModelBased(Network):
    """Count each transition in `model`, then take a gradient step on every pair toward its target.

    sweeps    the number of Bellman backups in each target; by default 1
    target    your own function target(model, Q) -> [S,A], to use instead of `Model.target`

    A pair that has never been visited has no target, so it contributes no gradient. With your own
    `target`, every available pair has the target that you give it.

    The other settings are `Network`'s, with two differences. The scale k that sets `lr` is the
    largest eigenvalue of X^T X, because all the rows move the weights at once. And W starts at
    zero, so that the actions tie, and are chosen at random, until a reward is found.
    """

    _max_step_size = 0.5

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        sweeps: int | None = None,
        target: Callable[[Model, Array], ArrayLike] | None = None,
        **settings: Any,
    ) -> None:
        sweeps = _resolve_setting(type(self), "sweeps", sweeps, 1)
        target = _resolve_setting(type(self), "target", target, None)
        self.model = Model(n_states, n_actions)
        self.sweeps = _check_integer("sweeps", sweeps, 1)
        self.target = target
        if target is not None and (not callable(target) or sweeps != 1):
            raise ValueError("target must be a function, target(model, Q), given without sweeps")
        super().__init__(n_states, n_actions, **settings)

    def _compute_feature_scale(self, X: Array) -> float:
        largest_singular_value = np.linalg.norm(X, 2)
        return float(largest_singular_value**2)

    def _make_initial_weights(self) -> Array:
        return np.zeros((self.n_features, self.n_actions))

    def _set_weights(self, weights: ArrayLike) -> None:
        super()._set_weights(weights)
        self._W = np.asfortranarray(self._W)  # the memory layout of the model's targets

    def _apply_masks(self, states: int | slice) -> None:
        self.model._mask_actions(states, self.available[states])

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        self.model.add(state, action, reward, next_state, terminated)
        X, W, Q = self.features, self.W, self.Q
        if self.target is None:
            T = self.model._build_visited_targets(Q, self.gamma, self.sweeps)
        else:
            T = _check_array_shape(
                "the result of target", self.target(self.model, Q.copy()), Q.shape
            )
        if self._has_masks:  # the target of an unavailable action is its prediction: no error
            T = np.where(self.available, T, predict(X, W))
        W -= self.lr * gradient(X, W, T)

    def _export_arrays(self) -> _Checkpoint:
        return super()._export_arrays() | self.model._export_arrays()

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        self.model = Model._from_arrays(arrays)
        super()._import_arrays(arrays)  # which applies the masks to the new model


# ---- Planning ------------------------------------------------------------------------------------
#
# `solve` finds the optimal values of a `Model` by dynamic programming. It converts the model to an
# `_MDP`, and `_solve_mdp` then has two stages. The first is value iteration, by default accelerated
# by cheap sweeps of the current policy (modified policy iteration). If that is slow to converge,
# policy iteration takes over, and can evaluate each policy exactly by solving a linear system.
#
# A sweep is one Bellman backup of every state. Accuracy is relative to each state's own value, so
# that the tiny values far from a goal still rank their actions correctly. Constants that only trade
# one kind of work for another were set by timing, and do not affect that accuracy.

_ACCURACY = 1e-6  # the relative error allowed in each value
_RELATIVE_TOLERANCE = 1e-13  # about 500 times a float's precision; anything less may be rounding
_NEARLY_ONE = 1 - 1e-9  # approximates gamma = 1, and leaves 7 of a float's 16 digits in 1 - gamma
_MAX_SOLVER_SIZE = 4000**2  # states times block size; `_make_solver` then needs up to 700 MB
_SWEEPS_PER_IMPROVEMENT = 12  # full sweeps of value iteration between updates of the policy
_SWEEP_OVERHEAD = 4500  # a sweep's fixed cost in NumPy calls, as a number of matrix entries


class Solution(NamedTuple):
    """The result of `solve`.

    Q          [S,A] the optimal action values
    policy     [S] the optimal actions, which equal Q.argmax(1). Where actions tie, as waiting can
               with making progress, the policy's action has its value raised by one rounding unit.
    residuals  the largest change in any state's value, for each iteration
    """

    Q: Array
    policy: Array
    residuals: Array


def solve(
    env_or_model: "EnvOrId | Model",
    gamma: float = 0.99,
    *,
    method: Literal["value", "policy"] | None = None,
) -> Solution:
    """The optimal Q and policy of an environment or a `Model`, by dynamic programming.

    `method` is "value" for value iteration, "policy" for policy iteration, or by default a faster
    mixture. Policy iteration also finishes any value iteration that is too slow to converge.

    The policy is optimal for the discounted return with no time limit, which is not the score. On a
    large map, a gamma nearer 1 can score higher, but gamma = 1 may take any number of steps.

    It reads only an environment's table `env.unwrapped.P`, so leave unavailable actions out of it.
    It raises ValueError if a wrapper or a changed `step` is known to make `P` incomplete.

    With a learned model it is pessimistic. An action that was never tried is assumed to repeat the
    lowest known reward forever (at gamma = 1, for max(1000, S) steps), and Q shows that value. If
    no known reward is negative, the action's value is 0. A state that the model never saw, or saw
    only at the end of an episode, has Q of 0 and an arbitrary policy. To act on the result, pass Q
    to `make_run`.

    It cannot find a goal so distant that gamma ** steps is below 1e-308. That is 300 steps at gamma
    0.1, or 70,000 at 0.99.

    It raises ValueError if values grow without bound. With `gamma` above 0.9999, it also does so if
    they converge slowly and the problem is too large to solve exactly. An exact solution is always
    possible for 4,000 states. It is possible for 16 million / d states if no transition changes a
    state's number by more than d, where d is at least 32 and less than half the number of states.

    >>> round(float(solve("FrozenLake-v1").Q[0].max()), 6)
    0.542026
    """
    gamma = _check_float("gamma", gamma, 0, 1)
    if method not in (None, "value", "policy"):
        raise ValueError(f'method must be "value", "policy" or None, not {_format_value(method)}')
    model = env_or_model if isinstance(env_or_model, Model) else Model.from_env(env_or_model)
    return _solve_model(model, gamma, method, is_tried=model.visits > 0)


def _solve_model(model: Model, gamma: float, method: str | None, is_tried: Array) -> Solution:
    """`solve`, using only the counts of the pairs that are flagged in `is_tried` [S,A]."""
    problem = _make_mdp(model, gamma, is_tried)
    # Ties keep the starting policy, so it prefers tried actions (2) to untried ones (1) and to
    # unavailable ones (0).
    preference = np.isfinite(problem.reward) * (1 + is_tried)
    residuals: list[float] = []
    with np.errstate(under="ignore", over="raise"):
        Q, policy = _solve_mdp(problem, preference.argmax(1), method, residuals)
        # Flat values are too close to rank the actions, so solve again for each of their rewards.
        smallest_size = abs(Q.max(1))
        for step_reward in _find_flat_step_rewards(problem, Q, policy):
            termination_probability = _compute_termination_probability(model, is_tried)
            shifted = _shift_values(problem, termination_probability, step_reward)
            shifted_Q, shifted_policy = _solve_mdp(shifted, policy, method, [])
            # Of all the values for a state, the one nearest to 0 has kept the most digits.
            size = abs(shifted_Q.max(1))
            policy = np.where(size < smallest_size, shifted_policy, policy)
            smallest_size = np.minimum(size, smallest_size)
        Q[_find_unused_states(model)[:, np.newaxis] & np.isfinite(Q)] = 0.0
        _align_argmax_with_policy(Q, policy)
    return Solution(np.ascontiguousarray(Q), policy, np.array(residuals))


def _compute_policy_value(model: Model, policy: ArrayLike, gamma: float) -> Array:
    """`Model.value`. With one action in each state, the optimal values are the policy's values."""
    policy = _check_policy(
        policy, np.isfinite(model.rewards), needs_action=_find_successor_states(model)
    )
    if policy.ndim > 2:
        raise ValueError("policy must be one policy, not a stack")
    gamma = _check_float("gamma", gamma, 0, 1)
    process = _make_mdp(model, gamma, model.visits > 0).apply_policy(policy)
    only_action = np.zeros(model.n_states, int)
    with np.errstate(under="ignore", over="raise"):
        Q, _ = _solve_mdp(process, only_action, None, [])
    return np.where(_find_unused_states(model), 0.0, Q[:, 0])


def _find_successor_states(model: Model) -> Array:
    """Flags [S] for the states that some non-terminal transition leads to."""
    counts = model._nonterminal_counts
    return np.bincount(counts.next_state, counts.amount, model.n_states) > 0


def _find_unused_states(model: Model) -> Array:
    """Flags [S] for the states that the model never acts in nor continues to. They are worth 0."""
    is_unused: Array = ~_find_successor_states(model) & ~model.visits.any(1)
    return is_unused


# -- The MDP, laid out for fast sweeps


class _EllTensor(NamedTuple):
    """A sparse tensor C[s,a,s'] in ELL form, which is three times faster to sweep than COO form.

    The entries are stored in columns of one height K, padded with zeros. A state-action pair has
    one column, or several consecutive ones if it has more than K entries.
    """

    n_states: int
    n_columns: Array  # [pairs], how many columns each pair has
    pair: Array  # [columns], the pair that each column belongs to
    next_state: Array  # [K,columns]
    probability: Array  # [K,columns]

    def __matmul__(self, V: Array) -> Array:
        """C @ V, [S,A]: the sum over s' of C[s,a,s'] V[s']."""
        next_values = V.take(self.next_state, mode="wrap")  # "wrap" skips a slow bounds check
        sums: Array = np.einsum("kc,kc->c", self.probability, next_values)  # of each column
        if self.has_split_pairs():
            sums = np.bincount(self.pair, sums)
        return sums.reshape(-1, self.n_states).T

    def has_split_pairs(self) -> bool:
        """Whether any pair has more than one column."""
        return len(self.pair) > len(self.n_columns)

    def find_columns(self, pairs: Array) -> tuple[Array, Array | slice]:
        """All the columns of these pairs, and for each column, the index of its pair in `pairs`."""
        if not self.has_split_pairs():
            return pairs, slice(None)
        counts = self.n_columns[pairs]
        pair_index = np.arange(len(pairs)).repeat(counts)
        # Convert each position in the result to its column number in the tensor.
        end_in_tensor = self.n_columns.cumsum()[pairs]
        end_in_result = counts.cumsum()
        shift = (end_in_tensor - end_in_result)[pair_index]
        return np.arange(len(pair_index)) + shift, pair_index


def _convert_to_ell(N: _CooTensor, scale: Array) -> _EllTensor:
    """The tensor N[s,a,s'] * scale[s,a] in ELL form."""
    order = N.pair[: N.n_entries].argsort(kind="stable")
    pair = N.pair[order]
    n_entries = np.bincount(pair, minlength=scale.size)  # of each pair
    # The height is capped, so that one pair with many entries does not pad all the others.
    max_height = 2 * len(pair) // scale.size
    height = max(1, min(n_entries.max(), max_height))
    n_columns = np.maximum(1, (n_entries + height - 1) // height)  # the division is rounded up

    # Lay the entries out in order, with each pair's padding after its entries.
    padding = height * n_columns - n_entries
    earlier_padding = padding.cumsum() - padding
    position = np.arange(len(pair)) + earlier_padding[pair]
    column, slot = np.divmod(position, height)
    next_state = np.zeros((height, n_columns.sum()), int)
    next_state[slot, column] = N.next_state[order]
    probability = np.zeros(next_state.shape)
    probability[slot, column] = N.amount[order] * scale.T.take(pair)
    pair_of_column = np.arange(scale.size).repeat(n_columns)
    return _EllTensor(N.n_states, n_columns, pair_of_column, next_state, probability)


class _MDP(NamedTuple):
    """A Markov decision process. With one action in each state, it is a Markov reward process."""

    reward: Array  # [S,A], the mean reward, or -inf if the action is unavailable
    C: _EllTensor  # the probabilities of the non-terminal transitions
    gamma: float

    def compute_backup(self, V: Array) -> Array:
        """The action values [S,A] that the state values V imply."""
        return _compute_bellman_backup(self.reward, self.C, V, self.gamma)

    def apply_policy(self, policy: Array) -> "_MDP":
        """The Markov reward process of a policy, given as actions [S] or probabilities [S,A].

        A stack of policies [N,S,A] gives one process of N * S states: a copy of the MDP for each.
        """
        S = len(self.reward)
        # These have one entry for each action that a policy may choose in a state.
        stacked_state, action, action_probability = _list_choices(policy)
        state = stacked_state % S
        pair = action * S + state
        pair_reward = np.nan_to_num(self.reward.T.take(pair))  # so that 0 * -inf is not NaN
        reward = np.bincount(stacked_state, action_probability * pair_reward)

        column, choice = self.C.find_columns(pair)  # `choice` indexes the arrays above, by column
        start_of_copy = stacked_state - state
        next_state = self.C.next_state.take(column, axis=1) + start_of_copy[choice]
        probability = self.C.probability.take(column, axis=1) * action_probability[choice]
        new_pair = stacked_state[choice]  # with one action, a pair's number is its state's
        C = _EllTensor(len(reward), np.bincount(new_pair), new_pair, next_state, probability)
        return _MDP(reward[:, np.newaxis], C, self.gamma)

    def has_rewarding_self_loop(self) -> bool:
        """Whether some action has a positive reward, and always continues in the same state."""
        C = self.C
        is_self_loop = C.next_state == C.pair % len(self.reward)
        probability = np.bincount(C.pair, (C.probability * is_self_loop).sum(0))  # by pair
        is_certain = probability > 1 - _RELATIVE_TOLERANCE
        return bool(self.reward.T.ravel()[is_certain].max(initial=0) > 0)

    def compute_block_size(self) -> int:
        """The states in a block of `_make_solver`: no transition may skip over a whole block."""
        S = len(self.reward)
        distance = abs(self.C.next_state - self.C.pair % S)  # between the two states' numbers
        # Blocks of fewer than 32 states would spend their time in Python's loop.
        longest = distance.max(initial=32, where=self.C.probability > 0)
        return int(longest) if 2 * longest < S else S

    def estimate_policy_sweep_cost(self) -> float:
        """The time of one sweep under a fixed policy, as a number of matrix entries."""
        n_actions: int = self.reward.shape[1]
        return _SWEEP_OVERHEAD + self.C.probability.size / n_actions

    def compute_sweep_budget(self) -> float:
        """How many sweeps of a policy to try, before solving for its values or else giving up."""
        S, block = len(self.reward), self.compute_block_size()
        if S * block <= _MAX_SOLVER_SIZE:
            # Sweep for as long as the solver would take. Its cost formula was fitted to timings.
            return S * block * (block + 400) / (17 * self.estimate_policy_sweep_cost())
        # Allow for values to cross the states twice, plus a fixed number of sweeps.
        # Then allow for gamma^n to fall below rounding error, at e^-40. Above gamma = 0.9999 that
        # would take over 400,000 sweeps, and a prompt error is more useful.
        discount_sweeps = 40 / (1 - self.gamma) if self.gamma <= 0.9999 else 0
        return 2 * S + 30_000 + discount_sweeps


def _list_choices(policy: Array) -> tuple[Array, Array, Array]:
    """The state, action and probability of each choice that a policy, or a stack, can make."""
    if policy.ndim == 1:
        return np.arange(len(policy)), policy, np.ones(len(policy))
    probabilities = policy.reshape(-1, policy.shape[-1])
    is_listed = probabilities > 0
    is_listed[:, 0] |= ~is_listed.any(1)  # a state with no action is listed with probability 0
    state, action = is_listed.nonzero()
    return state, action, probabilities[state, action]


def _compute_horizon(gamma: float, n_states: int) -> float:
    """Roughly how many rewards add up to one value. At gamma = 1, it is a long episode's length."""
    return 1 / (1 - gamma) if gamma < 1 else max(_DEFAULT_MAX_STEPS, n_states)


def _make_mdp(model: Model, gamma: float, is_tried: Array) -> _MDP:
    """The MDP that a model estimates. An untried pair terminates with a pessimistic return."""
    visits = np.maximum(model.visits, 1)
    reward = model.rewards / visits
    is_available = np.isfinite(reward)
    worst_reward = reward.min(initial=0, where=is_available)
    reward[is_available & ~is_tried] = worst_reward * _compute_horizon(gamma, model.n_states)
    C = _convert_to_ell(model._nonterminal_counts, scale=is_tried / visits)
    return _MDP(reward, C, gamma)


# -- Value iteration and policy iteration


def _solve_mdp(
    problem: _MDP, policy: Array, method: str | None, residuals: list[float]
) -> tuple[Array, Array]:
    """The optimal Q and policy, starting from `policy`. Each iteration appends to `residuals`."""
    if problem.gamma == 1:
        if problem.has_rewarding_self_loop():  # sweeps would take very long to show this
            raise ValueError("values grow without bound, at gamma=1: use a lower gamma")
        # With no discount the Bellman equation has many solutions, because a zero-reward cycle can
        # hold any value. The right one is the limit as gamma nears 1, so start from just below it.
        Q, policy = _solve_mdp(problem._replace(gamma=_NEARLY_ONE), policy, method, residuals)
        return _run_policy_iteration(problem, policy, Q.max(1), residuals)
    zeros = np.zeros(len(policy))
    if method == "policy":
        return _run_policy_iteration(problem, policy, zeros, residuals)
    converged_Q, policy = _run_value_iteration(
        problem, policy, residuals, is_modified=method is None
    )
    if converged_Q is not None:
        return converged_Q, policy
    # S sweeps can cross the whole problem.
    look_ahead = min(problem.compute_sweep_budget(), len(policy))
    return _run_policy_iteration(problem, policy, zeros, residuals, look_ahead)


def _has_converged(V: Array, change: Array, gamma: float) -> bool:
    """Whether the size of a sweep's change shows that each value is accurate enough.

    The remaining error is about change / (1 - gamma). That is held to a tenth of `_ACCURACY`.
    """
    tolerance = max(_ACCURACY / 10 * (1 - gamma), _RELATIVE_TOLERANCE)
    return not np.count_nonzero(change > tolerance * abs(V))


def _improve_policy(policy: Array, Q: Array, tolerance: float = _RELATIVE_TOLERANCE) -> Array:
    """The greedy policy for Q, which keeps the old action unless another is strictly better.

    At gamma = 1, standing still ties with moving toward the goal, and must not replace it.
    """
    best = Q.max(1)
    pair = policy * len(Q) + np.arange(len(Q))
    current = Q.T.take(pair)
    (improvable,) = (best - current > tolerance * abs(best)).nonzero()
    improved = policy.copy()
    improved[improvable] = Q[improvable].argmax(1)
    return improved


def _run_sweeps(problem: _MDP, V: Array, max_sweeps: float) -> tuple[Array, bool]:
    """V after at most `max_sweeps` sweeps, and whether it has converged."""
    for i in range(int(max_sweeps)):
        previous_V = V
        Q = problem.compute_backup(V)
        V = Q.max(1) if Q.shape[1] > 1 else Q[:, 0]
        is_check_due = i % 8 == 1  # early once, and then seldom: it costs as much as a sweep
        if is_check_due and _has_converged(V, abs(V - previous_V), problem.gamma):
            return V, True
    return V, False


def _run_value_iteration(
    problem: _MDP, policy: Array, residuals: list[float], is_modified: bool
) -> tuple[Array | None, Array]:
    """Q and its greedy policy, by sweeps from zero. Q is None if they are slow to converge."""
    S = len(policy)
    # Policy iteration would need two evaluations at least.
    budget = 2 * problem.compute_sweep_budget()
    # The budget limits the full sweeps and each run of policy sweeps separately. 2 S more
    # full sweeps let values cross all the states twice. method="value" gets 20,000 more instead, so
    # that its residuals show the whole convergence.
    max_sweeps = budget + (2 * S if is_modified else 20_000)
    accelerator = _Accelerator(problem, budget)
    V = previous_V = np.zeros(S)
    Q = problem.reward
    while len(residuals) < max_sweeps:
        for _ in range(_SWEEPS_PER_IMPROVEMENT):
            previous_V = V
            Q = problem.compute_backup(V)
            V = Q.max(1)
            change = abs(V - previous_V)
            residuals.append(change.max())
            if _has_converged(V, change, problem.gamma):
                return Q, _improve_policy(policy, Q)
        previous_policy = policy
        policy = _improve_policy(policy, Q)

        # This test matters at gamma = `_NEARLY_ONE`. Early sweeps can see a gain but not yet the
        # larger loss after it. A zero-reward cycle then keeps that false value, which shrinks only
        # by the fraction 1 - gamma in each sweep. So switch to policy iteration.
        is_tiny = residuals[-1] < 10 * (1 - _NEARLY_ONE) * abs(V).max()
        has_stalled = residuals[-1] > 0.999999 * residuals[-_SWEEPS_PER_IMPROVEMENT]
        if is_tiny and has_stalled:
            break
        if is_modified:
            is_stable = np.array_equal(policy, previous_policy)
            V = accelerator.accelerate(V, V - previous_V, policy, is_stable)
            if accelerator.exceeds_budget():
                break
    return None, policy


class _Accelerator:
    """The extra work that turns value iteration into modified policy iteration.

    After each round of full sweeps, it runs `sweep_count` cheaper sweeps under the current policy.
    By default they take as long as the round did. The count doubles while the policy is stable.
    """

    def __init__(self, problem: _MDP, budget: float) -> None:
        self.problem = problem
        is_available = np.isfinite(problem.reward)
        self.has_costs = problem.reward.min(initial=0, where=is_available) < 0
        continuation = problem.C @ np.ones(len(problem.reward))  # P(not terminated), by pair
        self.never_terminates = (
            continuation.min(initial=1, where=is_available) > 1 - _RELATIVE_TOLERANCE
        )
        # A full sweep also takes a maximum and tests for convergence, which doubles its fixed cost.
        full_sweep_cost = 2 * _SWEEP_OVERHEAD + problem.C.probability.size
        self.default_sweep_count = (
            _SWEEPS_PER_IMPROVEMENT * full_sweep_cost / problem.estimate_policy_sweep_cost()
        )
        self.max_sweep_count = budget + self.default_sweep_count
        self.sweep_count = 0.0  # of the latest run of policy sweeps

    def exceeds_budget(self) -> bool:
        return self.sweep_count > self.max_sweep_count

    def accelerate(self, V: Array, change: Array, policy: Array, is_stable: bool) -> Array:
        """Values nearer the optimum than V, given the signed change of the last full sweep."""
        gamma = self.problem.gamma
        if self.never_terminates:
            # A change that all states share will recur in every later sweep, times gamma each time.
            shared_change = np.clip(0, change.min(), change.max())  # 0 if the signs differ
            V = V + shared_change * gamma / (1 - gamma)

        if is_stable:
            self.sweep_count = max(2 * self.sweep_count, self.default_sweep_count)
        elif self.has_costs:  # sweeps of a suboptimal policy would underestimate the values
            self.sweep_count = 0.0
        else:
            self.sweep_count = self.default_sweep_count
        if self.sweep_count == 0 or self.exceeds_budget():
            return V
        policy_V, _ = _run_sweeps(self.problem.apply_policy(policy), V, self.sweep_count)
        # The policy may be suboptimal, so it may lower only the values that were already falling.
        return np.where(change < 0, policy_V, np.maximum(policy_V, V))


def _run_policy_iteration(
    problem: _MDP, policy: Array, V: Array, residuals: list[float], look_ahead: float = 0
) -> tuple[Array, Array]:
    """Q and its policy: evaluate a policy, improve it, and repeat while that raises some value.

    Each improvement first runs `look_ahead` sweeps of value iteration. With `look_ahead=0`, values
    propagate only one state per evaluation.
    """
    is_discounted = problem.gamma < 1
    # With no discount to shrink them, rounding errors build up over a long episode.
    tolerance = _RELATIVE_TOLERANCE if is_discounted else 100 * _RELATIVE_TOLERANCE
    V = _evaluate_process(problem.apply_policy(policy), V)
    while True:
        Q = problem.compute_backup(V)
        residuals.append(abs(Q.max(1) - V).max())
        if np.array_equal(_improve_policy(policy, Q, tolerance), policy):
            return Q, policy
        estimated_V, _ = _run_sweeps(problem, V, look_ahead)
        new_policy = _improve_policy(policy, problem.compute_backup(estimated_V), tolerance)
        process = problem.apply_policy(new_policy)
        if is_discounted:
            # A zero-reward cycle is worth 0, but would be very slow to rise to that from below. So
            # start from at least 0 in every state that might be in one. An overestimate costs time.
            has_zero_reward = process.reward[:, 0] == 0
            estimated_V = np.where(has_zero_reward, np.maximum(estimated_V, 0), estimated_V)
        new_V = _evaluate_process(process, estimated_V)

        # Accept a new action only where the value clearly rose. Rounding alone can favour an action
        # that closes a zero-reward cycle, and the policy would then never collect its value.
        has_gained = new_V - V > 10 * tolerance * abs(V)
        if not (has_gained & (new_policy != policy)).any():
            return Q, policy
        policy = np.where(has_gained, new_policy, policy)
        V = np.where(has_gained, new_V, V)


def _evaluate_process(process: _MDP, estimated_V: Array) -> Array:
    """The values of a Markov reward process: by sweeps from an estimate, or by a linear solver."""
    V, has_converged = _run_sweeps(process, estimated_V, process.compute_sweep_budget())
    if has_converged:
        return V
    suggestion = "use a lower gamma"
    if len(V) * process.compute_block_size() > _MAX_SOLVER_SIZE:
        suggestion += (
            ", or give neighbouring states nearby numbers so that they can be solved exactly"
        )
    else:
        # Iterative refinement: solve for the remaining Bellman error, for as long as that shrinks
        # it by 5%. This removes rounding error, and the solver's own slight discount at gamma = 1.
        solve_system = _make_solver(process)
        V = np.zeros(len(V))
        error = process.reward[:, 0]
        previous_size = math.inf
        while (size := abs(error).max()) < 0.95 * previous_size:
            V += solve_system(error)
            error = process.compute_backup(V)[:, 0] - V
            previous_size = size
        if size <= _RELATIVE_TOLERANCE * abs(V).max():
            return V
    cause = "grow without bound, or converge" if process.gamma >= _NEARLY_ONE else "converge"
    raise ValueError(f"values {cause} too slowly, at gamma={process.gamma:.8g}: {suggestion}")


def _make_solver(process: _MDP) -> Callable[[Array], Array]:
    """A function that takes rewards r [S], and solves V = r + gamma C V.

    The states are cut into blocks, and transitions reach only the neighbouring blocks. So the
    matrix is block tridiagonal, and Gaussian elimination can go one block at a time (the Thomas
    algorithm). gamma is kept below 1, or a cycle that never ends would make the matrix singular.
    """
    S, size = len(process.reward), process.compute_block_size()
    n_blocks = math.ceil(S / size)
    C = process.C
    slot, column = C.probability.nonzero()
    from_block, from_index = np.divmod(C.pair[column], size)
    to_block, to_index = np.divmod(C.next_state[slot, column], size)
    discounted = min(process.gamma, _NEARLY_ONE) * C.probability[slot, column]
    diagonals = np.zeros((3, n_blocks, size, size))
    np.add.at(diagonals, (to_block - from_block + 1, from_block, from_index, to_index), discounted)
    lower, middle, upper = diagonals  # gamma C to the previous block, within one, and to the next

    # To save memory, elimination works in place. Each middle block becomes its inverse, and each
    # upper block is multiplied by that inverse, ready for the back substitution.
    inverse = middle
    for k in range(n_blocks):
        if k > 0:  # eliminate block k - 1, by adding the paths through it to block k
            upper[k - 1] = inverse[k - 1] @ upper[k - 1]
            middle[k] += lower[k] @ upper[k - 1]
        # Each row of probabilities sums to at most 1, so the transpose is diagonally dominant by
        # columns. Inverting it swaps no rows, and tiny values keep their digits.
        inverse[k] = np.linalg.inv(np.identity(size) - middle[k].T).T

    def solve_system(rewards: Array) -> Array:
        V = np.zeros((n_blocks, size))
        V.flat[:S] = rewards
        for k in range(n_blocks):  # forward substitution; lower[0] is all zeros
            V[k] = inverse[k] @ (V[k] + lower[k] @ V[k - 1])
        for k in reversed(range(n_blocks - 1)):  # back substitution
            V[k] += upper[k] @ V[k + 1]
        return V.ravel()[:S]

    return solve_system


# -- Flat values
#
# If every step has reward c, values far from the goal all round to c / (1 - gamma). We call those
# states flat: their actions tie, so the greedy policy is arbitrary. `_solve_model` then solves a
# shifted copy of the problem, in which the flat values are near 0. Those keep their precision down
# to 1e-308.


def _find_flat_step_rewards(problem: _MDP, Q: Array, policy: Array) -> list[float]:
    """The distinct step rewards c of the regions of flat states that have an exit."""
    reward = problem.reward[np.arange(len(policy)), policy]
    is_flat = abs((1 - problem.gamma) * Q.max(1) - reward) < _ACCURACY * abs(reward)
    if problem.gamma == 0 or not is_flat.any():  # at gamma = 0, the rewards alone rank the actions
        return []
    exit_probability = 1 - problem.C @ is_flat.astype(float)
    is_exit_action = (exit_probability > _RELATIVE_TOLERANCE) & np.isfinite(problem.reward)
    has_exit = is_exit_action.any(1)

    # Group the flat states by reward. Mean rewards that differ only by rounding are one group.
    (states,) = is_flat.nonzero()
    states = states[reward[states].argsort()]
    is_new_reward = ~np.isclose(reward[states[1:]], reward[states[:-1]], rtol=1e-10, atol=0)
    groups = np.split(states, np.flatnonzero(is_new_reward) + 1)
    # A group of one is not a region. It is usually a state whose best action is a self-loop.
    regions = [group for group in groups if len(group) > 1 and has_exit[group].any()]
    return [float(np.median(reward[region])) for region in regions]


def _shift_values(problem: _MDP, termination_probability: Array, c: float) -> _MDP:
    """The problem with c / (1 - gamma) taken off every value. Its best policy is the same.

    Every reward is lower by c. A terminal step also subtracts the discounted c of all later steps.
    """
    gamma = problem.gamma
    reward = problem.reward - c - termination_probability * gamma * c / (1 - gamma)
    is_rounding_error = abs(reward) < _RELATIVE_TOLERANCE * abs(problem.reward)
    return problem._replace(reward=np.where(is_rounding_error, 0.0, reward))


def _compute_termination_probability(model: Model, is_tried: Array) -> Array:
    """The probability [S,A] that each pair terminates, in the MDP of `_make_mdp`."""
    terminal_visits = model._terminal_counts @ np.ones(model.n_states)
    return np.where(is_tried, terminal_visits / np.maximum(model.visits, 1), 1.0)


def _align_argmax_with_policy(Q: Array, policy: Array) -> None:
    """Edit Q so that `Q.argmax(1)` gives `policy`, whose actions must be best or very nearly so.

    Where argmax would pick another action, the policy's is raised to the next float above it.
    """
    (tied,) = (Q.argmax(1) != policy).nonzero()
    Q[tied, policy[tied]] = np.nextafter(Q[tied].max(1), math.inf)


# ---- The optimistic agent ------------------------------------------------------------------------
#
# Of the built-in agents, this one needs the fewest episodes. It explores by optimism in the face of
# uncertainty, as R-max does: it plans in a model where rarely tried actions look better than the
# evidence shows, and acts greedily on that plan. The constants in its formulas were chosen by
# trials on lakes, corridors and bandits.

_REPLAN_INTERVAL = 250  # steps; within a long episode, the policy may be in a cycle


class Optimistic(Agent):
    """Count transitions in `model`, and act greedily on an optimistic solution of that model.

    seed      fixes how it breaks ties; by default 0
    gamma     the discount factor; by default 0.99

    Every pair gets n pseudo-visits, which are fictitious visits that end with a high return b:

        T[s,a] = (the sum over real visits of (r + gamma V[s']) + n b) / (visits + n)
        n = ln(2 + visits) + 2 max(0, min_visits - visits)
        b = r_max + bonus / (1 + visits)

    n keeps growing, so an action whose first samples were low is tried again. `min_visits` is the
    square root of the state's visits, phased in over 1,500 episodes, which finds rare rewards.
    `r_max` is an upper estimate of the return. `bonus` exceeds the cost of reaching an untried
    action. Both are scaled to the rewards seen so far, so there is nothing to tune.

    It keeps exploring, so its own actions can cost much more than those of its policy. To serve
    that policy, read `agent.Q.argmax(1)` once, since each read of Q solves the model.

    Q and W hold no optimism: they are `solve`'s answer for the real counts. At gamma = 1 the counts
    may show no exit from a cycle with non-zero reward. They are then solved with a slight discount.
    """

    _default_epsilon = 0.0

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        *,
        seed: int | None = None,
        gamma: float | None = None,
        **unknown: Any,
    ) -> None:
        _reject_unknown_settings(type(self), Optimistic, unknown)
        self.model = Model(n_states, n_actions)
        self._optimistic_Q = np.zeros_like(self.model.visits)
        self._optimistic_V = np.zeros(n_states)
        super().__init__(n_states, n_actions, seed=seed, gamma=gamma)
        self._visits_for_replan = np.zeros_like(self.model.visits)  # some pair must exceed these
        self._steps_until_replan = _REPLAN_INTERVAL
        self._max_abs_reward = 0.0
        self._max_abs_step_reward = 0.0  # a step reward is that of a non-terminal transition
        self._max_step_reward = 0.0

    @property
    def W(self) -> Array:
        """The solution of the real counts. It is read-only, and each read solves the model."""
        is_tried = self.model.visits > 0
        if self.gamma == 1:
            is_tried[self._find_self_loop_states()] = False
        try:
            Q = _solve_model(self.model, self.gamma, None, is_tried).Q
        except ValueError:  # the values are unbounded, as no exit from some cycle has been observed
            gamma = 1 - 1 / self._compute_planning_horizon()
            Q = _solve_model(self.model, gamma, None, is_tried).Q
        return _make_read_only(Q)

    @W.setter
    def W(self, weights: Array) -> None:
        raise ValueError("optimistic computes W from its model: call learn to add transitions")

    def _find_self_loop_states(self) -> Array:
        """Flags [S] for the states with a non-zero reward whose only transitions are self-loops.

        With no discount they would have infinite values. That is probably sampling error,
        so `W` treats them as untried.
        """
        model, counts = self.model, self.model._nonterminal_counts
        is_self_loop = counts.pair % self.n_states == counts.next_state
        n_self_loops = np.bincount(counts.next_state, counts.amount * is_self_loop, self.n_states)
        has_reward = (model.visits > 0) & (model.rewards != 0)
        is_self_loop_state: Array = has_reward.any(1) & (n_self_loops == model.visits.sum(1))
        return is_self_loop_state

    def values(self, state: int) -> Array:
        """The optimistic values that the agent acts on. Unlike other agents', they are not Q's."""
        row: Array = self._optimistic_Q[state].copy()
        return row

    def _apply_masks(self, states: int | slice) -> None:
        available = self.available[states]
        self.model._mask_actions(states, available)
        self._optimistic_Q[states] = _apply_mask(self._optimistic_Q[states], available)

    def learn(
        self, state: int, action: int, reward: float, next_state: int, terminated: bool
    ) -> None:
        self.model.add(state, action, reward, next_state, terminated)
        if reward != 0:
            reward = _check_reward(reward)  # as a float, whatever its type was
            self._max_abs_reward = max(self._max_abs_reward, abs(reward))
            if not terminated:
                self._max_abs_step_reward = max(self._max_abs_step_reward, abs(reward))
                self._max_step_reward = max(self._max_step_reward, reward)
        self._steps_until_replan -= 1
        if self._steps_until_replan == 0:
            self._replan()

    def end_episode(self) -> None:
        super().end_episode()
        self._replan()

    def _compute_planning_horizon(self) -> float:
        """The horizon, capped at a long episode. With no discount, a plan could loop forever."""
        return min(_compute_horizon(self.gamma, self.n_states), _compute_horizon(1, self.n_states))

    def _estimate_r_max(self, horizon: float) -> float:
        """An upper estimate of the return, from terminating the episode or from continuing it."""
        # Even a large penalty suggests that rewards of that size exist. Before any, assume 1.
        reward_scale = self._max_abs_reward or 1.0
        # Grow from 1 toward 2, so that optimism keeps up with the growing weight of real visits.
        growth = 1 + self.episode / (self.episode + 400)
        terminal_estimate = reward_scale * growth
        is_visited = self.model.visits.any(1)
        continuing_estimate = self._optimistic_V[is_visited].max() + self._max_step_reward
        # The optimistic values depend on r_max in turn, so a cap keeps the two from climbing.
        # The cap is 0 unless some non-terminal step has had a positive reward.
        cap = 2 * self._max_step_reward * horizon
        return float(max(terminal_estimate, min(continuing_estimate, cap)))

    def _compute_pseudo_visits(self) -> Array:
        """The n of the class docstring, [S,A]."""
        visits = self.model.visits
        phase_in = min(1, self.episode / 1500) ** 2
        min_visits = np.sqrt(visits.sum(1, keepdims=True)) * phase_in
        n: Array = np.log(2 + visits) + 2 * np.maximum(0, min_visits - visits)
        return n

    def _replan(self) -> None:
        """Run value iteration on the optimistic model, if some pair has had 10% more visits."""
        self._steps_until_replan = _REPLAN_INTERVAL
        visits = self.model.visits
        if not np.count_nonzero(visits > self._visits_for_replan):
            return
        self._visits_for_replan = 1.1 * visits

        horizon = self._compute_planning_horizon()
        gamma = min(self.gamma, 1 - 1 / horizon)
        r_max = self._estimate_r_max(horizon)
        bonus = 2 * self._max_abs_step_reward * horizon  # twice the cost of any path
        b = r_max + bonus / (1 + visits)
        n = self._compute_pseudo_visits()
        reward_sums = self.model.rewards + n * b
        counts = self.model._nonterminal_counts
        total_visits = visits + n

        change = math.inf
        while change > 1e-3 * r_max:  # an approximate solution is enough for exploration
            previous_V = self._optimistic_V
            totals = _compute_bellman_backup(reward_sums, counts, previous_V, gamma)
            self._optimistic_Q = totals / total_visits
            self._optimistic_V = self._optimistic_Q.max(1)
            change = abs(self._optimistic_V - previous_V).max()

    def _export_arrays(self) -> _Checkpoint:
        plan = {
            "weights": self._optimistic_Q,
            "optimistic_V": self._optimistic_V,
            "visits_for_replan": self._visits_for_replan,
            "steps_until_replan": self._steps_until_replan,
            "max_abs_reward": self._max_abs_reward,
            "max_abs_step_reward": self._max_abs_step_reward,
            "max_step_reward": self._max_step_reward,
        }
        return super()._export_arrays() | self.model._export_arrays() | plan

    def _import_arrays(self, arrays: _Checkpoint) -> None:
        def read_number(key: str) -> float:
            return _check_float(key, arrays[key], 0)

        S, A = self._shape
        self.model = Model._from_arrays(arrays)
        self._optimistic_Q = _check_weights(self, arrays["weights"])
        self._optimistic_V = _check_array_shape("optimistic_V", arrays["optimistic_V"], (S,))
        visits_for_replan = _check_matrix("visits_for_replan", arrays["visits_for_replan"], S, A)
        self._visits_for_replan = visits_for_replan
        self._steps_until_replan = int(read_number("steps_until_replan"))
        self._max_abs_reward = read_number("max_abs_reward")
        self._max_abs_step_reward = read_number("max_abs_step_reward")
        self._max_step_reward = read_number("max_step_reward")
        super()._import_arrays(arrays)  # which applies the masks to the new model and plan

    def _has_diverged(self) -> bool:
        return False  # Q is solved from the counts, and reading it would be slow


# ---- Helpers and validation ----------------------------------------------------------------------

MAX_NUMBERS = 200_000_000  # in one result: 1.6 GB


def _extend_with_zeros(column: Array) -> Array:
    """A copy that is a quarter longer."""
    return np.append(column, np.zeros(8 + len(column) // 4, column.dtype))


def _check_policy(value: Any, available: Array, needs_action: Any) -> Array:
    """A policy as probabilities [S,A], or a stack of them [N,S,A]. It may be given as actions.

    Each state that is flagged in `needs_action` [S] must have an action. The others may have none.
    """
    if isinstance(value, Agent):
        raise TypeError("policy cannot be an agent: pass the run, or agent.Q.argmax(1)")
    S, A = available.shape
    error = ValueError(
        f"policy must be {S} integers below {A}, or probabilities {(S, A)} whose rows sum to "
        "1: pass .policy, or Q.argmax(-1)"
    )
    given = np.asarray(value.policy if isinstance(value, Solution) else value)
    policy = _to_float_array("policy", given)
    has_action_shape = given.ndim in (1, 2) and given.shape[-1] == S
    has_probability_shape = given.ndim in (2, 3) and given.shape[-2:] == (S, A)
    is_integer = given.dtype.kind in "iu"  # a square array of integers is a stack of actions
    if has_action_shape and (is_integer or not has_probability_shape):
        policy = policy[..., np.newaxis] == np.arange(A)
    elif not has_probability_shape:
        raise error

    totals = policy.sum(-1)
    is_valid = np.isclose(totals, 1) | ((totals == 0) & ~needs_action)
    if policy.size == 0 or policy.min() < 0 or not is_valid.all():
        raise error
    unavailable_choices = np.argwhere((policy > 0) & ~available)
    if len(unavailable_choices):
        *_, state, action = unavailable_choices[0]
        _check_action(action, state, available[state])
    normalised: Array = policy / np.where(totals > 0, totals, 1)[..., np.newaxis]
    return normalised


# ==== Part 5. Experiments ====
#
# `train` runs an agent in an environment, and `make_run` takes the arrays of your own loop instead.
# `evaluate` scores the result, and `compute_curve` shows its progress. `train_many` and
# `train_configs` repeat training over many seeds and settings.

import sys
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from gymnasium.vector.utils import CloudpickleWrapper

__all__ += [
    "METHODS", "train", "Run", "DivergenceError", "make_run", "evaluate", "Score", "ceiling",
    "compute_curve", "train_many", "train_configs",
]  # fmt: skip

_Key = TypeVar("_Key")  # the name of a configuration

# ---- Training ------------------------------------------------------------------------------------
#
# `train` makes an agent, connects it to the environment, and calls `_run_episode` once for each
# episode. It then checks what was learned, and returns copies of it in a `Run`.

METHODS: dict[str, type[Agent]] = {
    "table": Table,
    "single": Single,
    "batch": Batch,
    "sarsa": Sarsa,
    "double": Double,
    "model": ModelBased,
    "optimistic": Optimistic,
}


@dataclass(frozen=True, eq=False)
class Run:
    """The result of training. With many seeds, each array has an extra first axis for them.

    Q          [S,A] the action values, which are -inf where an action is unavailable
    W          [F,A] the weights, which `np.save` exports and `weights=` takes. With one-hot inputs
               they equal Q, so they record the unavailable actions too.
    policy     [S] the greedy actions, under only those masks that training saw. With masks,
               prefer `run.act(observation, mask)`.
    returns    [episodes] the total reward of each episode in this call
    lengths    [episodes] the number of steps in each
    simulated  whether `train` replaces this environment with the simulator
    agent      the trained agent, or None if the run did not come from `train`. Pass it to `train`
               to continue, or call its `save_checkpoint` to continue in another process.
    snapshots  [K,S,A] Q before training and after every `snapshot_interval` episodes of this call.
               By default K is 0. `compute_curve` and `plot` turn them into curves.
    """

    Q: Array
    W: Array
    policy: Array
    returns: Array
    lengths: Array
    simulated: bool
    agent: Agent | Any  # not `| None`, which would make type checkers reject `run.agent.Q`
    snapshots: Array
    _snapshot_interval: int | None
    _gamma: float | None  # it is known if there are snapshots
    _numberings: tuple[Numbering, Numbering]  # of the states and of the actions
    _needs_mask: Array  # [S], see `_find_states_needing_masks`

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The best allowed action for an observation, in the environment's own spaces.

        If the environment has masks, pass info["action_mask"]. Without it, this raises ValueError
        in a state whose mask training never saw. After loading weights, it detects masks only
        if `reset` gave one or the weights contain -inf.

        A result of `train_many` gives a list of actions. To watch a run act, call `env.render()`
        after each step of a loop like this, with an environment that has a `render_mode`.

        >>> env = lake("SFG", slippery=False)
        >>> run = train(env, "optimistic", episodes=10)
        >>> observation, info = env.reset()
        >>> terminated = truncated = False
        >>> while not (terminated or truncated):
        ...     observation, reward, terminated, truncated, info = env.step(run.act(observation))
        >>> observation
        2
        """
        states, actions = self._numberings
        state = states.number(observation)
        _check_finite_run(self.Q[..., state, :])
        if action_mask is not None:
            chosen = _select_best_available(self.Q[..., state, :], actions.allowed(action_mask))
        elif self._needs_mask[..., state].any():
            unseen = f"training never saw the mask of {_format_value(observation)}"
            raise ValueError(f"{unseen}: pass action_mask")
        else:
            chosen = self.policy[..., state]
        has_many_seeds = self.Q.ndim == 3
        if has_many_seeds:
            return [actions.element(action) for action in chosen]
        return actions.element(int(chosen))

    def __repr__(self) -> str:
        reward = f"mean return {self.returns.mean():.3g}" if self.returns.any() else "no reward"
        return f"Run({self.returns.shape[-1]} episodes, {reward}, Q {self.Q.shape})"


class DivergenceError(FloatingPointError):
    """Training diverged: Q overflowed, or grew far beyond any return that the rewards could give.

    From `train`, `run` has the returns and snapshots of the episodes that ended, and the last Q,
    which may not be finite. `compute_curve` and `plot` draw it as far as its numbers are finite. It
    has no agent, so the error can be pickled. From `train_many` and `train_configs`, `run` is None.
    """

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run: Run | Any = run  # as for `Run.agent`, `| None` would reject `error.run.Q`


def _check_finite_run(Q: Array) -> None:
    if not _is_finite_table(Q):
        raise ValueError("the run diverged, so its Q is not finite: use one of its snapshots")


def _select_best_available(Q: Array, is_allowed: ArrayLike) -> Any:
    """The argmax of Q's last axis, among the allowed actions. The mask overrules any -inf in Q."""
    if not np.any(is_allowed, -1).all():
        raise ValueError("action_mask is all zeros")
    finite_Q = np.nan_to_num(Q)  # -inf becomes the lowest finite number
    return _apply_mask(finite_Q, is_allowed).argmax(-1)


def train(
    env: EnvOrId = "FrozenLake-v1",
    method: str | type[Agent] | Agent = "single",
    *,
    episodes: int = 2000,
    seed: int | None = None,
    snapshot_interval: int | None = None,
    watch: Watch | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Train an agent in an environment, and return a `Run`.

    env        a gymnasium environment or its id. `Numbering` lists the spaces that it may have.
    method     a name in `METHODS`, or an `Agent` subclass. Or an agent, to continue training it.
    seed       by default 0, or the agent's own. A different seed reseeds an agent that is passed.
    watch      called as watch(agent, transition) just before each transition is learned
    max_steps  the episode limit. If `env` is an object, exceeding its own limit is an error.
    progress   whether to show a progress line on stderr
    settings   keywords for the method's class, such as gamma, epsilon and lr. For the default
               method they are listed by help(Single), help(Network) and help(Agent).

    With `snapshot_interval=n`, the run keeps a copy of Q from before training and after every n
    episodes, for `compute_curve` and `plot`. That does not change the run.

    For speed, an `mdp`, a lake, Taxi or CliffWalking is simulated: transitions are sampled from its
    table P, and it is not stepped. A seed gives the same run either way. It is really stepped if it
    has an extra wrapper, is subclassed or patched, or is Taxi with `fickle_passenger=True`. It is
    also stepped with `render_mode="human"`, or with any render mode together with `watch`.

    An environment may mask actions with info["action_mask"], in `reset` and `step`. The mask
    must depend only on the state, and `Numbering.allowed` lists its forms. Taxi's is ignored.

    With the same seed, a short run is the start of a longer one. An agent that you pass keeps what
    it has learned even if training is interrupted.

    A toy-text environment with no time limit stops at 1,000 steps. Any other runs to its own end,
    and an episode of 100,000 steps is an error. Divergence of a table or a network raises
    `DivergenceError`, which holds the run so far, even if it builds up over many calls.

    >>> train(lake("SFG", slippery=False), "optimistic", episodes=10).act(0)
    2
    """
    episodes = _check_integer("episodes", episodes, 0, MAX_EPISODES)
    snapshot_interval = _check_snapshot_interval(snapshot_interval)
    with _EnvAdapter(env, max_steps, is_watched=watch is not None) as adapter:
        if not isinstance(method, Agent):
            agent = _make_agent(adapter, method, settings, seed)
        elif settings:
            raise TypeError(f"an agent keeps its own settings: remove {', '.join(settings)}")
        else:
            agent = method
            _prepare_agent(agent, adapter.shape, seed)
        if snapshot_interval is not None:
            element_count = _count_elements(agent, episodes, snapshot_interval)
            _check_size("the element count at this snapshot_interval", element_count, MAX_NUMBERS)
        progress_counter = _Progress(episodes, progress)
        result = _train_agent(adapter, agent, episodes, snapshot_interval, watch, progress_counter)
    return _assemble_run(adapter, agent, result, agent.gamma, snapshot_interval)


class _Result(NamedTuple):
    """The arrays that a `Run` is made from."""

    Q: Array
    W: Array
    returns: Array
    lengths: Array
    snapshots: Array
    needs_mask: Array


def _assemble_run(
    adapter: _EnvAdapter,
    agent: Agent | None,
    result: _Result,
    gamma: float | None,
    snapshot_interval: int | None,
) -> Run:
    return Run(
        Q=result.Q,
        W=result.W,
        policy=result.Q.argmax(-1),
        returns=result.returns,
        lengths=result.lengths,
        simulated=adapter.is_simulated,
        agent=agent,
        snapshots=result.snapshots,
        _snapshot_interval=snapshot_interval,
        _gamma=gamma,
        _numberings=(adapter.states, adapter.actions),
        _needs_mask=result.needs_mask,
    )


def _list_snapshot_episodes(episodes: int, snapshot_interval: int | None) -> range:
    """The number of finished episodes at each snapshot."""
    return range(0) if snapshot_interval is None else range(0, episodes + 1, snapshot_interval)


def _count_elements(agent: Agent, episodes: int, snapshot_interval: int | None) -> int:
    """The numbers in the result of one run. Q is counted twice, to cover the small arrays."""
    table_count = 2 + len(_list_snapshot_episodes(episodes, snapshot_interval))
    return table_count * agent.available.size + agent._W.size + 2 * episodes


def _get_method_name(cls: type[Agent]) -> str:
    """The name that `train` knows an agent's class by, or else the class's own name."""
    names = {method: name for name, method in METHODS.items()}
    return names.get(cls, cls.__name__)


def _make_agent(
    adapter: _EnvAdapter, method: Any, settings: dict[str, Any], seed: int | None
) -> Agent:
    """A new agent of the given method. For a named method, a setting of None means its default."""
    if isinstance(method, str) and method in METHODS:
        settings = {name: value for name, value in settings.items() if value is not None}
        method = METHODS[method]
    if not (isinstance(method, type) and issubclass(method, Agent)):
        choices = f"an Agent subclass or one of {', '.join(METHODS)} (or in train, run.agent)"
        raise ValueError(f"method must be {choices}, not {_format_value(method)}")
    agent = method(*adapter.shape, seed=_resolve_setting(method, "seed", seed, 0), **settings)
    _prepare_agent(agent, adapter.shape, seed)
    _check_settings_applied(agent, settings)
    return agent


def _prepare_agent(agent: Agent, shape: tuple[int, int], seed: int | None) -> None:
    """Check an agent, and give it the requested seed, which a subclass may not have passed on."""
    if not hasattr(agent, "available"):
        raise TypeError(f"{type(agent).__name__} must call super().__init__")
    if agent.available.shape != shape:
        raise ValueError(f"the agent's shape is {agent.available.shape}, not {shape}")
    if seed is not None and seed != agent.seed:
        agent.reseed(seed)


class _Progress:
    """A count of finished episodes, which can be shown on one line of stderr."""

    def __init__(self, total: int = 0, is_shown: bool = False) -> None:
        self.total = total
        self.is_shown = _check_bool("progress", is_shown)
        self.done = 0
        self.next_print_time = 0.0

    def add(self, episodes: int) -> None:
        self.done += episodes
        is_finished = self.done == self.total
        if self.is_shown and (is_finished or time.monotonic() >= self.next_print_time):
            self.next_print_time = time.monotonic() + 0.1  # seconds
            end = "\n" if is_finished else "\r"
            print(f"episode {self.done:,} of {self.total:,}", end=end, file=sys.stderr, flush=True)


class _History:
    """The returns, lengths and snapshots of one call, filled up to `episode_count` episodes."""

    def __init__(
        self, episodes: int, snapshot_interval: int | None, shape: tuple[int, int]
    ) -> None:
        self.episode_count = 0
        self.returns = np.zeros(episodes)
        self.lengths = np.zeros(episodes, int)
        self.snapshot_interval = snapshot_interval
        self.snapshot_episodes = _list_snapshot_episodes(episodes, snapshot_interval)
        self.snapshots = np.zeros((len(self.snapshot_episodes), *shape))

    def add_episode(self, total_reward: float, length: int) -> None:
        self.returns[self.episode_count] = total_reward
        self.lengths[self.episode_count] = length
        self.episode_count += 1

    def take_snapshot_if_due(self, agent: Agent) -> None:
        if self.episode_count in self.snapshot_episodes:
            index = self.snapshot_episodes.index(self.episode_count)
            self.snapshots[index] = _copy_values(agent)

    def build_result(self, adapter: _EnvAdapter, agent: Agent) -> _Result:
        """The episodes that have ended, and copies of what the agent has learned."""
        Q = _copy_values(agent)
        W = Q if agent.features is None else agent.W
        returns, lengths = self.returns[: self.episode_count], self.lengths[: self.episode_count]
        snapshot_count = len(_list_snapshot_episodes(self.episode_count, self.snapshot_interval))
        needs_mask = _find_states_needing_masks(adapter, agent)
        return _Result(Q, W.copy(), returns, lengths, self.snapshots[:snapshot_count], needs_mask)


def _copy_values(agent: Agent) -> Array:
    """The agent's masked Q. A value that overflowed to -inf becomes NaN, so it is not a mask."""
    Q = agent.Q
    return _apply_mask(np.where(np.isneginf(Q), math.nan, Q), agent.available)


def _train_agent(
    adapter: _EnvAdapter,
    agent: Agent,
    episodes: int,
    snapshot_interval: int | None,
    watch: Watch | None,
    progress: _Progress,
) -> _Result:
    """Run the episodes, check what the agent has learned, and copy it."""
    is_first_call = agent.episode == 0
    expects_change = is_first_call and episodes > 0 and _get_step_size(agent) != 0
    history = _History(episodes, snapshot_interval, adapter.shape)
    with np.errstate(all="ignore"):  # values that overflow are reported as divergence
        # Only the checks need Q from before training, and `Optimistic` is slow to compute it.
        needs_initial_Q = is_first_call or isinstance(agent, Table | Network)
        initial_Q = np.array(agent.Q) if needs_initial_Q else np.zeros(adapter.shape)
        agent._value_bound.include_initial_values(initial_Q[agent.available])
        try:
            max_abs_reward = _run_episodes(adapter, agent, history, watch, progress)
            result = history.build_result(adapter, agent)
            _check_divergence(agent, result.Q, max_abs_reward)
        except FloatingPointError as error:
            result = history.build_result(adapter, agent)
            run = _assemble_run(adapter, None, result, agent.gamma, snapshot_interval)
            raise DivergenceError(str(error), run).with_traceback(error.__traceback__) from None
    if is_first_call and episodes > 0 and isinstance(agent, Single):
        _warn_of_unused_settings(agent)
    is_unchanged = np.array_equal(result.Q[agent.available], initial_Q[agent.available])
    if expects_change and result.returns.any() and is_unchanged:
        _emit_warning(
            f"{type(agent).__name__} received rewards, but its Q never changed. The run's policy "
            "is read from Q, so learn into self.Q, or into self.W in a Network."
        )
    return result


def _warn_of_unused_settings(agent: Single) -> None:
    """`Single.learn` applies replay and freeze, so a subclass that never calls it loses them."""
    is_enabled = {"replay": agent.replay > 0, "freeze": agent.freeze > 1}
    names = " and ".join(name for name in is_enabled if is_enabled[name])
    if names and agent._step_count == 0:
        _emit_warning(
            f"{type(agent).__name__}.learn never called super().learn, which applies {names}. "
            "To change only the step, override descend."
        )


def _get_step_size(agent: Agent) -> Any:
    """The current alpha of a table or lr of a network. Other agents give None."""
    if isinstance(agent, Table):
        return agent.alpha
    return agent.lr if isinstance(agent, Network) else None


def _run_episodes(
    adapter: _EnvAdapter, agent: Agent, history: _History, watch: Watch | None, progress: _Progress
) -> float:
    """Run episodes until `history` is full, and return the largest |reward|."""
    episodes = len(history.returns)
    first_episode = agent.episode
    env_seed = agent.seed
    if first_episode > 0:  # a resumed run must not repeat the environment's earlier draws
        env_seed = int(_make_rng(agent.seed, "resuming", first_episode).integers(2**63))
    stepper = adapter.make_stepper(agent, env_seed)
    # With no episodes, the caller is only loading weights, and one reset shows whether the
    # environment has masks. An environment that is used only for its spaces may have no reset.
    if episodes == 0 and type(adapter.base).reset is not gym.Env.reset:
        with suppress(NotImplementedError):
            stepper.reset()
    history.take_snapshot_if_due(agent)
    reset, step = stepper.reset, stepper.step
    for episode in range(first_episode, first_episode + episodes):
        total_reward, length = _run_episode(agent, reset, step, adapter.step_limit, watch)
        if not adapter.has_step_limit and length == adapter.step_limit:
            suggestion = "set a time limit, with max_steps or gym.wrappers.TimeLimit"
            raise ValueError(f"an episode reached {length:,} steps: {suggestion}")
        if agent.episode == episode:
            raise TypeError(f"{type(agent).__name__} must call super().end_episode()")
        history.add_episode(total_reward, length)
        history.take_snapshot_if_due(agent)
        progress.add(1)
    return stepper.max_abs_reward


def _check_divergence(agent: Agent, Q: Array, max_abs_reward: float) -> None:
    """Raise FloatingPointError if Q is far above any return that these rewards could give.

    Rewards are assumed to reach at least 1, because an agent may add a bonus of its own.
    """
    max_abs_return = max(max_abs_reward, 1.0) * _compute_horizon(agent.gamma, agent.n_states)
    agent._value_bound.check_values(Q[agent.available], max_abs_return)


def _find_states_needing_masks(adapter: _EnvAdapter, agent: Agent) -> Array:
    """Flags [S] for the states where the environment may have a mask that the agent never saw."""
    if adapter.has_known_masks:
        return np.zeros(agent.n_states, bool)
    return agent._find_states_with_unknown_masks()


# ---- A run from your own loop --------------------------------------------------------------------
#
# `make_run` puts the arrays of any training loop in a `Run`, which the scores and plots accept.


def make_run(
    env: EnvOrId,
    Q: ArrayLike,
    *,
    returns: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    snapshots: ArrayLike | None = None,
    snapshot_interval: int | None = None,
    gamma: float | None = None,
) -> Run:
    """A `Run` of your own arrays, for `evaluate`, `compute_curve`, `plot`, `show` and `Run.act`.

    Q          [S,A] the action values. With features, pass predict(X, W).
    returns    [episodes] the total reward of each episode
    lengths    [episodes] the number of steps in each
    snapshots  [K,S,A] copies of Q from before training and after every `snapshot_interval`
               episodes. They also need `gamma`, the discount that the loop used.

    Only Q is required. For N seeds, give every array an extra first axis. Each may be a list, and
    is copied. Values must be finite, except that -inf marks an unavailable action.

    The environment is never reset or stepped, so only the masks of an `mdp` are applied. If any
    other environment has masks, pass each one to `Run.act`.

    >>> run = make_run(lake("SG"), [[0, 0, 1, 0], [0, 0, 0, 0]], returns=[0, 1, 1])
    >>> run.act(0), run.returns.tolist()
    (2, [0.0, 1.0, 1.0])
    """
    snapshot_interval = _check_snapshot_interval(snapshot_interval)
    gamma = None if gamma is None else _check_float("gamma", gamma, 0, 1)
    with _EnvAdapter(env) as adapter:
        Q = _to_float_array("Q", Q)
        seed_axes = ("N",) if Q.ndim > 2 else ()
        Q = _check_tables("Q", Q, adapter, seed_axes)
        seed_shape = Q.shape[:-2]
        returns, lengths = _check_episode_arrays(returns, lengths, seed_shape)
        tables = _to_float_array("snapshots", [] if snapshots is None else snapshots)
        if tables.size == 0:
            tables = np.zeros((*seed_shape, 0, *adapter.shape))
        else:
            tables = _check_tables("snapshots", tables, adapter, (*seed_shape, "K"))
            _warn_of_shared_snapshots(snapshots)
    _check_snapshot_settings(tables.shape[-3], returns.shape[-1], snapshot_interval, gamma)
    needs_mask = np.zeros(adapter.states.n, bool)
    result = _Result(Q, Q.copy(), returns, lengths, tables, needs_mask)
    return _assemble_run(adapter, None, result, gamma, snapshot_interval)


def _check_axes(name: str, value: Any, axes: tuple[int | str, ...]) -> Array:
    """An array of floats. Each of `axes` is a length, or the name of an axis of any length."""
    given = _to_float_array(name, value)
    pairs = zip(axes, given.shape, strict=False)
    lengths_match = all(isinstance(axis, str) or axis == length for axis, length in pairs)
    if given.ndim != len(axes) or not lengths_match:
        expected = ", ".join(map(str, axes))
        raise ValueError(f"{name} must have shape [{expected}], not {list(given.shape)}")
    return given


def _check_tables(
    name: str, value: Any, adapter: _EnvAdapter, leading_axes: tuple[int | str, ...]
) -> Array:
    """A copy of action values [...,S,A], with -inf for the unavailable actions of an `mdp`."""
    tables = _check_axes(name, value, (*leading_axes, *adapter.shape))
    is_mdp = adapter.has_known_masks and isinstance(adapter.base, _TabularEnv)
    available = ~adapter.outcomes.find_masked_pairs() if is_mdp else True
    tables = _apply_mask(tables, available)
    if tables.size == 0 or not _is_finite_table(tables):
        raise ValueError(f"{name} must have finite values, except for -inf in part of a row")
    return tables


def _check_episode_arrays(
    returns: Any, lengths: Any, seed_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Copies of the returns and the lengths. One that was not given has no episodes."""
    axes: tuple[int | str, ...] = (*seed_shape, "episodes")
    no_episodes = np.zeros((*seed_shape, 0))
    returns = no_episodes if returns is None else _check_axes("returns", returns, axes)
    lengths_axes = returns.shape if returns.size else axes
    lengths = no_episodes if lengths is None else _check_axes("lengths", lengths, lengths_axes)
    if not np.isfinite(returns).all():
        raise ValueError("returns must be finite")
    is_count = np.isfinite(lengths) & (lengths >= 0) & (lengths == lengths.round())
    if not is_count.all():
        raise ValueError("lengths must be integers from 0")
    return returns.copy(), lengths.astype(int)


def _check_snapshot_settings(
    snapshot_count: int, episodes: int, snapshot_interval: int | None, gamma: float | None
) -> None:
    """Check `make_run`'s snapshots against its other arguments. 0 episodes means no returns."""
    if snapshot_count == 0:
        if snapshot_interval is not None:
            raise ValueError("snapshot_interval needs snapshots")
        return
    if snapshot_interval is None or gamma is None:
        raise ValueError("snapshots need both snapshot_interval and gamma")
    expected_count = len(_list_snapshot_episodes(episodes, snapshot_interval))
    if episodes and snapshot_count != expected_count:
        raise ValueError(
            f"snapshots must have {expected_count} tables, not {snapshot_count}: returns has "
            f"{episodes} episodes, so take one before training and one after every "
            f"{snapshot_interval} episodes"
        )


def _warn_of_shared_snapshots(snapshots: Any) -> None:
    """A loop that appends W without copying it records only the final values."""
    is_list = isinstance(snapshots, list) and len(snapshots) > 1
    if is_list and snapshots[-1] is snapshots[-2]:
        _emit_warning("snapshots repeats one array, so its curves are flat: append W.copy()")


# ---- Scoring -------------------------------------------------------------------------------------
#
# A policy's score is its expected total reward in one episode, with no discount and within the time
# limit. Where the environment can be simulated, dynamic programming gives that exactly. Otherwise
# it is estimated from real episodes.


class Score(NamedTuple):
    """A policy's expected return and its standard error: floats, or arrays [N] for N policies.

    `stderr` is the sampling error of one policy's `mean`, and is 0 if that is exact. It is not the
    spread over training seeds.
    """

    mean: Any
    stderr: Any


def evaluate(
    env: EnvOrId,
    policy: Run | ArrayLike,
    *,
    max_steps: int | None = None,
    episodes: int = 1000,
    seed: int = 0,
) -> Score:
    """A policy's expected total reward in one episode, with no discount.

    `policy` is actions [S], probabilities [S,A], a `Solution`, or a `Run`, which acts as its `act`
    would when given each mask. A stack of N policies, or a run of N seeds, gives N scores. If S
    equals A, a square array of integers is read as a stack, and one of floats as probabilities.

    The score is exact if the environment can be simulated (see `train`), whatever its render mode.
    Otherwise it is the mean of `episodes` real episodes. Those depend on `seed`, but are
    independent of the episodes that `train` runs with any seed, and of those of the other policies.

    It restores the environment's `np_random`, so your own loop may call it between episodes. An
    environment that has a generator of its own, or that keeps other state from one episode to the
    next, needs a separate copy for scoring.

    Like `train`, it ignores Taxi's action mask. So `run.act` with that mask can score higher.

    >>> round(evaluate("FrozenLake-v1", solve("FrozenLake-v1").policy).mean, 6)
    0.740165
    """
    episodes = _check_integer("episodes", episodes, 1, MAX_EPISODES)
    seed = _check_integer("seed", seed, 0)
    with _EnvAdapter(env, max_steps) as adapter:
        model = Model._from_outcomes(adapter.outcomes) if adapter.can_simulate else None
        if model is not None:
            available = np.isfinite(model.rewards)
            is_start = adapter.simulator.initial_state_distrib > 0
            needs_action = _find_successor_states(model) | is_start
        else:  # neither is known until the episodes have run
            available = np.ones(adapter.shape, bool)
            needs_action = np.zeros(adapter.states.n, bool)
        Q = None
        if isinstance(policy, Run):
            seed_axis = policy.Q.shape[:-2]
            Q = _check_array_shape("the run's Q", policy.Q, (*seed_axis, *adapter.shape))
            _check_finite_run(Q)
            policy = _select_best_available(Q, available)
        policy = _check_policy(policy, available, needs_action)
        policies = policy.reshape(-1, *adapter.shape)
        if model is not None:
            # Policies that differ only in terminal states become equal, and are scored once.
            used_policies = policies * needs_action[:, np.newaxis]
            mean = _compute_exact_scores(adapter, model, used_policies)
            stderr = np.zeros(len(policies))
        else:
            each_Q = repeat(None) if Q is None else Q.reshape(policies.shape)
            # `train` calls env.reset(seed=seed), so the same call here would replay its episodes.
            policy_seeds = _make_rng(seed, "evaluation").integers(2**31, size=len(policies))
            agents = map(_FixedPolicyAgent, policies, each_Q, policy_seeds.tolist())
            scores = [agent.estimate_score(adapter, episodes) for agent in agents]
            mean, stderr = np.transpose(scores)
    is_stack = policy.ndim == 3
    return Score(mean, stderr) if is_stack else Score(float(mean[0]), float(stderr[0]))


def ceiling(env: EnvOrId, *, max_steps: int | None = None) -> float:
    """The best possible score. Reaching it needs a policy that also knows how many steps are left.

    >>> round(ceiling("FrozenLake-v1"), 6)
    0.74419
    """
    with _EnvAdapter(env, max_steps) as adapter:
        if not adapter.can_simulate:
            raise ValueError(
                "ceiling needs a lake, an mdp, Taxi or CliffWalking, with no extra wrapper"
            )
        model = Model._from_outcomes(adapter.outcomes)
        problem = _make_mdp(model, 1.0, model.visits > 0)
        return float(_compute_finite_horizon_returns(adapter, problem)[0])


def _compute_exact_scores(adapter: _EnvAdapter, model: Model, policies: Array) -> Array:
    """The scores [N] of policies [N,S,A]. The distinct ones are scored, several at a time."""
    index_by_bytes: dict[bytes, int] = {}
    # For each policy, this is the index of the first policy that equals it.
    first_equal = [index_by_bytes.setdefault(p.tobytes(), i) for i, p in enumerate(policies)]
    distinct_indices = list(index_by_bytes.values())
    problem = _make_mdp(model, 1.0, model.visits > 0)
    batch_size = max(1, 200_000 // problem.C.probability.size)  # entries that fit the CPU's cache
    scores = np.zeros(len(policies))
    for start in range(0, len(distinct_indices), batch_size):
        batch = distinct_indices[start : start + batch_size]
        process = problem.apply_policy(policies[batch])
        scores[batch] = _compute_finite_horizon_returns(adapter, process)
    return scores[first_equal]


def _compute_finite_horizon_returns(adapter: _EnvAdapter, problem: _MDP) -> Array:
    """The best expected return within the time limit, for each copy of the MDP in `problem`.

    After k undiscounted sweeps from zero, V is the best expected return with k steps left.
    `apply_policy` makes one copy for each policy, with a single action, so there it is the score.
    """
    with np.errstate(under="ignore"):
        V, _ = _run_sweeps(problem, np.zeros(len(problem.reward)), adapter.step_limit)
        V_by_copy = V.reshape(-1, adapter.states.n)
        returns: Array = (V_by_copy * adapter.simulator.initial_state_distrib).sum(1)
        return returns


class _FixedPolicyAgent(Agent):
    """An agent that follows a policy [S,A] and learns nothing.

    If it is also given Q, then in a state that has a mask it takes Q's best allowed action.
    """

    def __init__(self, policy: Array, Q: Array | None, seed: int) -> None:
        super().__init__(*policy.shape, seed=seed)
        self.cumulative_policy = policy.cumsum(1).tolist()
        self.run_Q = Q

    def act(self, state: int) -> int:
        cumulative = self.cumulative_policy[state]
        total = cumulative[-1]
        if total == 0:
            raise ValueError(f"the policy has no action for state {state}")
        return bisect_right(cumulative, self.rng.random() * total)

    def learn(self, *transition: Any, **keywords: Any) -> None:
        pass

    def restrict(self, state: int, available: ArrayLike) -> None:
        if self.run_Q is not None:
            best = _select_best_available(self.run_Q[state], available)
            one_hot = np.arange(self.n_actions) == best
            self.cumulative_policy[state] = one_hot.cumsum().tolist()

    def estimate_score(self, adapter: _EnvAdapter, episodes: int) -> Score:
        history = _History(episodes, None, adapter.shape)
        with _use_separate_generator(adapter.base, self.seed):
            _run_episodes(adapter, self, history, None, _Progress())
        returns = history.returns
        deviation = returns.std(ddof=1) if episodes > 1 else math.inf
        return Score(returns.mean(), deviation / math.sqrt(episodes))


@contextmanager
def _use_separate_generator(base: Env, seed: int) -> Iterator[None]:
    """Replace an environment's `np_random` for a `with` block, and then put the original back."""
    # The public properties would create a generator if there is none, and cannot restore its seed.
    original = base._np_random, base._np_random_seed
    base.np_random = np.random.default_rng(seed)  # in case `reset` ignores its seed
    try:
        yield
    finally:
        base._np_random, base._np_random_seed = original


# ---- Curves --------------------------------------------------------------------------------------
#
# A curve is one number for each stage of training. The training returns give one directly. The
# others are computed afterwards, from the snapshots of Q that `snapshot_interval` records.

_CURVE_NAMES = "return", "score", "loss", "error"


def compute_curve(
    env: EnvOrId, run: Run, name: str, **evaluate_options: Any
) -> tuple[Array, Array]:
    """The episodes [K] and the values [K] of a learning curve. N seeds give values [N,K].

    return  a moving average of the training returns, over a twentieth of the episodes
    score   `evaluate` of each snapshot. Other keywords, such as max_steps, go to `evaluate`.
    loss    sum((T - Q)^2), where T is the true model's expected target for Q, at the run's gamma
    error   the root mean square of Q minus `solve`'s Q, at the run's gamma

    All but `return` need a run with snapshots, from `train` or `make_run`. If the run went on after
    its last snapshot, the curve ends with the run's final Q.

    `loss` and `error` also need the table P. They cover the available actions of the states that an
    episode can act in, so they omit holes, goals and unreachable states.

    The error measures progress better than the loss. The loss can end above its start, because the
    targets move as values propagate, and actions that the policy rarely takes lag behind them.

    For the run of a `DivergenceError`, a curve ends before its first value that is not finite.

    >>> run = train(episodes=100, snapshot_interval=50)
    >>> episodes, errors = compute_curve("FrozenLake-v1", run, "error")
    >>> episodes.tolist(), round(float(errors[0]), 2)
    ([0, 50, 100], 0.48)
    """
    if not isinstance(run, Run):
        raise TypeError(f"run must be one Run, as from train or make_run, not {_format_value(run)}")
    if name not in _CURVE_NAMES:
        raise ValueError(
            f"name must be one of {', '.join(_CURVE_NAMES)}, not {_format_value(name)}"
        )
    if evaluate_options and name != "score":
        raise TypeError(f"{min(evaluate_options)} applies only to the score, not to the {name}")
    if name == "return":
        return _smooth_returns(run.returns)
    if run._snapshot_interval is None or run._gamma is None:
        suggestion = "train with snapshot_interval, or pass them to make_run"
        raise ValueError(f"the {name} curve needs snapshots: {suggestion}")

    snapshots = run.snapshots
    episodes = run._snapshot_interval * np.arange(snapshots.shape[-3])
    last_episode = run.returns.shape[-1]
    if last_episode > episodes[-1]:
        snapshots = np.concatenate([snapshots, run.Q[..., np.newaxis, :, :]], axis=-3)
        episodes = np.append(episodes, last_episode)
    is_finite = np.isfinite(snapshots.max(-1)).all(-1)
    snapshots = snapshots[..., : _count_leading_true(is_finite), :, :]
    curve_shape = snapshots.shape[:-2]
    stack = snapshots.reshape(-1, *run.Q.shape[-2:])
    if len(stack) == 0:  # the agent had overflowed before this run
        values: Any = []
    elif name == "score":
        values = evaluate(env, make_run(env, stack), **evaluate_options).mean
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            values = _compare_with_model(env, stack, run._gamma, name)
    values = np.reshape(values, curve_shape)
    point_count = _count_leading_true(np.isfinite(values))
    return episodes[:point_count], values[..., :point_count]


def _count_leading_true(flags: Array) -> int:
    """How many of the flags [K] come before the first false one. Flags [N,K] need all N true."""
    is_true = np.atleast_2d(flags).all(0)
    return int(np.logical_and.accumulate(is_true).sum())


def _smooth_returns(returns: Array) -> tuple[Array, Array]:
    """The last episode of each window, and the window's mean return, along the last axis."""
    episode_count = returns.shape[-1]
    window = max(1, episode_count // 20)  # smooth enough to read, and short enough to show change
    totals = np.insert(returns.cumsum(-1), 0, 0.0, axis=-1)
    means = (totals[..., window:] - totals[..., :-window]) / window
    return np.arange(window, episode_count + 1), means


def _compare_with_model(env: EnvOrId, snapshots: Array, gamma: float, name: str) -> list[float]:
    """The loss or the error of each Q in `snapshots` [K,S,A]."""
    with _EnvAdapter(env) as adapter:
        _check_array_shape("the run's Q", snapshots[0], adapter.shape)
        outcomes = adapter.outcomes
        is_reachable = _find_reachable_states(adapter)
    model = Model._from_outcomes(outcomes)
    is_masked = outcomes.find_masked_pairs()
    optimal_Q = solve(model, gamma).Q if name == "error" else None
    values = []
    for snapshot in snapshots:
        Q = _apply_mask(snapshot, ~is_masked)  # training may not have seen every mask
        is_covered = is_reachable[:, np.newaxis] & np.isfinite(Q)
        T = model.target(Q, gamma) if optimal_Q is None else optimal_Q
        sum_of_squares = loss(None, Q[is_covered], T[is_covered])
        mean_square = sum_of_squares / np.count_nonzero(is_covered)
        values.append(sum_of_squares if name == "loss" else math.sqrt(mean_square))
    return values


def _find_reachable_states(adapter: _EnvAdapter) -> Array:
    """Flags [S] for the states in which an episode can take an action."""
    outcomes, S = adapter.outcomes, adapter.states.n
    if hasattr(adapter.base, "initial_state_distrib"):
        is_reachable: Array = np.greater(adapter.base.initial_state_distrib, 0)
    else:  # the start is unknown, so it may be any state that no episode terminates in
        is_reachable = np.any(outcomes.available, axis=1)
        is_reachable[outcomes.next_state[outcomes.terminated]] = False

    # Sort the continuing outcomes by state, so that each state's successors are one slice.
    continues = ~outcomes.terminated
    states = outcomes.pair[continues] % S
    order = states.argsort(kind="stable")
    successors = outcomes.next_state[continues][order]
    slice_starts = states[order].searchsorted(np.arange(S + 1)).tolist()

    stack = np.flatnonzero(is_reachable).tolist()  # for a depth-first search
    reached = set(stack)
    while stack:
        s = stack.pop()
        new_states = set(successors[slice_starts[s] : slice_starts[s + 1]].tolist()) - reached
        reached |= new_states
        stack += new_states
    is_reachable[list(reached)] = True
    return is_reachable


# ---- Many seeds and configurations ---------------------------------------------------------------
#
# A trial is one seed of one configuration. `train_configs` lists the trials, splits them into
# groups, and trains each group here or in an executor. `train_many` has one configuration.
#
# Where it can, a group runs in the vectorised loop of the next section. Two of its trials are also
# trained by the scalar loop, `_run_episode`, to confirm that both loops give the same numbers.


def train_many(
    env: EnvOrId = "FrozenLake-v1",
    method: str | type[Agent] = "single",
    *,
    seeds: Iterable[int],
    episodes: int = 2000,
    snapshot_interval: int | None = None,
    executor: Executor | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Call `train` for each of `seeds`, and stack the results. Row i is the run of `seeds[i]`.

    From 16 seeds it trains them together as arrays, which gains more the more seeds there are. That
    needs a simulated environment (see `train`) and the method table, single, sarsa or double,
    without features, replay or freeze. batch uses the array code of single, which learns the same
    values. model qualifies on small problems that have no masks. A subclass qualifies if it
    overrides nothing. Anything else runs one seed at a time.

    The array code does not follow an edit or a patch of an agent's methods. So two seeds of each
    group are trained again by the agent itself. If either result differs, the agent trains the
    whole group, with a warning. An edit that affects neither seed goes unnoticed, so change a rule
    by subclassing.

    A function that is given as epsilon, alpha or lr is called once for each episode, before any
    seed starts. The results may hold 200 million numbers in all, including the snapshots. On the
    4x4 lake, that is 47,000 seeds of 2,000 episodes.

    Given an `executor`, such as ProcessPoolExecutor() or Dask's Client().get_executor(), groups of
    seeds run there on copies of the environment. A script that starts processes needs an
    `if __name__ == "__main__":` guard. The environment must be reproducible: `reset(seed=s)` has to
    determine all that follows. To check that, one seed also runs here, and a different result
    raises ValueError. Threads would gain nothing, so a ThreadPoolExecutor is left unused.

    >>> train_many(seeds=range(3), episodes=10).Q.shape
    (3, 16, 4)
    """
    runs = train_configs(
        env,
        method,
        configs={None: {}},
        seeds=seeds,
        episodes=episodes,
        snapshot_interval=snapshot_interval,
        executor=executor,
        max_steps=max_steps,
        progress=progress,
        **settings,
    )
    return runs[None]


def train_configs(
    env: EnvOrId = "FrozenLake-v1",
    method: str | type[Agent] = "single",
    *,
    configs: Mapping[_Key, Mapping[str, Any]],
    seeds: Iterable[int],
    episodes: int = 2000,
    snapshot_interval: int | None = None,
    executor: Executor | None = None,
    max_steps: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> dict[_Key, Run]:
    """The result of `train_many` for each configuration, in a dict with the keys of `configs`.

    `configs` maps any names to dicts of the method's settings. The other arguments are those of
    `train_many`, and apply to every configuration. A setting may be given in only one of the two.

    Configurations that differ in gamma, epsilon, the step size or the starting weights share one
    array loop, which is much faster than separate calls. For model, each gamma has its own loop.

    A configuration in which any seed diverges is left out of the result, and one warning names all
    of those. The others keep their numbers. If every one diverges, it raises `DivergenceError`.

    >>> configs = {lr: {"lr": lr} for lr in [0.1, 0.2]}
    >>> train_configs(configs=configs, seeds=range(3), episodes=10)[0.2].Q.shape
    (3, 16, 4)
    """
    episodes = _check_integer("episodes", episodes, 0, MAX_EPISODES)
    snapshot_interval = _check_snapshot_interval(snapshot_interval)
    seeds = _check_seeds(seeds)
    settings_by_name = _merge_settings(configs, settings)
    if not isinstance(executor, Executor | None):
        given = _format_value(executor)
        raise TypeError(f"executor must be like ProcessPoolExecutor(), not {given}")
    progress_counter = _Progress(len(configs) * len(seeds) * episodes, progress)

    with _EnvAdapter(env, max_steps) as adapter:
        job = _Job(adapter, method, settings_by_name, seeds, episodes, snapshot_interval)
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            groups = job.split_trials(worker_count=1)
            outputs = [job.train_group(group, progress_counter) for group in groups]
        else:
            outputs = _train_in_executor(executor, job, progress_counter)
    fallback_reasons = [output.fallback_reason for output in outputs if output.fallback_reason]
    if fallback_reasons:
        _emit_warning(f"the seeds were trained one at a time, because {fallback_reasons[0]}")

    results = {trial: result for output in outputs for trial, result in output.results.items()}
    runs, errors = {}, {}
    for index, config in enumerate(job.configs):
        seed_results: list[Any] = [results[_Trial(index, i)] for i in range(len(seeds))]
        seed_errors = [result for result in seed_results if isinstance(result, DivergenceError)]
        if seed_errors:
            errors[config.name] = seed_errors[0]
            continue
        stacked = _Result(*map(np.array, zip(*seed_results, strict=True)))
        runs[config.name] = _assemble_run(adapter, None, stacked, config.gamma, snapshot_interval)
    if errors:
        names = _format_config_names(errors)
        if not runs:
            first_error = next(iter(errors.values()))
            raise DivergenceError(f"{names}: {first_error}")
        _emit_warning(f"training diverged, so the result omits {names}")
    return runs


def _format_config_names(names: Iterable[Any]) -> str:
    return ", ".join(f"configs[{name!r}]" for name in names)


_TrialResult = _Result | DivergenceError


class _Trial(NamedTuple):
    config_index: int
    seed_index: int


class _Config(NamedTuple):
    """One configuration of a `_Job`."""

    name: Any  # its key in `configs`, or None in `train_many`
    make_agent: Callable[[int], Agent]  # which takes the seed
    gamma: float
    vector_class: "type[_VectorSingle] | None"
    loop_key: Any  # configurations with equal keys can share a vectorised loop


class _GroupOutput(NamedTuple):
    results: dict[_Trial, _TrialResult]
    fallback_reason: str | None  # why the vectorised loop's results were discarded, if they were


class _Job:
    """The work of one call of `train_configs`. It can be pickled and sent to an executor."""

    def __init__(
        self,
        adapter: _EnvAdapter,
        method: Any,
        settings_by_name: dict[Any, dict[str, Any]],
        seeds: list[int],
        episodes: int,
        snapshot_interval: int | None,
    ) -> None:
        self.adapter = adapter
        self.seeds = seeds
        self.episodes = episodes
        self.snapshot_interval = snapshot_interval

        # One agent of each configuration validates its settings, and gives the size of a result.
        prototypes = []
        element_count = 0
        for settings in settings_by_name.values():
            prototype = _make_agent(adapter, method, settings, 0)
            prototypes.append(prototype)
            element_count += len(seeds) * _count_elements(prototype, episodes, snapshot_interval)
            _check_size(
                "the element count for these seeds and snapshots", element_count, MAX_NUMBERS
            )

        schedule_ids = {
            id(f) for prototype in prototypes for f in prototype._list_schedule_functions()
        }
        tabulated: dict[int, _TabulatedSchedule] = {}  # by id, as configurations may share one
        self.configs: list[_Config] = []
        for name, settings in settings_by_name.items():
            for value in settings.values():
                if id(value) in schedule_ids and id(value) not in tabulated:
                    tabulated[id(value)] = _TabulatedSchedule(value, episodes)
            settings = {key: tabulated.get(id(value), value) for key, value in settings.items()}
            self.configs.append(self.make_config(name, method, settings))

    def make_config(self, name: Any, method: Any, settings: dict[str, Any]) -> _Config:
        make_agent = partial(_make_agent, self.adapter, method, settings)
        prototype = make_agent(0)
        self.adapter.apply_known_masks(prototype)
        vector_class = _find_vector_class(self.adapter, prototype) if self.episodes else None
        loop_key = vector_class.get_loop_key(prototype) if vector_class else None
        return _Config(name, make_agent, prototype.gamma, vector_class, loop_key)

    def split_trials(self, worker_count: int) -> list[list[_Trial]]:
        """Divide the trials into groups that can share a loop, sized for this many workers."""
        trials_by_loop: dict[tuple[Any, Any], list[_Trial]] = {}
        for index, config in enumerate(self.configs):
            trials = trials_by_loop.setdefault((config.vector_class, config.loop_key), [])
            trials += [_Trial(index, i) for i in range(len(self.seeds))]

        groups = []
        for (vector_class, _), trials in trials_by_loop.items():
            trials_per_worker = len(trials) / worker_count
            if vector_class and trials_per_worker >= _MIN_SEEDS:
                max_group_size = vector_class.compute_max_group_size(*self.adapter.shape)
                groups_per_worker = math.ceil(trials_per_worker / max_group_size)
            else:
                groups_per_worker = 4  # so that a worker that finishes early can take more
            group_size = math.ceil(trials_per_worker / groups_per_worker)
            groups += [trials[i : i + group_size] for i in range(0, len(trials), group_size)]
        return groups

    def train_group(self, trials: list[_Trial], progress: _Progress) -> _GroupOutput:
        """Train the trials by the vectorised loop where possible, or else by the scalar loop."""
        done_before = progress.done
        results: dict[_Trial, _TrialResult] = {}
        fallback_reason = None
        vector_class = self.configs[trials[0].config_index].vector_class
        if vector_class and len(trials) >= _MIN_SEEDS:
            try:
                results = self.train_vectorised(vector_class, trials, progress)
            except (ValueError, TypeError, IndexError) as error:
                # An edit of the core that suits only single numbers raises these on arrays.
                fallback_reason = f"the array code raised {type(error).__name__}: {error}"
            if results and not self.matches_scalar_loop(results):
                fallback_reason = (
                    "the array code and the agent's own methods gave different results"
                )
                results = {}
        # The trials that have no result start again, so subtract the episodes counted for them.
        progress.done = done_before + len(results) * self.episodes
        for trial in trials:
            if trial not in results:
                results[trial] = self.train_scalar(trial, progress)
            result = results[trial]
            # If the only configuration diverges, no run can be returned, so stop at once.
            if isinstance(result, DivergenceError) and len(self.configs) == 1:
                name = self.configs[0].name
                if name is None:  # as in `train_many`
                    raise result
                raise DivergenceError(f"{_format_config_names([name])}: {result}")
        return _GroupOutput(results, fallback_reason)

    def train_scalar(self, trial: _Trial, progress: _Progress) -> _TrialResult:
        agent = self.configs[trial.config_index].make_agent(self.seeds[trial.seed_index])
        try:
            return _train_agent(
                self.adapter, agent, self.episodes, self.snapshot_interval, None, progress
            )
        except DivergenceError as error:
            skipped_episodes = self.episodes - len(error.run.returns)
            if skipped_episodes:
                progress.add(skipped_episodes)
            return DivergenceError(str(error))

    def train_reference_trial(self) -> tuple[_Trial, _TrialResult]:
        """One trial and its result. It prefers one that does not diverge, and so has numbers."""
        trials = [_Trial(index, len(self.seeds) - 1) for index in range(len(self.configs))]
        while True:
            trial = trials.pop()
            result = self.train_scalar(trial, _Progress())
            if isinstance(result, _Result) or not trials:
                return trial, result

    def train_vectorised(
        self, vector_class: "type[_VectorSingle]", trials: list[_Trial], progress: _Progress
    ) -> dict[_Trial, _TrialResult]:
        """The results of the trials that the vectorised loop finishes."""
        adapter = self.adapter
        config_indices = [trial.config_index for trial in trials]
        prototypes = {i: self.configs[i].make_agent(0) for i in set(config_indices)}
        for prototype in prototypes.values():
            adapter.apply_known_masks(prototype)
            prototype._value_bound.include_initial_values(prototype.Q[prototype.available])
        seeds = [self.seeds[trial.seed_index] for trial in trials]
        scalar_agents = [self.configs[i].make_agent(self.seeds[j]) for i, j in trials]
        agents = vector_class(scalar_agents, [prototypes[i] for i in config_indices], self.episodes)
        envs = _VectorSimulator(adapter.simulator, seeds)
        loop = _VectorLoop(agents, envs, self.episodes, self.snapshot_interval, adapter.step_limit)
        with np.errstate(all="ignore"):
            loop.run_episodes(progress)
            Q = agents.compute_Q()

        needs_mask = np.zeros(adapter.states.n, bool)  # the simulator's masks are all known
        results: dict[_Trial, _TrialResult] = {}
        finished_indices = np.flatnonzero(loop.lengths[:, -1] > 0).tolist()
        for i in finished_indices:
            prototype = prototypes[config_indices[i]]
            history = loop.returns[i], loop.lengths[i], loop.snapshots[i]
            try:
                _check_divergence(prototype, Q[i], adapter.simulator.max_abs_reward)
                results[trials[i]] = _Result(Q[i], Q[i], *history, needs_mask)
            except FloatingPointError as error:
                results[trials[i]] = DivergenceError(str(error))
        return results

    def matches_scalar_loop(self, results: dict[_Trial, _TrialResult]) -> bool:
        """Train two trials again by the scalar loop, which runs any edit of the agent, and compare.

        They are those with the lowest and highest returns, to cover failures and successes. If any
        trials diverged, the first of them is trained again too.
        """
        total_returns = {
            trial: result.returns.sum()
            for trial, result in results.items()
            if isinstance(result, _Result)
        }
        by_return = sorted(total_returns, key=total_returns.__getitem__)
        diverged = [trial for trial in results if trial not in total_returns]
        return all(
            _is_same_result(results[trial], self.train_scalar(trial, _Progress()))
            for trial in {*by_return[:1], *by_return[-1:], *diverged[:1]}
        )


class _TabulatedSchedule:
    """A schedule's results, computed in advance.

    Every seed gets the same ones, even from a function that has state, such as `epsilon *= 0.995`.
    """

    def __init__(self, function: Callable[[int], float], episodes: int) -> None:
        self.function = function
        self.values = {i: function(i) for i in range(episodes)}

    def __call__(self, episode: int) -> float:
        if episode not in self.values:  # a subclass may read a setting after the last episode
            self.values[episode] = self.function(episode)
        return self.values[episode]


def _is_same_result(one: _TrialResult, other: _TrialResult) -> bool:
    """Whether two trials gave the same arrays, or both diverged."""
    if isinstance(one, _Result) and isinstance(other, _Result):
        return all(map(np.array_equal, one, other))
    return type(one) is type(other)


def _train_in_executor(executor: Executor, job: _Job, progress: _Progress) -> list[_GroupOutput]:
    """Send a copy of the job to the executor for each group, and check it against the original."""
    worker_count = getattr(executor, "_max_workers", 16)  # assumed, if there is no such field
    groups = job.split_trials(worker_count)
    # This runs before the copies are made. If the environment wrongly keeps state from one seed to
    # the next, the copies then start from a different state, and the check below catches that.
    checked_trial, expected = job.train_reference_trial()
    futures: list[Future[Any]] = []
    try:
        for group in groups:
            call: Any = partial(job.train_group, group, _Progress())
            futures.append(executor.submit(CloudpickleWrapper(call)))  # which can pickle lambdas
        for future in as_completed(futures):
            progress.add(len(future.result().results) * job.episodes)
    finally:  # after an error or Ctrl-C, the queued groups must not run
        for future in futures:
            future.cancel()
    outputs = [future.result() for future in futures]
    actual = next(out.results[checked_trial] for out in outputs if checked_trial in out.results)
    if not _is_same_result(expected, actual):
        raise ValueError(
            "the executor's copy of this job gave another result: draw from the environment's "
            "np_random, keep no state in globals or between seeds, or remove executor"
        )
    return outputs


# ---- The vectorised loop -------------------------------------------------------------------------
#
# Each number of the scalar loop becomes an array with one entry for each of N trials, so they share
# the cost of every NumPy call. `_VectorSingle` and its subclasses are the array forms of the
# agents. They call the core's `td_target` and `gradient`, and read the same random streams, so each
# trial gets exactly the numbers of `train`.
#
# With tens of trials, the time depends on the number of NumPy calls and not on N. Three costs shape
# the code: an index into a flat array is several times faster than a pair of indices, a Python
# number is a slower operand than a NumPy one, and a single index is faster than an array of one.

# On the lake, one vectorised step of a few trials takes about as long as 5 scalar steps. The gain
# starts later than that, because of the two scalar runs and because trials differ in length.
_VECTOR_STEP_COST = 5
_MIN_SEEDS = 16

_Index = int | Array  # of one active trial, or of several


class _VectorLoop:
    """The training loop for N trials. Each starts its next episode as soon as its last one ends.

    `returns` and `lengths` are [N,episodes], and `snapshots` is [N,K,S,A]. The other arrays have an
    entry for each trial that is still active. A finished trial is removed from them.
    """

    def __init__(
        self,
        agents: "_VectorSingle",
        envs: "_VectorSimulator",
        episodes: int,
        snapshot_interval: int | None,
        step_limit: int,
    ) -> None:
        self.agents, self.envs = agents, envs
        self.episodes, self.step_limit = episodes, step_limit
        initial_Q = agents.compute_Q()
        N = len(initial_Q)
        self.returns = np.zeros((N, episodes))
        self.lengths = np.zeros((N, episodes), int)
        self.snapshot_episodes = _list_snapshot_episodes(episodes, snapshot_interval)
        self.snapshots = initial_Q[:, np.newaxis].repeat(len(self.snapshot_episodes), axis=1)

        self.trial: Array = np.arange(N)  # each active trial's index in the results
        self.episode: Array = np.zeros(N, int)
        self.total_reward: Array = np.zeros(N)
        self.first_step: Array = np.zeros(N, int)  # the loop's step count at the episode's start
        self.state: Array = np.zeros(N, int)
        self.state[:] = envs.reset(self.trial)

    def run_episodes(self, progress: _Progress) -> None:
        """It may stop before a few slow trials finish. Their last length is then 0."""
        agents, envs = self.agents, self.envs
        milestones = {*self.snapshot_episodes, self.episodes}
        step = 0
        next_timeout = 0  # no episode reaches the step limit before this step
        while True:
            if next_timeout <= step:
                next_timeout = int(self.first_step.min()) + self.step_limit
            rows = agents.first_row + self.state
            action = agents.act(rows)
            self.state, reward, terminated = envs.step(self.state, action)
            agents.learn(rows, action, reward, agents.first_row + self.state, terminated)
            self.total_reward += reward
            step += 1

            has_ended = terminated
            if step == next_timeout:
                has_ended = terminated | (self.first_step == step - self.step_limit)
            (ended,) = has_ended.nonzero()
            if len(ended) == 0:
                continue
            for index in ended.tolist() if len(ended) <= 3 else [ended]:
                self.end_episode(index, step)
            progress.add(len(ended))

            episode_counts = self.episode[ended].tolist()
            if not milestones.isdisjoint(episode_counts):
                self.take_snapshots(ended)
                if self.episodes in episode_counts:
                    self.remove_finished_trials()
                    if self.is_retraining_cheaper():
                        return

    def end_episode(self, index: _Index, step: int) -> None:
        """Record the episode of the active trial or trials at `index`, and start the next."""
        trial, episode = self.trial[index], self.episode[index]
        self.returns[trial, episode] = self.total_reward[index]
        self.lengths[trial, episode] = step - self.first_step[index]
        self.total_reward[index] = 0.0
        self.first_step[index] = step
        self.episode[index] = episode + 1
        self.state[index] = self.envs.reset(index)
        self.agents.end_episode(index)

    def take_snapshots(self, ended: Array) -> None:
        if self.snapshot_episodes:
            snapshot_index, remainder = np.divmod(self.episode[ended], self.snapshot_episodes.step)
            is_due = remainder == 0
            trials = self.trial[ended[is_due]]
            self.snapshots[trials, snapshot_index[is_due]] = self.agents.compute_Q(trials)

    def remove_finished_trials(self) -> None:
        is_active = self.episode < self.episodes
        self.trial = self.trial[is_active]
        self.episode = self.episode[is_active]
        self.total_reward = self.total_reward[is_active]
        self.first_step = self.first_step[is_active]
        self.state = self.state[is_active]
        self.agents.select_trials(is_active)
        self.envs.draws.select_trials(is_active)

    def is_retraining_cheaper(self) -> bool:
        """Whether the scalar loop would train the active trials from the start in less time."""
        slowest_episode = self.episode.min(initial=self.episodes)
        remaining_fraction = 1 - slowest_episode / self.episodes
        return bool(len(self.trial) <= remaining_fraction * _VECTOR_STEP_COST)


class _BufferedRandomStreams:
    """One random stream for each trial. Each is drawn a block ahead, and has a cursor of its own.

    A draw is one uniform number or, if `normal_count` is not 0, a row of that many Gaussian ones.
    The next draw of a trial is `blocks[cursor + offset]`, where `offset` is shared by all of them.
    """

    def __init__(self, generators: list[Any], normal_count: int = 0) -> None:
        self.generators = generators
        self.is_normal = normal_count > 0
        draw_count = len(generators) * _RANDOM_BLOCK_SIZE
        self.blocks = np.empty((draw_count, normal_count) if normal_count else draw_count)
        self.block_end: Array = _RANDOM_BLOCK_SIZE * np.arange(1, len(generators) + 1)
        self.cursor = self.block_end.copy()  # so that the first read fills the blocks
        self.offset = 0
        self.safe_reads = 0  # at least this many reads are in range, whichever trials they are for

    def read_all(self) -> Array:
        """The next draw of every active trial."""
        if self.safe_reads == 0:
            self.refill_if_low()
        self.safe_reads -= 1
        draws: Array = self.blocks[self.offset :].take(self.cursor, axis=0)
        self.offset += 1
        return draws

    def read_some(self, index: _Index) -> Any:
        """The next draw of the active trial or trials at `index`."""
        if self.safe_reads == 0:
            self.refill_if_low()
        self.safe_reads -= 1
        cursor = self.cursor[index]
        self.cursor[index] = cursor + 1
        return self.blocks[cursor + self.offset]

    def refill_if_low(self) -> None:
        """If some block is nearly empty, move each trial's unread draws forward and draw more."""
        unread_counts = self.block_end - self.cursor - self.offset
        self.safe_reads = int(unread_counts.min())
        if self.safe_reads > _RANDOM_BLOCK_SIZE // 8:
            return
        blocks = self.blocks
        for end, unread_count in zip(self.block_end.tolist(), unread_counts.tolist(), strict=True):
            start = end - _RANDOM_BLOCK_SIZE
            blocks[start : start + unread_count] = blocks[end - unread_count : end]
            rng = self.generators[start // _RANDOM_BLOCK_SIZE]
            fill = rng.standard_normal if self.is_normal else rng.random
            fill(out=blocks[start + unread_count : end])
        self.cursor = self.block_end - _RANDOM_BLOCK_SIZE
        self.offset = 0
        self.safe_reads = _RANDOM_BLOCK_SIZE

    def select_trials(self, is_active: Array) -> None:
        self.block_end = self.block_end[is_active]
        self.cursor = self.cursor[is_active]


class _VectorSimulator:
    """The simulator for N trials."""

    def __init__(self, simulator: _TabularEnv, seeds: list[int]) -> None:
        self.outcomes = outcomes = simulator.outcomes
        self.n_states = np.array(len(outcomes.available))
        self.start_thresholds = simulator.start_thresholds
        start_states = np.flatnonzero(simulator.initial_state_distrib).tolist()
        self.only_start_state = start_states[0] if len(start_states) == 1 else None
        self.draws = _BufferedRandomStreams([np.random.default_rng(seed) for seed in seeds])
        # The outcomes of a state-action pair are consecutive, from `first` to `last`.
        counts = np.bincount(outcomes.pair, minlength=outcomes.available.size)
        first = counts.cumsum() - counts
        self.last = first + counts - 1
        # A trial that has diverged may take an unavailable action, which must not raise IndexError.
        self.first = np.minimum(first, len(outcomes.pair) - 1)
        self.max_count = int(counts.max())
        # Sum each pair's probabilities from its own first outcome, to round as one run does.
        self.cumulative = cumulative = outcomes.probability.copy()
        for k in range(1, self.max_count):
            kth = first[counts > k] + k
            cumulative[kth] += cumulative[kth - 1]
        cumulative[self.last] = math.inf  # so that a search never runs past its own pair

    def reset(self, index: _Index) -> Any:
        """A start state for the trial or trials at `index`. It consumes a draw in any case."""
        draw = self.draws.read_some(index)
        if self.only_start_state is not None:
            return self.only_start_state
        return self.start_thresholds.searchsorted(draw, "right")

    def step(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        """Each trial's next state, its reward, and whether it terminated."""
        outcomes = self.outcomes
        pair = action * self.n_states + state
        found = self.find_outcome(pair, self.draws.read_all())
        return outcomes.next_state[found], outcomes.reward[found], outcomes.terminated[found]

    def find_outcome(self, pair: Array, draw: Array) -> Array:
        """The first outcome of each pair whose cumulative probability exceeds the draw."""
        outcome: Array = self.first[pair]
        n_candidates = self.max_count
        while n_candidates > 4:  # a binary search, and then a scan of the last four
            half = n_candidates // 2
            middle = np.minimum(outcome + (half - 1), self.last[pair])
            outcome += half * (self.cumulative[middle] <= draw)
            n_candidates -= half
        for _ in range(n_candidates - 1):
            outcome += self.cumulative[outcome] <= draw
        return outcome


def _select_actions(values: Array, epsilon: Array, draw: Array, has_masks: bool) -> Array:
    """`select_action` for values [N,A]. Ties and exploration are rare, so each is done apart."""
    N, A = values.shape
    explores = draw < epsilon
    by_action = values.T.copy()  # NumPy compares and reduces long rows much faster than short ones
    # Unlike ==, this flags an action in a row with NaN too, so a diverged trial cannot hide a tie.
    is_best = ~(by_action < np.maximum.reduce(by_action))
    if N < 200:  # where the two ways take about as long
        action: Array = values.argmax(1)
    else:  # this gives the index of the only best action, and ties are replaced below
        action = np.arange(float(A)).dot(is_best).astype(int)

    if np.count_nonzero(is_best) > N:
        (tied,) = ((is_best.sum(0) > 1) & ~explores).nonzero()
        position = (draw[tied] - epsilon[tied]) / (1.0 - epsilon[tied])
        action[tied] = _select_candidates(is_best.take(tied, axis=1), position)

    (exploring,) = explores.nonzero()
    if len(exploring):
        position = draw[exploring] / epsilon[exploring]
        if has_masks:
            is_available = by_action.take(exploring, axis=1) != _UNAVAILABLE
            action[exploring] = _select_candidates(is_available, position)
        else:
            action[exploring] = position * float(A)  # an integer array rounds this down
    return action


def _select_candidates(is_candidate: Array, position: Array) -> Array:
    """For each column of the flags [A,N], the candidate that `select_action` would select."""
    running_count = is_candidate.cumsum(0)
    candidate_count = running_count[-1]
    rank = (position * candidate_count).astype(int) % candidate_count
    candidate: Array = (running_count > rank).argmax(0)
    return candidate


class _VectorSingle:
    """`Single` for N trials, and the base of the other vectorised agents.

    The trials' weights are stacked as one table W of N * S rows, with -inf for unavailable actions.
    `first_row`, the settings and the parts of a transition have one entry for each active trial.
    States are passed as rows of W.
    """

    supports_masks = True

    def __init__(self, agents: list[Any], prototypes: list[Any], episodes: int) -> None:
        """Each trial has its own agent, and a prototype that holds its settings and masks."""
        self.n_states, n_actions = prototypes[0].available.shape
        self.n_actions = np.array(n_actions)
        available = np.array([prototype.available for prototype in prototypes])
        self.has_masks = not available.all()
        weights = _apply_mask([agent.W for agent in agents], available)
        self.W: Array = weights.reshape(-1, n_actions)
        self.first_row: Array = np.arange(len(agents)) * self.n_states
        self.action_draws = self.make_action_draws([a._action_rng.generator for a in agents])
        self.gamma: Array = np.array([prototype.gamma for prototype in prototypes])

        # The schedules of all the configurations are joined, with one entry for each episode.
        start_by_prototype: dict[int, int] = {}
        rates: list[tuple[float, float]] = []
        for prototype in prototypes:
            if id(prototype) not in start_by_prototype:
                start_by_prototype[id(prototype)] = len(rates)
                for _ in range(episodes):
                    rates.append(self.read_schedules(prototype))
                    prototype.end_episode()
        rates.append((0.0, 0.0))  # the last trial reads one entry past its last episode
        self.exploration_schedule, self.step_size_schedule = np.transpose(rates).copy()
        self.schedule_index = np.array(
            [start_by_prototype[id(prototype)] for prototype in prototypes]
        )
        self.exploration: Array = self.exploration_schedule[self.schedule_index]
        self.step_size: Array = self.step_size_schedule[self.schedule_index]

    @staticmethod
    def get_loop_key(agent: Any) -> Any:
        """The settings that must be equal for all the trials of one loop."""
        return None

    @staticmethod
    def compute_max_group_size(n_states: int, n_actions: int) -> int:
        """The largest useful group. Beyond it, the arrays of one step outgrow the CPU's cache."""
        return 8192 // max(4, n_actions)

    def make_action_draws(self, generators: list[Any]) -> _BufferedRandomStreams:
        return _BufferedRandomStreams(generators)

    def read_schedules(self, agent: Any) -> tuple[float, float]:
        """An agent's exploration rate and step size in its current episode."""
        return agent.epsilon, agent.lr

    def compute_Q(self, trials: Array | slice = slice(None)) -> Array:
        """The action values [N,S,A] of these trials, whether active or finished."""
        return self.W.reshape(-1, self.n_states, self.W.shape[1])[trials]

    def gather_values(self, rows: Array) -> Array:
        """The action values [N,A] in these rows."""
        values: Array = self.W.take(rows, axis=0)
        return values

    def act(self, rows: Array) -> Array:
        draw = self.action_draws.read_all()
        return _select_actions(self.gather_values(rows), self.exploration, draw, self.has_masks)

    def learn(
        self, rows: Array, action: Array, reward: Array, next_rows: Array, terminated: Array
    ) -> None:
        next_values = np.asfortranarray(self.gather_values(next_rows))  # for a fast maximum
        target = td_target(reward, next_values, terminated, self.gamma)
        self.descend(rows * self.n_actions + action, target)

    def descend(self, flat_index: Array, target: Array) -> None:
        flat_W = self.W.ravel()
        weights = flat_W[flat_index]
        flat_W[flat_index] = weights - self.step_size * gradient(None, weights, target)

    def end_episode(self, index: _Index) -> None:
        """Advance the schedules of the active trial or trials at `index`."""
        schedule_index = self.schedule_index[index] + 1
        self.schedule_index[index] = schedule_index
        self.exploration[index] = self.exploration_schedule[schedule_index]
        self.step_size[index] = self.step_size_schedule[schedule_index]

    def select_trials(self, is_active: Array) -> None:
        """Remove the trials that have finished. Their weights stay in W."""
        self.first_row = self.first_row[is_active]
        self.gamma = self.gamma[is_active]
        self.schedule_index = self.schedule_index[is_active]
        self.exploration = self.exploration[is_active]
        self.step_size = self.step_size[is_active]
        self.action_draws.select_trials(is_active)


class _VectorTable(_VectorSingle):
    """`Table` for N trials."""

    def __init__(self, agents: list[Any], prototypes: list[Any], episodes: int) -> None:
        self.uses_noise = self.get_loop_key(prototypes[0])
        super().__init__(agents, prototypes, episodes)

    @staticmethod
    def get_loop_key(agent: Any) -> Any:
        """Whether the table explores by noise."""
        return agent.epsilon is None

    def make_action_draws(self, generators: list[Any]) -> _BufferedRandomStreams:
        return _BufferedRandomStreams(generators, self.W.shape[1] if self.uses_noise else 0)

    def read_schedules(self, agent: Any) -> tuple[float, float]:
        exploration = _compute_noise_scale(agent.episode) if self.uses_noise else agent.epsilon
        return exploration, agent.alpha

    def act(self, rows: Array) -> Array:
        if not self.uses_noise:
            return super().act(rows)
        noise = self.exploration[:, np.newaxis] * self.action_draws.read_all()
        action: Array = (self.gather_values(rows) + noise).argmax(1)
        return action

    def descend(self, flat_index: Array, target: Array) -> None:
        flat_Q = self.W.ravel()
        values = flat_Q[flat_index]
        flat_Q[flat_index] = values + self.step_size * (target - values)


class _VectorSarsa(_VectorSingle):
    """`Sarsa` for N trials."""

    def __init__(self, agents: list[Any], prototypes: list[Any], episodes: int) -> None:
        super().__init__(agents, prototypes, episodes)
        self.next_action: Array = np.zeros(len(agents), int)
        self.is_starting: Array = np.ones(len(agents), bool)  # these have no next action yet

    def act(self, rows: Array) -> Array:
        (starting,) = self.is_starting.nonzero()
        if len(starting):
            values = self.gather_values(rows[starting])
            epsilon, draw = self.exploration[starting], self.action_draws.read_some(starting)
            self.next_action[starting] = _select_actions(values, epsilon, draw, self.has_masks)
            self.is_starting[starting] = False
        return self.next_action

    def learn(
        self, rows: Array, action: Array, reward: Array, next_rows: Array, terminated: Array
    ) -> None:
        self.next_action = super().act(next_rows)
        next_value = self.W.take(next_rows * self.n_actions + self.next_action)
        target = td_target(reward, next_value[:, np.newaxis], terminated, self.gamma)
        self.descend(rows * self.n_actions + action, target)

    def end_episode(self, index: _Index) -> None:
        self.is_starting[index] = True
        super().end_episode(index)

    def select_trials(self, is_active: Array) -> None:
        self.next_action = self.next_action[is_active]
        self.is_starting = self.is_starting[is_active]
        super().select_trials(is_active)


class _VectorDouble(_VectorSingle):
    """`Double` for N trials. W holds every trial's W1, and below those every trial's W2."""

    def __init__(self, agents: list[Any], prototypes: list[Any], episodes: int) -> None:
        super().__init__(agents, prototypes, episodes)
        self.W2_offset = np.array(len(self.W))
        self.W = np.tile(self.W, (2, 1))
        self.W1, self.W2 = np.split(self.W, 2)  # which are views
        self.selection_draws = _BufferedRandomStreams([agent.rng for agent in agents])

    def compute_Q(self, trials: Array | slice = slice(None)) -> Array:
        W1, W2 = self.W.reshape(2, -1, self.n_states, self.W.shape[1])[:, trials]
        mean: Array = (W1 + W2) / 2
        return mean

    def gather_values(self, rows: Array) -> Array:
        total: Array = self.W1.take(rows, axis=0) + self.W2.take(rows, axis=0)
        return 0.5 * total

    def learn(
        self, rows: Array, action: Array, reward: Array, next_rows: Array, terminated: Array
    ) -> None:
        updates_W2 = self.selection_draws.read_all() >= 0.5
        updated_offset = self.W2_offset * updates_W2
        other_offset = self.W2_offset - updated_offset
        next_action = self.W.take(next_rows + updated_offset, axis=0).argmax(1)
        next_value = self.W.take((next_rows + other_offset) * self.n_actions + next_action)
        target = td_target(reward, next_value[:, np.newaxis], terminated, self.gamma)
        self.descend((rows + updated_offset) * self.n_actions + action, target)

    def select_trials(self, is_active: Array) -> None:
        self.selection_draws.select_trials(is_active)
        super().select_trials(is_active)


class _VectorModelBased(_VectorSingle):
    """`ModelBased` for N trials. Their models are stacked as one model of N * S states."""

    supports_masks = False  # the error of an unavailable action would be -inf minus -inf

    def __init__(self, agents: list[Any], prototypes: list[Any], episodes: int) -> None:
        super().__init__(agents, prototypes, episodes)
        self.W = np.asfortranarray(self.W)  # which makes it fast to scale each row by its lr
        self.shared_gamma, self.sweeps = self.get_loop_key(prototypes[0])
        self.model = model = Model(*self.W.shape)
        # From zero weights an unvisited pair stays 0, so the faster `target` gives the same result.
        self.build_targets = model._build_visited_targets if self.W.any() else model.target
        # The model's entry for each pair and next state, or -1 until it has one. This repeats the
        # dict in `_CooTensor` as a flat array, so that all the trials are looked up at once.
        self.entry_index = np.full(self.W.size * self.n_states, -1, np.int32)

    @staticmethod
    def get_loop_key(agent: Any) -> Any:
        return agent.gamma, agent.sweeps

    @staticmethod
    def compute_max_group_size(n_states: int, n_actions: int) -> int:
        """The largest group whose stacked table stays in the CPU's cache."""
        return 32_768 // (n_states * n_actions)

    def gather_values(self, rows: Array) -> Array:
        return self.W.T.take(rows, axis=1).T  # `take` would copy all of a Fortran-order array

    def learn(
        self, rows: Array, action: Array, reward: Array, next_rows: Array, terminated: Array
    ) -> None:
        # These are the parts of `Model.add` that the target depends on.
        model, counts = self.model, self.model._nonterminal_counts
        pair = action * model.n_states + rows
        model.visits.ravel("F")[pair] += 1.0
        model.rewards.ravel("F")[pair] += reward
        (continuing,) = (~terminated).nonzero()
        transition = (pair * self.n_states + next_rows - self.first_row)[continuing]
        for i in (self.entry_index[transition] < 0).nonzero()[0].tolist():
            s, a, s2 = (int(part[continuing[i]]) for part in (rows, action, next_rows))
            self.entry_index[transition[i]] = counts.find_entry(s, a, s2)
        counts.amount[self.entry_index[transition]] += 1.0

        T = self.build_targets(self.W, self.shared_gamma, self.sweeps)
        lr = np.zeros(model.n_states // self.n_states)  # it stays 0 for a finished trial
        lr[self.first_row // self.n_states] = self.step_size
        lr_by_row = lr.repeat(self.n_states)[:, np.newaxis]
        self.W -= lr_by_row * gradient(None, self.W, T)


_VECTOR_CLASSES: dict[type[Agent], type[_VectorSingle]] = {
    Table: _VectorTable,
    Single: _VectorSingle,
    Batch: _VectorSingle,  # it learns exactly the same values
    Sarsa: _VectorSarsa,
    Double: _VectorDouble,
    ModelBased: _VectorModelBased,
}


def _find_vector_class(adapter: _EnvAdapter, agent: Agent) -> type[_VectorSingle] | None:
    """The class that vectorises this agent in this environment, if there is one."""
    uses_history = isinstance(agent, Single) and (agent.replay > 0 or agent.freeze > 1)
    has_own_target = isinstance(agent, ModelBased) and agent.target is not None
    if not adapter.is_simulated or agent.features is not None or uses_history or has_own_target:
        return None
    has_masks = not agent.available.all()
    for scalar_class, vector_class in _VECTOR_CLASSES.items():
        allows_masks = vector_class.supports_masks or not has_masks
        is_small_enough = vector_class.compute_max_group_size(*adapter.shape) >= _MIN_SEEDS
        if allows_masks and is_small_enough and _has_no_overrides(type(agent), scalar_class):
            return vector_class
    return None


def _has_no_overrides(cls: type, base: type) -> bool:
    """Whether a class is `base`, or a subclass of it that overrides nothing."""
    names = (name for name in dir(base) if name == "__init__" or not name.startswith("__"))
    return issubclass(cls, base) and all(getattr(cls, n) is getattr(base, n) for n in names)


# ---- Validation ----------------------------------------------------------------------------------

MAX_EPISODES = 50_000_000
MAX_SEEDS = 1_000_000


def _check_seeds(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be a list or range of integers, not {_format_value(seeds)}")
    listed = list(islice(seeds, MAX_SEEDS + 1))
    _check_integer("the number of seeds", len(listed), 1, MAX_SEEDS)
    return [_check_integer("seed", seed, 0) for seed in listed]


def _check_snapshot_interval(interval: int | None) -> int | None:
    return None if interval is None else _check_integer("snapshot_interval", interval, 1)


def _merge_settings(configs: Any, shared: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """The settings of each configuration, together with those that all of them share."""
    example = '{"fast": {"lr": 0.2}, "slow": {"lr": 0.05}}'
    if not (isinstance(configs, Mapping) and all(isinstance(c, Mapping) for c in configs.values())):
        raise TypeError(f"configs must be a dict such as {example}, not {_format_value(configs)}")
    if not configs:
        raise ValueError(f"configs is empty: give a dict such as {example}")
    merged = {}
    for name, settings in configs.items():
        repeated = settings.keys() & shared.keys()
        if repeated:
            raise TypeError(f"{min(repeated)} is given both in configs[{name!r}] and as a keyword")
        merged[name] = {**shared, **settings}
        if "seed" in merged[name]:
            raise TypeError("seed applies to one run: give seeds, such as range(30)")
        if "watch" in merged[name]:
            raise TypeError("watch applies to one run: to follow many, give snapshot_interval")
    return merged


def _check_settings_applied(agent: Agent, settings: dict[str, Any]) -> None:
    """Raise an error if a subclass took gamma or a schedule in its **keywords, and discarded it."""
    applied = {name: function or number for name, (function, number, _) in agent._schedules.items()}
    applied["gamma"] = agent.gamma
    for name in applied.keys() & settings.keys():
        if settings[name] is None or settings[name] == applied[name]:
            continue
        # A class that names the setting as a parameter may change it on purpose.
        subclasses = [cls for cls in type(agent).__mro__[:-1] if cls.__module__ != __name__]
        constructors = [vars(cls)["__init__"] for cls in subclasses if "__init__" in vars(cls)]
        is_named = any(name in inspect.signature(function).parameters for function in constructors)
        if constructors and not is_named:
            raise TypeError(
                f"{type(agent).__name__} did not apply {name}: pass the keywords on to "
                f"super().__init__, or name {name} as a parameter"
            )


# ==== Part 6. Output ====
#
# Text, plots and the `frozen-q` command. Only plots need matplotlib.

import argparse
from contextlib import closing
from itertools import compress

from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv

__all__ += ["show", "plot"]

# ---- Text ----------------------------------------------------------------------------------------
#
# `show` formats what was learned as text. It draws a map if the environment is a known grid.


class _Grid(NamedTuple):
    """The layout of a grid world."""

    letters: Array  # [rows, columns]: S start, F floor, H hole, C cliff and G goal
    arrows: str  # the direction of each action
    max_arrows: int  # how many tied actions `show` has room for in a cell


_TERMINAL_LETTERS = ["H", "C", "G"]  # no action is ever taken in these


def _read_grid(adapter: _EnvAdapter) -> _Grid | None:
    """The layout of a lake or of CliffWalking, unless a wrapper has changed its spaces."""
    if isinstance(adapter.base, FrozenLakeEnv):
        grid = _Grid(np.array(adapter.base.desc).astype(str), "<v>^", 4)
    elif isinstance(adapter.base, CliffWalkingEnv):
        letters = list("F" * 36 + "S" + "C" * 10 + "G")
        grid = _Grid(np.reshape(letters, (4, 12)), "^>v<", 2)
    else:
        return None
    return grid if adapter.shape == (grid.letters.size, 4) else None


def _find_best_actions(Q: Array) -> Array:
    """Flags [S,A] for the actions that are best in their state, up to rounding."""
    flags: Array = np.isclose(Q, Q.max(1, keepdims=True), rtol=1e-10, atol=0)
    return flags


def show(env: EnvOrId, Q: Run | Solution | ArrayLike) -> str:
    """The greedy arrows and state values of a lake or CliffWalking, as text.

    `Q` is an array [S,A], or the result of `train` or `solve`. Tied actions are drawn side by side,
    or as "?" if all four tie or they do not fit. A lake over 12 cells wide has one character a
    cell, and no values. Any other environment gets a table of the 12 states whose values are
    furthest from 0, with up to 8 best actions for each.

    >>> print(show(lake("HSG"), [[0, 0, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 0]]))
       H       v> 0.5    G
    """
    if isinstance(Q, Run) and Q.Q.ndim == 3:
        raise ValueError("show draws one seed: pass runs.Q[i]")
    with _EnvAdapter(env) as adapter:
        Q = _check_matrix(
            "Q", Q.Q if isinstance(Q, Run | Solution) else Q, *adapter.shape, masks=True
        )
    grid = _read_grid(adapter)
    return _format_table(adapter, Q) if grid is None else _format_grid(grid, Q)


def _format_grid(grid: _Grid, Q: Array) -> str:
    has_values = grid.letters.shape[1] <= 12  # more would not fit in a terminal
    width = grid.max_arrows if has_values else 1
    cells = []
    for letter, value, is_best in zip(
        grid.letters.flat, Q.max(1), _find_best_actions(Q), strict=True
    ):
        arrows = "".join(compress(grid.arrows, is_best))
        if is_best.all() or len(arrows) > width:
            arrows = "?"
        if letter in _TERMINAL_LETTERS:
            cells.append(letter.rjust(width))
        elif has_values:
            cells.append(f"{arrows:>{width}} {value:.3g}")
        else:
            cells.append(arrows)
    rows = np.char.ljust(cells, max(map(len, cells))).reshape(grid.letters.shape)
    return "\n".join(" ".join(row).rstrip() for row in rows)


def _format_table(adapter: _EnvAdapter, Q: Array) -> str:
    V, is_best = Q.max(1), _find_best_actions(Q)
    # A state that was never visited still has its initial value, which is near 0.
    largest_first = np.argsort(-abs(V), kind="stable")
    shown = sorted(largest_first[:12].tolist())
    names = [str(adapter.states.element(state)) for state in shown]
    width = max(map(len, ["state", *names]))
    lines = [f"{'state':>{width}} {'value':>10}  best actions"]
    for state, name in zip(shown, names, strict=True):
        best = np.flatnonzero(is_best[state])[:8]
        actions = ", ".join(str(adapter.actions.element(action)) for action in best)
        lines.append(f"{name:>{width}} {V[state]:10.4g}  {actions}")
    if len(Q) > len(shown):
        lines.append(
            f"... and {len(Q) - len(shown):,} more states, whose values are no further from 0"
        )
    return "\n".join(lines)


# ---- Plots ---------------------------------------------------------------------------------------
#
# A figure has one or more panels. Each is a curve for every run that has one, or a map of one run.

_Plottable = Run | Solution | Array | Sequence[Any]
_PANEL_NAMES = *_CURVE_NAMES, "residual", "map"
_MAX_BANDS = 8  # with more curves in a panel, bands would hide the lines
_MAX_DRAWN_VALUE = 1e200  # matplotlib's margins and ticks overflow near the largest float, 1.8e308
_PANEL_LABELS = {  # the title, and the label of the y axis
    "return": ("Training return", "Return (moving average)"),
    "score": ("Score", "Return of the greedy policy"),
    "loss": ("Loss", "Sum of (T - Q)²"),
    "error": ("Error", "RMS of Q - optimal Q"),
    "residual": ("Convergence", "Largest change in V"),
}


def plot(
    env: EnvOrId,
    runs: _Plottable | Mapping[Any, _Plottable],
    *,
    panels: str | Sequence[str] | None = None,
    ax: Any = None,
) -> Any:
    """A matplotlib Figure of curves and values. Keep it with `savefig`, or use `pyplot.show()`.

    runs    a `Run`, a `Solution`, an array of returns ([episodes] or [seeds,episodes]), or a dict
            of names to any of these
    panels  a list of the names below. By default it has "return" if there are any returns, and
            "residual" for solutions. It adds "map" if the environment is a grid that fits every Q,
            and the first Q is finite.
    ax      your own axes, or a list with one for each panel. A second call adds to its curves.

    return    a moving average of the training returns, which includes the cost of exploring
    score     the score of each snapshot. A solution's score is a horizontal line.
    loss      see `compute_curve`, as for "error". These three need `snapshot_interval`.
    error     how far each snapshot is from the optimal Q
    residual  a solution's largest change in each iteration, on a log scale
    map       the values and greedy actions of the first run or solution, on a lake or CliffWalking.
              For many seeds, it shows the first.

    Many seeds are drawn as their mean, in a band of two standard errors if the panel has at most
    eight curves. An axis is logarithmic if the curves differ tenfold in length, or if a loss or an
    error varies a hundredfold.
    """
    with _EnvAdapter(env) as adapter:
        items = _name_items(runs, adapter.shape)
        grid = _read_grid(adapter)
        if panels is None:
            panels = _select_default_panels(items, grid)[: None if ax is None else np.size(ax)]
        panels = _check_panels(panels, ax)
        # All the data is computed first, so that an error leaves no empty figure open.
        curves = {p: _compute_curves(adapter.env, items, p) for p in panels if p != "map"}
        value_map = _select_value_map(items, grid) if "map" in panels else None

    pyplot = _import_pyplot()
    # The figure must be made outside `rc_context`, which would undo a notebook's backend set-up.
    figure = _make_figure(len(panels), len(items)) if ax is None else np.ravel(ax)[0].figure
    with pyplot.rc_context({"font.size": 13} if ax is None else {}):
        all_axes = _add_axes(figure, len(panels)) if ax is None else np.ravel(ax)
        styles = _make_line_styles(list(items), max(len(axes.lines) for axes in all_axes))
        curve_axes = []
        lines: dict[Any, Any] = {}
        for panel, axes in zip(panels, all_axes, strict=True):
            if panel == "map" and value_map is not None:
                _draw_value_map(axes, *value_map)
            else:
                panel_lines = _draw_curves(axes, panel, curves[panel], styles)
                lines = panel_lines | lines  # the legend shows each name's first line
                _scale_axes(axes, panel)
                curve_axes.append(axes)
        if curve_axes:
            lines = {name: lines[name] for name in items if name in lines}
            _draw_legend(curve_axes[0], lines, is_below=ax is None)
    return figure


def _name_items(runs: Any, shape: tuple[int, int]) -> dict[Any, Any]:
    """The argument `runs` of `plot`, as a dict of names to runs, solutions and float arrays."""
    if isinstance(runs, Run):
        runs = {"run" if runs.agent is None else _get_method_name(type(runs.agent)): runs}
    elif not isinstance(runs, Mapping):
        runs = {"planner" if isinstance(runs, Solution) else "run": runs}
    if not runs:
        raise TypeError("runs must have at least one run, but it is an empty dict")
    items = dict(runs)
    for name, item in runs.items():
        if isinstance(item, Run | Solution):
            continue
        items[name] = returns = _to_float_array("each of runs, if not a Run or a Solution,", item)
        if returns.shape == shape:
            suggestion = "to draw values, pass make_run(env, Q)"
            raise TypeError(f"runs has an array shaped like Q, not like returns: {suggestion}")
        if returns.ndim not in (1, 2) or not np.isfinite(returns).all():
            raise ValueError("returns in runs must be finite, and [episodes] or [seeds,episodes]")
    return items


def _select_default_panels(items: dict[Any, Any], grid: _Grid | None) -> list[str]:
    is_solution = [isinstance(item, Solution) for item in items.values()]
    has_returns = [
        item.returns.size > 0 if isinstance(item, Run) else not isinstance(item, Solution)
        for item in items.values()
    ]
    tables = [item.Q for item in items.values() if isinstance(item, Run | Solution)]
    fits_grid = grid is not None and {Q.shape[-2] for Q in tables} == {grid.letters.size}
    is_included = {
        "return": any(has_returns),
        "residual": any(is_solution),
        "map": fits_grid and _is_finite_table(tables[0]),
    }
    return [panel for panel in is_included if is_included[panel]] or ["return"]


def _check_panels(panels: str | Sequence[str], ax: Any) -> list[str]:
    names = [panels] if isinstance(panels, str) else list(panels)
    if not names or not all(name in _PANEL_NAMES for name in names):
        choices = ", ".join(_PANEL_NAMES)
        raise ValueError(f"panels must be names from {choices}, not {_format_value(panels)}")
    if ax is not None and np.size(ax) != len(names):
        raise ValueError(f"ax must have one axes for each panel: {len(names)}, not {np.size(ax)}")
    return names


# The x values [K], or None for a horizontal line, and the y values [K] or [seeds,K].
_Curve = tuple[Array | None, Array]


def _compute_curves(env: Env, items: dict[Any, Any], panel: str) -> dict[Any, _Curve]:
    """The curve of each item that this panel applies to."""
    curves: dict[Any, _Curve] = {}
    for name, item in items.items():
        if isinstance(item, Solution):
            if panel == "residual":
                curves[name] = np.arange(1, len(item.residuals) + 1), item.residuals
            elif panel == "score":
                curves[name] = None, evaluate(env, item).mean
        elif isinstance(item, Run):
            if panel in _CURVE_NAMES:
                curves[name] = compute_curve(env, item, panel)
        elif panel == "return":
            curves[name] = _smooth_returns(item)
    if not curves:
        needed = "a Solution" if panel == "residual" else "a Run"
        raise ValueError(f'the panel "{panel}" needs {needed} in runs')
    return curves


def _select_value_map(items: dict[Any, Any], grid: _Grid | None) -> tuple[_Grid, Array, str]:
    """The grid, the Q and the title of the panel "map"."""
    names = [name for name, item in items.items() if isinstance(item, Run | Solution)]
    if grid is None or not names:
        raise ValueError('the panel "map" needs a lake or CliffWalking, and a Run or a Solution')
    source, Q = names[0], items[names[0]].Q
    if Q.ndim == 3:
        source, Q = f"{source}, first seed", Q[0]
    Q = _check_matrix("the run's Q", Q, grid.letters.size, 4, masks=True)
    return grid, Q, f"Values and greedy actions\n({source})"


def _compute_layout(panel_count: int) -> tuple[int, int]:
    """The numbers of rows and columns, with at most three panels in a row."""
    row_count = math.ceil(panel_count / 3)
    return row_count, math.ceil(panel_count / row_count)


def _make_figure(panel_count: int, name_count: int) -> Any:
    row_count, column_count = _compute_layout(panel_count)
    legend_height = 0.1 * name_count
    size = (2.5 + 4.5 * column_count, 0.5 + 5 * row_count + legend_height)  # inches
    figure = _import_pyplot().figure(figsize=size, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
    return figure


def _add_axes(figure: Any, panel_count: int) -> list[Any]:
    return [figure.add_subplot(*_compute_layout(panel_count), i + 1) for i in range(panel_count)]


def _make_line_styles(names: list[Any], used_count: int) -> dict[Any, dict[str, Any]]:
    """A different colour for each name, after the `used_count` styles of earlier lines.

    Dashes and staggered markers keep a curve visible under an identical one, and in greyscale.
    """
    colormaps = _import_pyplot().colormaps
    count = used_count + len(names)
    if count <= 20:  # tab20 alternates dark and light colours, and the dark ones come first here
        colours = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
    else:
        colours = colormaps["turbo"](np.linspace(0.03, 0.97, count))
    dashes, markers = ["-", "--", "-.", ":"], "osD^vPX"
    marker_spacing = 0.25  # as a fraction of the diagonal of the axes
    styles = {}
    for i, name in enumerate(names, used_count):
        dash, marker = dashes[i % len(dashes)], markers[i % len(markers)]
        styles[name] = {"color": tuple(colours[i]), "linewidth": 2, "linestyle": dash}
        if count > 1:
            marker_offset = marker_spacing * (i + 1) / count
            styles[name] |= {"marker": marker, "markevery": (marker_offset, marker_spacing)}
    return styles


def _draw_curves(
    axes: Any, panel: str, curves: dict[Any, _Curve], styles: dict[Any, dict[str, Any]]
) -> dict[Any, Any]:
    """Draw the curves, and return each one's line by name."""
    lines = {}
    has_band = False
    for name, (x, y) in curves.items():
        colour = styles[name]["color"]
        if x is None:
            lines[name] = axes.axhline(y, color=colour, linestyle=styles[name]["linestyle"])
            continue
        y_by_seed = np.atleast_2d(y)
        seed_count = len(y_by_seed)
        mean = y_by_seed.mean(0)
        one_point_style = {"marker": "o", "markevery": None} if len(x) == 1 else {}
        (lines[name],) = axes.plot(x, mean, **styles[name] | one_point_style)
        if seed_count > 1 and len(curves) <= _MAX_BANDS:
            margin = 2 * y_by_seed.std(0, ddof=1) / math.sqrt(seed_count)
            lower = mean - margin
            if panel in ("loss", "error"):  # it must stay positive, for a log scale
                lower = np.maximum(lower, y_by_seed.min(0))
            axes.fill_between(x, lower, mean + margin, color=colour, alpha=0.2, lw=0)
            has_band = True

    title, y_label = _PANEL_LABELS[panel]
    if has_band:
        title += "\n(mean ± 2 standard errors)"
    axes.set(title=title, xlabel="Iteration" if panel == "residual" else "Episode", ylabel=y_label)
    axes.grid(alpha=0.3)
    return lines


def _scale_axes(axes: Any, panel: str) -> None:
    """Choose linear or logarithmic scales to suit every curve, including those of earlier calls."""
    curves = [line for line in axes.lines if line.get_transform() is axes.transData]  # no axhline
    last_episodes = [x for line in curves for x in line.get_xydata()[-1:, 0].tolist()]
    values = [y for line in curves for y in line.get_xydata()[:, 1].tolist()]
    if max(values, default=0) > _MAX_DRAWN_VALUE:
        axes.set_ylim(min(filter(None, values)), _MAX_DRAWN_VALUE)
    has_wide_range = panel in ("loss", "error") and _compute_ratio(values) > 100
    if has_wide_range or (panel == "residual" and any(values)):
        axes.set_yscale("log")

    if _compute_ratio(last_episodes) > 10:
        axes.set_xscale("log", nonpositive="mask")
    elif axes.get_xscale() == "linear":
        # Start the axis at 0. Unlike `set_xlim`, this leaves it free to grow in a later call.
        axes.update_datalim([(0, 0), (1, 0)], updatey=False)
        axes.lines[-1].sticky_edges.x.append(0)
        axes.autoscale_view()


def _compute_ratio(numbers: list[float]) -> float:
    """The largest of the positive numbers divided by the smallest, or 1 if there are none."""
    positive = [number for number in numbers if number > 0] or [1.0]
    return max(positive) / min(positive)


def _draw_legend(axes: Any, lines: dict[Any, Any], is_below: bool) -> None:
    """Draw the legend of the whole figure. It keeps the entries of an earlier call."""
    earlier_legend = axes.get_legend()
    handles = list(lines.values())
    labels = [str(name) for name in lines]
    if earlier_legend is not None:
        handles = earlier_legend.legend_handles + handles
        labels = [text.get_text() for text in earlier_legend.get_texts()] + labels
    position: dict[str, Any] = {}
    if is_below:
        column_count = max(1, 56 // (7 + max(map(len, labels))))  # about 56 characters fit
        position = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": column_count}
    legend = axes.legend(handles, labels, frameon=not is_below, **position)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name is drawn as it was typed, even with a dollar sign


def _import_pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plots need matplotlib: run `pip install matplotlib`") from None
    return pyplot


_DIRECTIONS = {"<": (-1, 0), ">": (1, 0), "^": (0, 1), "v": (0, -1)}  # rightward and upward


def _draw_value_map(axes: Any, grid: _Grid, Q: Array, title: str) -> None:
    axes.set_title(title, parse_math=False)
    width, height = axes.bbox.size * 72 / axes.figure.dpi  # in points
    letters = grid.letters
    n_rows, n_columns = shape = letters.shape
    is_nonterminal = ~np.isin(letters, _TERMINAL_LETTERS)
    drawn_values = Q.max(1).clip(-_MAX_DRAWN_VALUE, _MAX_DRAWN_VALUE)
    V = np.ma.masked_where(~is_nonterminal, drawn_values.reshape(shape))
    image = axes.imshow(V, cmap="summer", interpolation="nearest")  # light enough for black arrows
    colorbar_axes = axes.inset_axes([1.03, 0, 0.04, 1])
    axes.figure.colorbar(image, cax=colorbar_axes, label="State value")
    axes.set(xticks=[], yticks=[], facecolor="0.2")  # the dark background shows through the holes

    cell_size = min(width / n_columns, height / n_rows)
    goal_y, goal_x = np.nonzero(letters == "G")
    axes.scatter(goal_x, goal_y, s=max(60, 0.8 * cell_size**2), c="orangered", clip_on=False)
    if cell_size < 5:  # letters and arrows would be too small to read
        return
    style = {"color": "white", "weight": "bold", "ha": "center", "va": "center_baseline"}
    for y, x in np.argwhere(~is_nonterminal):
        axes.text(x, y, letters[y, x], size=0.55 * cell_size, **style)

    # Draw the greedy action, unless all four tie, as they do where nothing has been learned.
    all_tie = _find_best_actions(Q).all(1).reshape(shape)
    y, x = np.nonzero(is_nonterminal & ~all_tie)
    action = Q.argmax(1).reshape(shape)[y, x]
    right, up = np.array([_DIRECTIONS[arrow] for arrow in grid.arrows])[action].T
    in_cells = {"units": "x", "scale_units": "x", "scale": 1.3, "width": 0.11}
    head = {"headwidth": 4, "headlength": 3, "headaxislength": 3}
    axes.quiver(x, y, right, up, pivot="middle", **in_cells, **head)


# ---- Command line --------------------------------------------------------------------------------
#
# `frozen-q` trains one agent, optionally saves it and a plot, and prints a summary. It
# validates its arguments before training starts.


def main(argv: list[str] | None = None) -> int:
    """The `frozen-q` command. An error, Ctrl-C or a closed pipe ends it without a traceback."""
    parser = _make_parser()
    try:
        print(_run_command(parser.parse_args(argv)), flush=True)
    except KeyboardInterrupt:
        return 130  # the shell's code for SIGINT
    except BrokenPipeError:
        # Python flushes stdout again as it exits, so redirect it to the null device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # and for SIGPIPE
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError) as error:
        one_line = " ".join(str(error).split())
        parser.error(one_line)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    description = "Q-learning on FrozenLake, in NumPy. An error exits with status 2."
    parser = argparse.ArgumentParser("frozen-q", usage=argparse.SUPPRESS, description=description)
    add = parser.add_argument
    env_group = parser.add_mutually_exclusive_group()
    env_group.add_argument("--env", metavar="ID", help="a gymnasium environment, such as Taxi")
    env_group.add_argument(
        "--map", metavar="NAME_OR_FILE", help="4x4 (default), 8x8, rows or a file"
    )
    add("--no-slip", action="store_true", help="make the moves deterministic")
    add("--method", choices=METHODS, default="single", help="default: single")
    add("--episodes", type=int, default=2000, metavar="N", help="default: 2000")
    add("--seed", type=int, metavar="N", help="default: 0, or the seed of a loaded checkpoint")
    add("--gamma", type=float, metavar="G", help="discount (default: 0.99; table: 0.95)")
    add("--alpha", type=float, metavar="A", help="the table's step size (default: 0.8)")
    add("--lr", type=float, metavar="L", help="the network's step size (default: 0.1)")
    add("--epsilon", type=float, metavar="E", help="a constant probability of a random action")
    add("--sweeps", type=int, metavar="K", help="sweeps in each target of the model method")
    add("--replay", type=int, metavar="B", help="past transitions replayed after each new one")
    add("--freeze", type=int, metavar="K", help="steps between refreshes of a frozen target")
    add("--max-steps", type=int, metavar="N", help="episode limit (default: the environment's)")
    add(
        "--load",
        metavar="FILE",
        help="resume from a checkpoint, given the flags that it was trained with, or start from "
        "weights; --episodes 0 only scores the file",
    )
    add(
        "--save",
        metavar="FILE",
        help="write a checkpoint if the name ends in .npz, or else the weights as an .npy file, "
        "with -inf for unavailable actions",
    )
    add(
        "--plot",
        metavar="FILE",
        help="save learning curves and a map (.png, .pdf, .svg); needs matplotlib",
    )
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "--explain", action="store_true", help="print one worked gradient step"
    )
    output_group.add_argument("--json", action="store_true", help="print one JSON object")
    add("--version", action="version", version=f"frozen-q {__version__}")
    return parser


def _run_command(args: argparse.Namespace) -> str:
    """Do what the arguments ask, and return the text to print."""
    _check_outputs(args)
    with closing(_make_env_from_args(args)) as env:
        adapter = _EnvAdapter(env)
        agent = _make_agent_from_args(args, adapter)
        panels = interval = None
        if args.plot is not None and adapter.can_simulate:  # so that the curves are exact
            panels = ["score", "loss"] + (["map"] if _read_grid(adapter) else [])
            snapshot_count = min(50, MAX_NUMBERS // (10 * agent.available.size))
            interval = max(1, math.ceil(args.episodes / snapshot_count))
        is_terminal = sys.stderr.isatty()
        run = train(
            env,
            agent,
            episodes=args.episodes,
            seed=args.seed,
            snapshot_interval=interval,
            progress=is_terminal,
        )
        if args.save is not None and _get_file_format(args.save) == "npz":
            agent.save_checkpoint(args.save)
        elif args.save is not None:
            _write_file("--save", args.save, lambda file: np.save(file, run.W))
        if args.plot is not None:
            figure = plot(env, run, panels=panels)
            save_figure = partial(figure.savefig, format=_get_file_format(args.plot), dpi=150)
            _write_file("--plot", args.plot, save_figure)
        if args.explain:
            return _explain_next_episode(env, agent)
        return _format_summary(env, run, args.json)


def _make_env_from_args(args: argparse.Namespace) -> Env:
    if args.env is None:
        source = "4x4" if args.map is None else args.map
        return lake(source, slippery=not args.no_slip, max_steps=args.max_steps)
    if args.no_slip:
        raise ValueError("--no-slip goes with --map, not --env: try --map 4x4 or --map 8x8")
    return _make_env(args.env, args.max_steps)


def _make_agent_from_args(args: argparse.Namespace, adapter: _EnvAdapter) -> Agent:
    names = "gamma", "alpha", "lr", "epsilon", "sweeps", "replay", "freeze"
    settings = {name: getattr(args, name) for name in names}
    # The content decides, because version 0.5 saved weights under any name.
    is_resumed = args.load is not None and _is_archive(args.load)
    if args.load is not None and not is_resumed:
        if args.method == "optimistic":
            raise ValueError(
                f"--load {args.load} is not a checkpoint, and --method optimistic cannot start "
                "from weights: --save writes a checkpoint only if the name ends in .npz"
            )
        settings["weights"] = _load_weights(args.load, adapter.shape)
    is_explainable = args.method in ("table", "single", "batch") and args.freeze in (None, 1)
    if args.explain and not is_explainable:
        raise ValueError("--explain shows the step of table, single or batch, without --freeze")
    agent = _make_agent(adapter, args.method, settings, args.seed)
    if args.load is not None and is_resumed:
        try:
            agent.load_checkpoint(args.load)
        except _MismatchError as error:
            raise ValueError(f"{error}: {_suggest_flag(error)}") from None
    return agent


def _suggest_flag(error: _MismatchError) -> str:
    """How to make the agent match the checkpoint."""
    method_by_class = {cls.__name__: name for name, cls in METHODS.items()}
    if error.name == "class" and error.saved in method_by_class:
        return f"pass --method {method_by_class[error.saved]}"
    if error.name == "gamma":
        return f"pass --gamma {error.saved}"
    if error.name == "shape":
        return "pass the --map or --env that it was trained on"
    return "no flag makes such an agent, so load it in Python"


def _explain_next_episode(env: Env, agent: Any) -> str:
    """Run one more episode, and explain the update with the largest loss.

    A step that changes the state without terminating is preferred, since it shows the full target.
    """
    lr = agent.alpha / 2 if isinstance(agent, Table) else agent.lr
    best_rank = (False, -1.0)
    text = ""

    def explain_if_best(agent: Any, transition: Transition) -> None:
        nonlocal best_rank, text
        s, a, r, s2, terminated = transition
        error = td_target(r, agent.values(s2), terminated, agent.gamma) - agent.values(s)[a]
        rank = (s2 != s and not terminated, abs(error))
        if rank > best_rank:
            step = explain(
                agent.W, *transition, lr=lr, gamma=agent.gamma, available=agent.available
            )
            best_rank, text = rank, str(step)

    train(env, agent, episodes=1, watch=explain_if_best)
    return text


def _format_summary(env: Env, run: Run, as_json: bool) -> str:
    """The run's learning curve, policy and score, beside the scores of `solve` and `ceiling`."""
    score, stderr = evaluate(env, run)
    if run.simulated:
        planner, best = evaluate(env, solve(env).policy).mean, ceiling(env)
        score_line = f"score {score:.6f}   planner {planner:.6f}   best possible {best:.6f}"
    else:
        planner = best = None
        score_line = f"score {score:.3f} +- {stderr:.3f}, from real episodes"
    if as_json:
        scores = {"score": score, "stderr": stderr, "planner": planner, "ceiling": best}
        reward_seen = bool(run.returns.any())
        return json.dumps({**scores, "reward_seen": reward_seen, "policy": run.policy.tolist()})
    curve = _format_learning_curve(run.returns) if len(run.returns) else ""
    paragraphs = curve, show(env, run), score_line, _format_suggestion(run, score, planner, best)
    return "\n\n".join(filter(None, paragraphs))


def _format_learning_curve(returns: Array) -> str:
    """The mean return of each tenth of training, as a bar chart."""
    parts = np.array_split(returns, min(10, len(returns)))
    means = [part.mean() for part in parts]
    baseline = min(0, *means)
    span = (max(means) - baseline) or 1
    lines = ["episodes  mean return"]
    for last_episode, mean in zip(accumulate(map(len, parts)), means, strict=True):
        bar = "#" * round(30 * (mean - baseline) / span)
        lines.append(f"{last_episode:8,}  {mean:9.3f}  {bar}".rstrip())
    return "\n".join(lines)


def _format_suggestion(run: Run, score: float, planner: float | None, best: float | None) -> str:
    """What to try next, if the run learned nothing or fell over 5% short of the planner."""
    suggestion = "more --episodes"
    if not isinstance(run.agent, Optimistic):
        suggestion += ", or --method optimistic"
    is_resumed = run.agent.episode > len(run.returns)
    if len(run.returns) and not run.returns.any() and not is_resumed:
        if best == 0:
            suggestion = "another map or more --max-steps: no policy receives a reward"
        return f"No reward was seen in training, so nothing was learned. Try {suggestion}."
    if planner is not None and score < planner - 0.05 * abs(planner):
        return f"The score is more than 5% below the planner's. Try {suggestion}."
    return ""


def _load_weights(path: str, shape: tuple[int, int]) -> Array:
    try:  # a memory map never unpickles, and checks the file's length before reading it
        weights = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header can raise nearly anything
        raise ValueError(f"--load {path} is not a .npy file of numbers: {error!s:.80}") from None
    return _check_matrix(f"--load {path}", weights, *shape, masks=True)


def _check_outputs(args: argparse.Namespace) -> None:
    """Validate --save and --plot before training, so that no work is lost."""
    files = [os.path.realpath(path) for path in (args.map, args.save, args.plot) if path]
    if len(set(files)) < len(files):
        raise ValueError("--map, --save and --plot must each name a different file")
    for option, path in ("--save", args.save), ("--plot", args.plot):
        if path is not None:
            with _open_temporary_file(option, path):
                pass  # opening the temporary file is the check
    if args.plot is not None:
        _import_pyplot()
        if _get_file_format(args.plot) not in ("png", "jpg", "pdf", "svg"):
            raise ValueError(f"--plot {args.plot}: the name must end in .png, .jpg, .pdf or .svg")


def _get_file_format(path: str) -> str:
    return Path(path).suffix[1:].lower()


if __name__ == "__main__":
    sys.exit(main())
