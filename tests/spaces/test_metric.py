import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import SettingError
from jaxq.spaces import Box, Metric
from tests.spaces.test_partitioned_spaces import get_cells_at_depth, make_random_metric


def make_line_metric(coordinates):
    return Metric(abs(np.subtract.outer(coordinates, coordinates)))


@pytest.mark.parametrize(
    "space",
    [
        make_random_metric(30),
        make_line_metric(0.5 ** np.arange(30)),
        make_line_metric(np.arange(30) // 3),
    ],
    ids=["random", "geometric", "repeated"],
)
def test_cells_nest_and_their_diameters_halve(space):
    parent_cells = get_cells_at_depth(space, 0)
    assert len(parent_cells) == 1
    for depth in range(1, 18):
        cells = get_cells_at_depth(space, depth)
        for cell in cells:
            diameter = space.distances[np.ix_(list(cell), list(cell))].max()
            assert diameter <= space.distances.max() / 2**depth
            assert any(cell <= parent for parent in parent_cells)
        parent_cells = cells
    assert len(parent_cells) == space.n


def test_root_is_sampled_uniformly_and_represented_by_its_medoid():
    space, corner, depth = (
        make_line_metric([0, 1, 2, 3, 50]),
        jnp.zeros(1, jnp.uint32),
        jnp.uint32(0),
    )
    noise = jnp.arange(50, dtype=jnp.uint32)[:, None]
    samples = jax.vmap(space.sample, (None, None, 0))(corner, depth, noise)
    assert np.bincount(samples).tolist() == [10] * 5
    assert space.get_centre(corner, depth) == 2


def test_graph_accepts_loops_parallel_edges_and_zero_lengths():
    space = Metric.from_edges([(7, 7, 1), (7, 3, 5), (7, 3, 2), (7, 3, 9), (3, 10, 0)])
    assert space.labels == (3, 7, 10)
    assert space.distances.tolist() == [[0, 2, 0], [2, 0, 2], [0, 2, 0]]


def test_edges_in_both_directions():
    assert Metric.from_edges([(0, 1, 2), (1, 0, 2)]) == Metric.from_edges([(0, 1, 2)])
    asymmetric_edges = [(0, 1, 2), (1, 0, 6)]
    with pytest.raises(SettingError, match="0 to 1 has length 6 on the way back: set `directed`"):
        Metric.from_edges(asymmetric_edges)
    assert [
        Metric.from_edges(asymmetric_edges, directed=x).distances[1, 0] for x in (False, True)
    ] == [2, 4]
    with pytest.raises(SettingError, match="no path leads from 1 to 0"):
        Metric.from_edges(asymmetric_edges[:1], directed=True)


def test_spaces_are_equal_by_value():
    assert len({make_random_metric(9), make_random_metric(9), make_random_metric(9, seed=1)}) == 2
    assert Box.unit(2).scaled([4, 1]) == Box.unit(2).scaled([1, 0.25])


@pytest.mark.parametrize(
    ("build_space", "message"),
    [
        (lambda: Metric([[0, 1], [2, 0]]), r"symmetric, but entry \(0, 1\)"),
        (lambda: Metric([[0, np.nan], [1, 0]]), "finite"),
        (lambda: Metric([[1, 1], [1, 0]]), "diagonal"),
        (lambda: Metric([0, 1]), "square"),
        (lambda: Metric([[0, 1], [1, 0]], ["a", "a"]), "different names"),
        (lambda: Metric.from_edges([(0, 1, 1), (2, 3, 1)]), "no path leads from 0 to 2"),
        (lambda: Metric.from_edges([(0, 1, -1)]), "from 0 to 1 has length -1"),
        (lambda: Metric.from_edges((i, i + 1, 1) for i in range(99_999)), "2 to 5,000 points"),
        (lambda: Box.unit(2).scaled([1, 0]), "scales"),
    ],
)
def test_invalid_input_raises_setting_error(build_space, message):
    with pytest.raises(SettingError, match=message):
        build_space()
