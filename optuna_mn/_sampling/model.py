"""A Gaussian process for a few dozen trials, which is refitted in milliseconds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

from optuna_mn._sampling.space import Array, Space

# The settings are fitted under normal priors on their logarithms, with these centres and widths.
# Points lie further apart in more dimensions, so the length scale grows with the root of the count.
_LENGTH_SCALE_PER_ROOT, _LENGTH_SCALE_WIDTH = 0.38, 1.0
_JOINT_SIGNAL, _JOINT_SIGNAL_WIDTH = 1.0, 0.2
_ADDITIVE_SIGNAL, _ADDITIVE_SIGNAL_WIDTH = 0.7, 1.0
_NOISE, _NOISE_WIDTH = 0.1, 1.0

_FREQUENCIES, _COSINE_WEIGHT = np.arange(1, 5), 1.2
# One weight for all edges lets a few trials show whether this task's good points lie at them.
_EDGE_WEIGHT, _EDGE_SHARPNESS, _USUAL_EDGE = 0.5, 4, 0.3

# Each fit goes on from the last one, so a few steps of Adam are enough.
_STEPS, _STEP_SIZE = 8, 0.15
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
# It keeps the covariance positive definite when two trials are at one point.
_JITTER = 1e-5
_MEAN_VARIANCE = 1.0

_thread_pools = functools.cache(ThreadpoolController)
_limit_lock = threading.Lock()


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For such small matrices, NumPy's threads only wait for cores that training has filled."""
    with _limit_lock, _thread_pools().limit(limits=1, user_api="blas"):
        yield


@dataclasses.dataclass(frozen=True)
class Data:
    rows: Array
    targets: Array
    """Lower is better. They have a mean of about 0, and a deviation of about 1."""
    doubts: Array
    """How many times the usual variance of the noise each target has."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The logarithms of each parameter's length scale, of the two signals, and of the noise."""

    logs: Array

    @classmethod
    def initial(cls, parameters: int) -> Settings:
        length_scales = [_LENGTH_SCALE_PER_ROOT * math.sqrt(parameters)] * parameters
        return cls(np.log([*length_scales, _JOINT_SIGNAL, _ADDITIVE_SIGNAL, _NOISE]))

    @property
    def length_scales(self) -> Array:
        return np.exp(self.logs[:-3])

    @property
    def variances(self) -> list[float]:
        """Of the joint signal, the additive signal and the noise."""
        return [math.exp(2 * each) for each in self.logs[-3:]]


class Model:
    """Predicts a target as the sum of a constant, an additive part and a joint part.

    The additive part is a sum of one curve for each parameter, which few trials can reveal. The
    joint part has a squared exponential kernel, and holds what the parameters do together.
    """

    def __init__(self, space: Space, settings: Settings, data: Data, pending: Array) -> None:
        """`pending` holds the rows of trials with no target yet. They only lower the variance."""
        self._space, self._count = space, len(data.rows)
        self._length_scales = settings.length_scales[space.column_of_feature]
        self._joint, self._additive, noise = settings.variances
        self._scaled, self._waves = self._inputs(np.vstack([data.rows, pending]))
        covariance = self._covariance(self._scaled, self._waves)
        covariance += np.diag(noise * np.append(data.doubts, np.ones(len(pending))) + _JITTER)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        self._whitened_targets = self._whitening[: self._count, : self._count] @ data.targets

    def predict(self, rows: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation at each row."""
        scaled, waves = self._inputs(rows)
        whitened = self._covariance(scaled, waves) @ self._whitening.T
        prior = self._joint + self._additive * (waves**2).sum(axis=1) + _MEAN_VARIANCE
        variance = np.maximum(prior - (whitened**2).sum(axis=1), _JITTER)
        return whitened[:, : self._count] @ self._whitened_targets, np.sqrt(variance)

    def _inputs(self, rows: Array) -> tuple[Array, Array]:
        features = self._space.features(rows)
        return features / self._length_scales, _waves(self._space, rows, features)

    def _covariance(self, scaled: Array, waves: Array) -> Array:
        joint = self._joint * _closeness(scaled, self._scaled)
        additive: Array = self._additive * (waves @ self._waves.T)
        return joint + additive + _MEAN_VARIANCE


def fitted(space: Space, settings: Settings, data: Data) -> Settings:
    """Settings under which the data are more probable."""
    centres = Settings.initial(len(space)).logs
    widths = [_LENGTH_SCALE_WIDTH] * len(space)
    widths += [_JOINT_SIGNAL_WIDTH, _ADDITIVE_SIGNAL_WIDTH, _NOISE_WIDTH]
    features = space.features(data.rows)
    waves = _waves(space, data.rows, features)
    additive = waves @ waves.T
    momentum = squares = np.zeros(len(centres))
    for step in range(1, _STEPS + 1):
        of_prior = (centres - settings.logs) / np.square(widths)
        gradient = _gradient(space, settings, data, features, additive) + of_prior
        momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
        squares = _SQUARES_MOMENTUM * squares + (1 - _SQUARES_MOMENTUM) * gradient**2
        size = np.sqrt(squares / (1 - _SQUARES_MOMENTUM**step)) + _JITTER
        settings = Settings(settings.logs + _STEP_SIZE * momentum / (1 - _MOMENTUM**step) / size)
    return settings


def _gradient(
    space: Space, settings: Settings, data: Data, features: Array, additive: Array
) -> Array:
    """Of the logarithm of the marginal likelihood, by each of the settings' logarithms."""
    joint_variance, additive_variance, noise_variance = settings.variances
    scaled = features / settings.length_scales[space.column_of_feature]
    joint = joint_variance * _closeness(scaled, scaled)
    additive, noise = additive_variance * additive, noise_variance * data.doubts
    precision = np.linalg.inv(joint + additive + _MEAN_VARIANCE + np.diag(noise + _JITTER))
    weights = precision @ data.targets
    surprise = np.outer(weights, weights) - precision
    by_pair = surprise * joint
    by_feature = by_pair.sum(axis=1) @ scaled**2 - (scaled * (by_pair @ scaled)).sum(axis=0)
    by_length_scale = np.bincount(space.column_of_feature, by_feature)
    by_variance = [by_pair.sum(), (surprise * additive).sum(), surprise.diagonal() @ noise]
    return np.array([*by_length_scale, *by_variance])


def _waves(space: Space, rows: Array, features: Array) -> Array:
    """The functions of which the additive part is a weighted sum.

    They are cosines of each number, each choice by itself, and how near to the edges a point lies.
    """
    angles = np.pi * features[:, ~space.is_one_hot, None] * _FREQUENCIES
    cosines = np.cos(angles.astype(np.float32)) * (_COSINE_WEIGHT / _FREQUENCIES)
    choices = features[:, space.is_one_hot] > 0
    each = np.hstack([cosines.reshape(len(rows), -1), choices]) / math.sqrt(len(space))
    nearness = (space.edges(rows, _EDGE_SHARPNESS) - _USUAL_EDGE).sum(axis=1)
    return np.column_stack([each, _EDGE_WEIGHT * nearness])


def _closeness(some: Array, others: Array) -> Array:
    halved_squares = (some**2).sum(axis=1)[:, None] / 2 + (others**2).sum(axis=1) / 2
    closeness: Array = np.exp(np.minimum(some @ others.T - halved_squares, 0))
    return closeness
