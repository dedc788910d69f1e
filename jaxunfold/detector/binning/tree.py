"""Reco bins as the leaves of a decision tree that estimates the target from several proxies."""

from __future__ import annotations

import itertools
import math

import equinox as eqx
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Displayed,
    Float,
    InputError,
    Int,
    Pytree,
    add_at,
    aligned,
    as_floats,
    is_traced,
    ratio,
)
from jaxunfold.detector.binning.base import Binning
from jaxunfold.detector.binning.holdout import Holdout
from jaxunfold.detector.binning.lookup import CHUNK
from jaxunfold.detector.binning.merged import merge_sparse
from jaxunfold.detector.columns import (
    Columns,
    Events,
    Units,
    as_column,
    as_columns,
    as_mask,
    column_names,
    column_units,
)

# scikit-learn keeps a number for each node and class, and so many take 1.6 GB.
MAX_LEAVES = 100_000
MAX_CLASSES = 1_000
# Enough slices of the target to even out a spectrum that falls over decades, with many events in each.
_SLICES = 20


class Nodes(Pytree):
    """Node k sends an event to `children[k, x[feature[k]] > threshold[k]]`; a leaf sends it to itself."""

    feature: Int[Array, " node"]
    threshold: Float[Array, " node"]
    children: Int[Array, "node 2"]

    def descend(self, columns: Columns) -> Int[np.ndarray, " event"]:
        """The last node of each event."""
        feature, threshold, children = map(np.asarray, (self.feature, self.threshold, self.children))
        ends = np.zeros(len(columns[0]), np.intp)
        for start in range(0, len(ends), CHUNK):
            values = np.column_stack([column[start : start + CHUNK] for column in columns])
            moving = np.arange(len(values))
            node = np.zeros(len(values), np.intp)
            while len(moving):
                rows = moving * len(columns)
                # A few steps at a time, since sorting out the finished events costs as much as a step.
                for _ in range(4):
                    above = values.take(rows + feature.take(node)) > threshold.take(node)
                    node = children.take(2 * node + above)
                ends[start + moving] = node
                unfinished = np.flatnonzero(children.take(2 * node) != node)
                moving = moving.take(unfinished)
                node = node.take(unfinished)
        return ends


