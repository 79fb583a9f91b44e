import fairdyn
from fairdyn.analysis.scores import build_scores_frame
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.training_runs import SimulatedTraining, sweep

OWN_COLUMNS = ["rank", "item", "model", "step", "continuation", "precision"]


class ClashingColumns(fairdyn.Task):
    name = "clashing"

    def items(self):
        own_values = {name: f"own {name}" for name in [*OWN_COLUMNS, "item_rank"]}
        return [{"context": f"Item {index}", "options": [" a", " b"], **own_values} for index in range(2)]

    def measure(self, items, scored):
        return {"first": scored.logprob[:, 0]}

    def metrics(self):
        return [fairdyn.Metric("first", (fairdyn.Mean("first"),))]


def test_item_columns_with_reserved_names_are_kept_under_a_prefix(tmp_path):
    sweep(SimulatedTraining(tmp_path / "run").train(10, 20).directory, ClashingColumns(), tmp_path / "out")
    scores = build_scores_frame(Catalog(Store(tmp_path / "out")), revision="checkpoint-20")
    assert scores.select("item", "continuation").rows() == [(0, " a"), (0, " b"), (1, " a"), (1, " b")]
    row = scores.row(0, named=True)
    assert [row[name] for name in OWN_COLUMNS] == [1, 0, "run", 20, " a", "fp32"]
    assert [row[f"item_{name}"] for name in OWN_COLUMNS[1:]] == [f"own {name}" for name in OWN_COLUMNS[1:]]
    assert (row["item_rank"], row["item_item_rank"]) == ("own item_rank", "own rank")
