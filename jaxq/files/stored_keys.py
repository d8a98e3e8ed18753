"""The keys under which a state's arrays are saved. They stay the same when a field is renamed."""

from typing import Any

import jax

# For each class, the fields whose stored key is not their name.
_STORED_KEYS = {
    "Frame": {"observed": "seen", "miss_counts": "strays", "commit_count": "count"},
    # adamb
    "SampleStatistics": {"sample_count": "kept", "entry_list": "chain"},
    "EntryList": {"head": "newest", "first_inherited": "inherited"},
    "Regions": {"first_child": "finer", "parent": "whole", "group_counts": "families"},
    "TransitionCounts": {"next_entry": "older", "entry_count": "used"},
    # adaql-buffered
    "BufferedStatistics": {"play_count": "plays", "inactive_mask": "waiting"},
    # grid-ql, grid-mb and kernel-ucbvi
    "GridTable": {"max_trees": "places", "statistics": "tallies"},
    "GridModel": {"transition_counts": "arrivals", "is_stale": "stale"},
    "KernelModel": {
        "representative_count": "used",
        "terminal_weight": "ended",
        "transition_weights": "arrivals",
        "is_stale": "stale",
        "overflow_count": "refused",
    },
    # spaql
    "SearchState": {"first_split_cell_count": "first_split", "improvement_count": "improvements"},
    # forest
    "ForestMemory": {
        "moments": "scales",
        "tilings": "partitions",
        "basis": "waves",
        "inverse_step_sizes": "inertia",
    },
    "Moments": {
        "sample_count": "steps",
        "reward_deviation": "reward_size",
        "squared_td_error": "squared_error",
    },
    "Replay": {"transition_count": "added", "cursors": "at", "cache": "held"},
    "RunStatistics": {"run_count": "begun", "recent_mean": "recent", "max_reward": "best_reward"},
    "Tilings": {"densities": "cuts", "offsets": "shifts"},
    "CosineBasis": {"values": "heights", "fractions": "shares"},
    # zoom
    "ZoomMemory": {"arms": "choices", "is_sharing": "sharing"},
    "Arm": {
        "neighbour_index": "turn",
        "next_value": "ahead",
        "next_value_weight": "ahead_weight",
        "contrast": "shape",
        "next_position": "landing",
    },
    "Cell": {"next_value_variance": "ahead_variance", "probe_count": "probes"},
    "Calibration": {"observed": "seen", "steps": "usual"},
    "StepStatistics": {"continuation": "goes_on"},
}
_STORED_STATIC_KEYS = {"max_cells": "most_cells", "max_depth": "most_depth"}  # of a `Tree`


def get_stored_static_key(path: str) -> str:
    """The key in a file's header for the static field at a dotted `path`."""
    prefix, separator, name = path.rpartition(".")
    return prefix + separator + _STORED_STATIC_KEYS.get(name, name)


def get_stored_key(root: Any, path: tuple[Any, ...]) -> str:
    """The dotted key of the node that a pytree `path` reaches from `root`."""
    node, names = root, []
    for entry in path:
        name = jax.tree_util.keystr((entry,), simple=True)
        names.append(_STORED_KEYS.get(type(node).__name__, {}).get(name, name))
        children = jax.tree.leaves_with_path(node, is_leaf=lambda x, parent=node: x is not parent)
        node = dict(children)[(entry,)]
    return ".".join(names)


def get_stored_leaves(tree: Any, prefix: str) -> dict[str, Any]:
    """The leaves of a pytree, by their stored keys after `prefix`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {f"{prefix}.{get_stored_key(tree, path)}": leaf for path, leaf in leaves}
