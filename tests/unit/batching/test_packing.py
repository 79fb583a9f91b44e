from hypothesis import given
from hypothesis import strategies as st

from tests.support.trees import build_tree


@given(st.lists(st.tuples(st.integers(0, 600), st.integers(1, 300)), min_size=1, max_size=25))
def test_blocks_hold_each_node_with_all_its_ancestors(branches):
    tree = build_tree(branches)
    slots = [(node, keys) for group in tree.blocks.groups for nodes, keys in zip(*group) for node in nodes]
    for node, output_index in enumerate(tree.blocks.output_indices):
        query, keys = slots[output_index]
        visible = keys[(keys >= 0) & (keys <= node) & (node < tree.subtree_ends[keys])]
        assert query == node
        assert tree.positions[visible].tolist() == list(range(tree.positions[node] + 1))
