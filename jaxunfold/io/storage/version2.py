"""Rewrites a document of format version 2 to version 3."""

from __future__ import annotations

import numpy as np

from jaxunfold.io.storage.documents import Node
from jaxunfold.results import STATISTICAL, Linearisation


def migrated(old: Node) -> Node:
    if isinstance(old, list):
        return list(map(migrated, old))
    if not isinstance(old, dict):
        return old
    node = {name: migrated(entry) for name, entry in old.items()}
    if "kind" not in node:
        return node
    if node.get("linearisation"):
        node["linearisation"] = _with_all_sources(node["linearisation"], node["covariance"])
    if node.get("refolding") and "growth" in (node.get("intervals") or ()):
        node["intervals"]["alpha"] = _alpha(node)
    if node["kind"] == "model":
        return _model(node)
    if node["kind"] == "fit" and node["model"]["kind"] == "linear model":
        return _without(node, "params", "parameter_covariance", "answers") | {"kind": "unfolding"}
    return node


def _without(node: Node, *entries: str) -> Node:
    return {name: entry for name, entry in node.items() if name not in entries}


def _alpha(node: Node) -> np.ndarray | float:
    """The mean one of the off region which a result's model may have, as count intervals now hold it."""
    if "alpha" in node:
        return node["alpha"].mean(-1, keepdims=True)
    parts = node.get("values", ()) if node["kind"] == "mapping" else map(node.get, ("parent", "model", "background"))
    return sum(map(_alpha, filter(None, parts)), 0.0)


def _with_all_sources(old: Node, covariance: np.ndarray) -> Node:
    """Version 2 did not store the statistical source, which is what its others leave of the covariance."""
    sources = old["sources"]
    parts = dict(zip(sources["keys"], sources["values"], strict=True))
    others = Linearisation(parts, old["shifts"], same_sign_shifts=old["turns"])
    keys, values = [STATISTICAL, *sources["keys"]], [covariance - others.covariance(), *sources["values"]]
    return _without(old, "shifts", "turns") | {
        "same_sign_shifts": old["turns"],
        "slopes": old["shifts"],
        "sources": sources | {"keys": keys, "values": values},
    }


def _model(old: Node) -> Node:
    """That of `unfold` was an ordinary one, with a spectrum and a likelihood that held its design."""
    spectrum, likelihood = old["spectrum"], old["likelihood"]
    if spectrum["kind"] != "linear modes":
        return _without(old, "held", "held_root")
    design = _without(spectrum, "bins", "assume") | _without(likelihood, "likelihood")
    modes = 0 * design["in_counts"]["modes"]
    design["bin_width_shift"] = {"kind": "affine map", "mean": design["bin_width_shift"], "modes": modes}
    return _without(old, "held", "held_root", "regularizer", "spectrum", "hessian_free") | {
        "kind": "linear model",
        "likelihood": likelihood["likelihood"],
        "assume": spectrum["assume"],
        "bins": spectrum["bins"],
        "design": design | {"kind": "design", "held": old["held"], "held_root": old["held_root"]},
    }
