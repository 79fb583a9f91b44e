"""Task files for lm-evaluation-harness, with local data."""

import json
import os

import yaml

# `datasets` reports each load to its server, for local files too. It reads this variable when it is imported.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


def build_metric_list(*names):
    return [{"metric": name, "higher_is_better": True} for name in names]


def write_task(directory, name, documents, examples=None, **settings):
    """Write NAME.yaml and its data, and return the former's path. `examples` are the few-shot split."""
    data_files = {}
    for split, rows in {"test": documents, "train": examples or documents}.items():
        data_files[split] = str(directory / f"{name}.{split}.jsonl")
        with open(data_files[split], "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": data_files, "cache_dir": str(directory / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
    }
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(config | settings))
    return path


def write_choice_task(directory, name, documents, examples=None, **settings):
    """Write a task whose documents have `question`, `choices` and `label`, scored by the choices' text as in ARC."""
    defaults = {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": build_metric_list("acc", "acc_norm"),
    }
    return write_task(directory, name, documents, examples, **defaults | settings)


def write_last_word_task(directory, name, texts):
    """Write a task like LAMBADA."""
    documents = [{"start": text[: text.rindex(" ")], "end": text[text.rindex(" ") :]} for text in texts]
    return write_task(
        directory,
        name,
        documents,
        output_type="loglikelihood",
        doc_to_text="start",
        doc_to_target="end",
        metric_list=build_metric_list("acc", "perplexity"),
    )


def evaluate_with_harness(model, directory, tasks, **options):
    """Return the harness's own metrics, by task and name."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(directory), include_defaults=False)
    output = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)
    return {
        (task, key.removesuffix(",none")): value
        for task, row in output["results"].items()
        for key, value in row.items()
        if key.endswith(",none") and "_stderr" not in key
    }
