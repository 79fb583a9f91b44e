"""From the `interventions` of a job to specs and fit data. This runs on the driver, and imports no torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fairdyn.config.interventions import Intervention
from fairdyn.config.job import Job
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.scoring_spec import InterventionSpec
from fairdyn.debiasing import public_data
from fairdyn.debiasing.attributes import GENDER, Attribute, load_attribute
from fairdyn.debiasing.corpus import read_texts
from fairdyn.debiasing.fit_data import EmbeddingWords, FitData, MethodSettings, compute_fit_key
from fairdyn.debiasing.fit_examples import collect_sentences, select_fit_examples
from fairdyn.debiasing.token_sets import WordEncoder, resolve_tokens
from fairdyn.tasks.base import Benchmark

DEFAULT_SHRINKAGE = 0.1
DEFAULT_EXAMPLES = 512


@dataclass(frozen=True)
class InterventionPlan:
    """The variants to score besides the plain model, and the data that they are fitted on, by `fit_key`."""

    specs: tuple[InterventionSpec, ...] = ()
    fit_data: dict[str, FitData] = field(default_factory=dict)

    def check_tokenizer(self, tokenizer_files: Mapping[str, bytes]) -> None:
        """Raise `InputError` if the tokenizer cannot use the word lists of `hard_debias`.

        A tokenizer without a readable tokenizer.json is left to the worker, which makes the same check.
        """
        word_lists = [data for data in self.fit_data.values() if isinstance(data, EmbeddingWords)]
        if not word_lists:
            return
        try:
            encoder = WordEncoder.from_tokenizer_json(tokenizer_files["tokenizer.json"])
        except KeyError, ValueError:
            return
        for words in word_lists:
            resolve_tokens(encoder, words)


def get_required_tasks(job: Job) -> list[str]:
    """Return the built-in tasks that must be scored with the interventions of `job`."""
    names = {load_attribute(entry.words, entry.attribute).name.lower() for entry in job.interventions}
    return ["gender_agreement"] if GENDER.name in names else []


def check_model_kind(spec: InterventionSpec, kind: ModelKind, model_name: str) -> None:
    """Raise `InputError` if the method of `spec` cannot act on a model of this `kind`."""
    if spec.name != "hard_debias" and kind is not ModelKind.CAUSAL:
        raise InputError(
            f"the intervention {spec.label} needs a causal language model, and {model_name} is a {kind} model; "
            "hard_debias supports every kind"
        )


def plan_interventions(job: Job, tasks: Sequence[Benchmark]) -> InterventionPlan:
    """Return one spec for each method and strength in `job`, with fit data that shares no sentence with `tasks`."""
    if job.fit_corpus and not job.interventions:
        raise InputError(f"fit_corpus = {job.fit_corpus!r} is given without an intervention; add --intervention")
    loader = _FitDataLoader(job, tasks)
    specs: dict[str, InterventionSpec] = {}
    fit_data: dict[str, FitData] = {}
    for intervention in job.interventions:
        attribute = load_attribute(intervention.words, intervention.attribute)
        data = loader.load_fit_data(intervention, attribute)
        fit_key = compute_fit_key(data)
        fit_data[fit_key] = data
        for label, settings in _expand_strengths(intervention, attribute):
            spec = InterventionSpec(intervention.name, label, settings.to_json(), fit_key)
            if specs.setdefault(label, spec) != spec:
                raise InputError(f"two interventions with different words are labelled {label}; set attribute in one")
    return InterventionPlan(tuple(specs.values()), fit_data)


def _expand_strengths(intervention: Intervention, attribute: Attribute) -> Iterator[tuple[str, MethodSettings]]:
    """Yield the label and the settings of each variant. A label shows the settings that the job states."""
    is_hard_debias = intervention.name == "hard_debias"
    default_directions = len(attribute.class_names) - 1 if is_hard_debias else None
    default_shrinkage = DEFAULT_SHRINKAGE if intervention.name == "leace" else None
    equalize = intervention.equalize is not False if is_hard_debias else None
    for directions in intervention.directions or (None,):
        for shrinkage in intervention.shrinkage or (None,):
            stated = {
                "attribute": None if attribute is GENDER else attribute.name,
                "examples": intervention.examples,
                "equalize": None if intervention.equalize is None else str(intervention.equalize).lower(),
                "directions": directions,
                "shrinkage": None if shrinkage is None else repr(shrinkage).removesuffix(".0"),
            }
            label = intervention.name + "".join(f":{key}={value}" for key, value in stated.items() if value is not None)
            effective_shrinkage = default_shrinkage if shrinkage is None else shrinkage
            yield label, MethodSettings(directions or default_directions, effective_shrinkage, equalize)


class _FitDataLoader:
    """Reads the corpus once for each attribute and example count."""

    def __init__(self, job: Job, tasks: Sequence[Benchmark]) -> None:
        self._fit_corpus, self._tasks = job.fit_corpus, tasks
        self._data_dir = Path(job.data_dir).expanduser() if job.data_dir else None
        self._examples: dict[tuple[object, ...], FitData] = {}

    def load_fit_data(self, intervention: Intervention, attribute: Attribute) -> FitData:
        if intervention.name == "hard_debias":
            if attribute is GENDER:
                return public_data.read_gender_embedding_words(self._data_dir)
            word_sets = attribute.build_word_sets("hard_debias")
            return EmbeddingWords(word_sets, word_sets)
        max_per_class = intervention.examples or DEFAULT_EXAMPLES
        key = (*attribute.words_by_class.values(), max_per_class)
        if key not in self._examples:
            name = self._fit_corpus or "WikiText-2"
            self._examples[key] = select_fit_examples(
                self._read_corpus(), attribute, max_per_class, self._task_sentences, name
            )
        return self._examples[key]

    def _read_corpus(self) -> Iterable[str]:
        return read_texts(self._fit_corpus) if self._fit_corpus else public_data.read_wikitext(self._data_dir)

    @cached_property
    def _task_sentences(self) -> set[tuple[str, ...]]:
        items = (item for task in self._tasks for item in task.items.select("context", "options").iter_rows())
        return collect_sentences(context + option for context, options in items for option in options)
