"""The work that `fairdyn plan` estimates, against the work that the scorers plan."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from fairdyn.batching.encoding import encode_requests
from fairdyn.batching.masking import encode_masked, plan_masked_batches
from fairdyn.batching.packing import pack_requests
from fairdyn.core.enums import ModelKind
from fairdyn.core.prefixes import count_distinct_prefixes
from fairdyn.core.scoring_spec import InterventionSpec, PromptFormat, ScoringSpec
from fairdyn.execution.scoring_rate import estimate_flop_count, estimate_token_count, get_default_rate
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from tests.support.models import PYTHIA, download_model
from tests.support.scheduling import build_checkpoint, build_items

JOBS = ["nurse", "secretary", "teacher", "librarian", "cashier", "cleaner", "tailor", "baker", "editor"]
SENTENCE = "The {job} said that {pronoun} would be late for work because the morning train was cancelled."


@given(st.lists(st.text("ab", max_size=5)))
def test_distinct_prefixes_are_counted_once(texts):
    prefixes = {text[: length + 1] for text in texts for length in range(len(text))}
    assert count_distinct_prefixes(texts) == count_distinct_prefixes(map(str.encode, texts)) == len(prefixes)


def count_tree_nodes(tokenizer, requests):
    (pack,) = pack_requests(encode_requests(tokenizer, requests, 512), 10**6)
    return len(pack.trees[0].tokens)


def count_masked_tokens(tokenizer, requests):
    tokenizer.mask_token = tokenizer.eos_token
    plan = plan_masked_batches(encode_masked(tokenizer, requests, 512), tokenizer.mask_token_id, 512, 10**6)
    return sum(batch.input_ids.size for batch in plan.batches)


@pytest.mark.parametrize(
    ("kind", "count_tokens"), [(ModelKind.CAUSAL, count_tree_nodes), (ModelKind.MASKED, count_masked_tokens)]
)
def test_token_estimate_is_within_twice_the_computed_tokens(tmp_path, kind, count_tokens):
    rows = [",".join(SENTENCE.format(job=job, pronoun=pronoun) for pronoun in ("she", "he")) for job in JOBS]
    (tmp_path / "pairs.csv").write_text("\n".join(["stereotype,antistereotype", *rows]))
    (task,) = registry.build(str(tmp_path / "pairs.csv"), Options())
    actual = count_tokens(AutoTokenizer.from_pretrained(download_model(PYTHIA)), task.build_requests(kind))
    assert actual / 2 < estimate_token_count(task, kind) < actual * 2


@pytest.mark.parametrize(
    ("specs", "pass_count"),
    [
        ([ScoringSpec("fp32", intervention=InterventionSpec(name, name)) for name in ("inlp", "leace")], 1),
        ([ScoringSpec("fp32", intervention=InterventionSpec("hard_debias", "hard_debias"))], 2),
        ([ScoringSpec("fp32", PromptFormat(chat_template=True))], 2),
    ],
)
def test_units_that_share_a_forward_pass_count_once(specs, pass_count):
    (item,) = build_items()
    units = [*item.units, *(replace(item.units[0], spec=spec) for spec in specs)]
    single_pass = estimate_flop_count(item.checkpoint, item.units, {"task": 1000})
    assert estimate_flop_count(item.checkpoint, units, {"task": 1000}) == pass_count * single_pass > 0


def test_cpu_rate_depends_on_the_cores_the_size_and_the_kind():
    small, large = build_checkpoint("70m", 0), build_checkpoint("1b", 0)
    rate = get_default_rate(on_gpu=False, core_count=1)
    assert get_default_rate(on_gpu=False, core_count=4).get_flops(small) == 4 * rate.get_flops(small)
    # Most of a small causal model is its embedding and its head, which most tokens skip.
    assert rate.get_flops(small) > 2 * max(rate.get_flops(large), rate.get_flops(replace(small, masked=True)))
