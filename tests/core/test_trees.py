import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steplens.core import trees

nodes = st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 2)), max_size=25)


@given(nodes, st.sampled_from([0, 1, 100]))
def test_tree_functions_agree_with_walking_up(monkeypatch, drawn, climbs):
    monkeypatch.setattr(trees, "_MAX_CLIMBS", climbs)
    parent = np.array([pick % (row + 1) - 1 for row, (pick, _) in enumerate(drawn)], np.int32)
    label = np.array([label for _, label in drawn], np.int32)
    rows = np.arange(len(drawn))

    def chain(row):
        return [] if row < 0 else [row, *chain(int(parent[row]))]

    sums = [sum(label[other] for other in rows if row in chain(other)) for row in rows]
    assert trees.subtree_sums(parent, label).tolist() == sums

    marked = [[up for up in chain(row) if label[up] == 1] or [-1] for row in rows]
    assert trees.nearest_ancestor(parent, label == 1, rows).tolist() == [each[0] for each in marked]
    assert trees.outermost_ancestor(parent, label == 1, rows).tolist() == [
        each[-1] for each in marked
    ]

    ids, examples = trees.path_ids(parent, label)
    paths = [tuple(label[chain(row)]) for row in rows]
    assert [paths[examples[identity]] for identity in ids] == paths
    assert len(examples) == len(set(paths))