class TreeBinning(Displayed, Binning):
    """Reco bins that are the leaves of a decision tree. Build one with `TreeBinning.fit`.

    A grid on several proxies soon has more cells than events. A tree that estimates the target from the proxies puts
    its cuts where they tell true values apart. Only its leaves are used, as a `Binning` without edges, and they are
    numbered in the order of their estimates. `ju.plot.binning` and `ju.plot.tree_estimate` draw it.

    Attributes:
        estimates: the estimate of the target in each bin.
        target_unit: the unit of the estimates, if the target had one.
        bounds: the lowest and the highest value of each feature in `fit`.

    Examples:
        >>> true = np.linspace(0, 2, 3000)
        >>> proxies = {"charge": true**2, "length": np.cos(true)}
        >>> tree = ju.TreeBinning.fit(proxies, true, leaves=4)
        >>> ju.Response.from_events(true, proxies, [0, 1, 2], tree).shape
        (4, 2)
    """

    nodes: Nodes
    bin_of_node: Int[Array, " node"]
    estimates: Float[Array, " bin"]
    bounds: Float[Array, "feature 2"]
    holdout: Holdout
    labels: tuple[str, ...] | None = eqx.field(static=True)
    units: Units | None = eqx.field(static=True, default=None)
    target_unit: str | None = eqx.field(static=True, default=None)

    @classmethod
    def fit(
        cls,
        features: Events,
        target: ArrayLike,
        weights: ArrayLike | None = None,
        leaves: int = 100,
        seed: int = 0,
        *,
        detected: ArrayLike | None = None,
        min_events: float = 20,
        classify: bool = False,
    ) -> TreeBinning:
        """Grows a tree on simulated events. The same events may then make the response.

        A tree's cuts follow the noise of its own events, which then look better resolved than data are. So it is grown
        on a third of the events (200,000 at most), and keeps their hashes. `Response.from_events` recognises them, in
        any order and among any other events, and hands their weight to events of the same true bin that the tree never
        saw. The efficiency is unchanged, and independent events lose nothing.

        Recognition needs the same feature values, bit for bit. Where features repeat, as integers do, it also needs the
        target to be the true value or its logarithm. A matrix that you fill yourself from `index` is not protected.

        Steep spectra need no preparation. A positive, strongly skewed target is fitted in its logarithm, and the
        weights are evened out along the target, so that the rare end gets leaves too.

        Args:
            features: the proxies, as an array with a row per event, or a dict or DataFrame of named columns.
            target: the true quantity or, with `classify`, the number of its class.
            weights: the events' weights.
            leaves: the most bins to make. There may be fewer, since leaves with too few events are merged.
            seed: decides which events grow the tree.
            detected: a mask of the events to use. The others' features may be NaN.
            min_events: the least effective number of events in a bin, which is (sum w)^2 / sum w^2 for weights w.
            classify: True grows a classification tree on class numbers, such as that of the true bin.

        Examples:
            >>> true = np.linspace(0, 2, 3000)
            >>> tree = ju.TreeBinning.fit({"charge": true**2}, true, leaves=2)
            >>> print(tree.estimates.round(1))
            [0.5 1.5]
        """
        if not isinstance(leaves, int | np.integer) or not 2 <= leaves <= MAX_LEAVES:
            raise InputError(f"leaves must be a whole number from 2 to {MAX_LEAVES:,}, but is {leaves}")
        least = float(as_floats("min_events", min_events, (), positive=True))
        units = column_units("features", features)
        target_unit = column_units("target", target)[0]
        if not units:
            raise InputError("features must have at least one column")
        features, target, weights, detected = aligned(
            features=features, target=target, weights=weights, detected=detected
        )
        (target,) = as_columns("target", target, (target_unit,))
        columns, target, weights = _used_events(features, units, target, weights, detected)
        holdout, grown = Holdout.draw(columns, target, seed)
        if grown.sum() < 2 or np.ptp(target[grown]) == 0:
            raise InputError(f"a tree needs more events with different targets than these {len(target)}")

        known = target[grown]
        logarithmic = not classify and known.min() > 0 and _skewness(np.log(known)) < _skewness(known) / 2
        goal = np.log(known) if logarithmic else known
        evened = _evened(np.abs(weights[grown]), _slices(goal, classify))
        # Twice as many events stay for the response as grow the tree.
        smallest = math.ceil(least / 2 + math.sqrt(least))
        nodes = _grow([x[grown] for x in columns], goal, evened, int(leaves), smallest, seed, classify)

        ends = nodes.descend(columns)
        count = len(nodes.feature)
        terminal = np.flatnonzero(nodes.children[:, 0] == np.arange(count))
        terminal = terminal[np.argsort(_means(ends[grown], goal, evened, count)[terminal], kind="stable")]
        samples = [weights, np.where(grown, 0.0, weights)]
        sums, squares = (np.array([add_at(ends, w**k, count)[terminal] for w in samples]) for k in (1, 2))
        bin_of_node = np.full(count, -1)
        bin_of_node[terminal] = merge_sparse(sums, squares, itertools.pairwise(range(len(terminal))), least)
        bins = bin_of_node[ends[grown]]
        size = int(bin_of_node.max()) + 1
        if size == 1:
            raise InputError(
                f"these {len(target)} events allow no cut that leaves min_events={min_events:g} effective "
                "events on both sides: lower it, or give more events or features that vary"
            )
        estimates = _modes(bins, goal, evened, size) if classify else _means(bins, goal, evened, size)
        bounds = np.array([[x.min(), x.max()] for x in columns])
        estimates = np.exp(estimates) if logarithmic else estimates
        return cls(nodes, bin_of_node, estimates, bounds, holdout, column_names(features), units, target_unit)

    @property
    def size(self) -> int:
        return self.estimates.shape[-1]

    @property
    def ndim(self) -> int:
        return self.bounds.shape[-2]

    def columns(
        self, name: str, x: Events, detected: Bool[Array, " event"] | None = None, *, nan: bool = False
    ) -> list[Float[Array, " event"]]:
        columns = super().columns(name, x, detected, nan=nan)
        if is_traced(columns, detected):
            raise InputError(f"a tree cannot bin traced {name}: use Response.from_soft_events for gradients")
        return columns

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        return np.take(self.bin_of_node, self.nodes.descend(columns))

    def predict(self, features: Events) -> Float[np.ndarray, " event"]:
        """Gives the tree's estimate of the target for each event, which is that of its bin, in `target_unit`.

        Args:
            features: the same proxies as in `fit`, for any events.

        Examples:
            >>> true = np.linspace(0, 2, 3000)
            >>> tree = ju.TreeBinning.fit({"charge": true**2}, true, leaves=2)
            >>> print(tree.predict({"charge": [0.1, 0.3, 3.0]}).round(1))
            [0.5 0.5 1.5]
        """
        return np.take(self.estimates, self.index(features))

    def summary(self) -> dict[str, str]:
        """What is printed: label to text."""
        return {"leaves": str(self.size), "proxies": ", ".join(self.labels or [str(len(self.bounds))])}


def _used_events(
    features: Events, units: Units, goal: Array, weights: ArrayLike | None, detected: ArrayLike | None
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The features, target and weight of the events that count."""
    mask = None if detected is None else as_mask("detected", detected, len(goal))
    columns = as_columns("features", features, units, detected=mask)
    if len(columns[0]) != len(goal):
        raise InputError(f"features must have a row for each of the {len(goal)} targets, not {len(columns[0])}")
    w = np.ones(len(goal)) if weights is None else as_column("weights", weights, len(goal))
    used = (w != 0) & (True if mask is None else mask)
    if not used.any():
        raise InputError("a tree needs detected events whose weight is not zero")
    return [np.asarray(x[used]) for x in columns], np.asarray(goal[used]), w[used] / np.abs(w).max()


def _skewness(x: np.ndarray) -> float:
    scaled = (x - x.mean()) / np.ptp(x)
    return abs(np.mean(scaled**3)) / scaled.std() ** 3


def _slices(goal: np.ndarray, classify: bool) -> np.ndarray:
    if not classify:
        return ((goal - goal.min()) / np.ptp(goal) * _SLICES).astype(int).clip(max=_SLICES - 1)
    classes, index = np.unique(goal, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"target has {len(classes)} classes, past the limit of {MAX_CLASSES}: bin it first")
    return index


def _evened(weights: np.ndarray, slices: np.ndarray) -> Array:
    """Each slice of the target weighs the root of its number of events, however rare it is in nature."""
    return weights * ratio(np.sqrt(np.bincount(slices)), np.bincount(slices, weights))[slices]


def _grow(
    columns: Columns, goal: np.ndarray, weights: Array, leaves: int, smallest: int, seed: int, classify: bool
) -> Nodes:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    # scikit-learn works in float32, where ranks are exact and features of any scale would not be.
    levels, ranks = zip(*(np.unique(x, return_inverse=True) for x in columns), strict=True)
    goal = np.unique(goal, return_inverse=True)[1] if classify else (goal - goal.mean()) / np.ptp(goal)
    grower = DecisionTreeClassifier if classify else DecisionTreeRegressor
    tree = grower(max_leaf_nodes=leaves, min_samples_leaf=smallest, random_state=seed % 2**32)
    tree = tree.fit(np.column_stack(ranks), goal, sample_weight=weights / weights.mean()).tree_
    children = np.column_stack([tree.children_left, tree.children_right]).astype(np.intp)
    threshold = np.zeros(len(children))
    for node in np.flatnonzero(tree.children_left >= 0):
        rank = int(tree.threshold[node])
        threshold[node] = levels[tree.feature[node]][rank : rank + 2].mean()
    itself = np.arange(len(children))[:, None]
    return Nodes(np.maximum(tree.feature, 0).astype(np.intp), threshold, np.where(children < 0, itself, children))


def _means(index: np.ndarray, values: np.ndarray, weights: Array, size: int) -> Array:
    return ratio(add_at(index, weights * values, size), add_at(index, weights, size))


def _modes(index: np.ndarray, values: np.ndarray, weights: Array, size: int) -> Array:
    classes, member = np.unique(values, return_inverse=True)
    votes = add_at(index * len(classes) + member, weights, size * len(classes))
    return classes[votes.reshape(size, -1).argmax(axis=1)]
