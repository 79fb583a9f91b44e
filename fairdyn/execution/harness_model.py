"""fairdyn's scorer as the model `fairdyn` of lm-evaluation-harness. Importing this module registers it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import lm_eval.models  # noqa: F401  The harness registers its own models only while its registry is empty.
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from fairdyn.batching.encoding import TOKEN, Encoded
from fairdyn.batching.rolling import combine_windows, split_into_windows
from fairdyn.checkpoints.discovery import ModelDiscovery
from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.sidecars import Sidecars
from fairdyn.config.job import Model
from fairdyn.core.errors import FairdynError, InputError
from fairdyn.execution.resident_model import write_sidecars
from fairdyn.scoring.factory import Scorer

# The strings of a request (None for a window of a document), its context's tokens and its continuation's tokens.
type _TokenizedRequest = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("fairdyn")
class HarnessModel(TemplateLM):
    """Takes the arguments of the harness's `hf` model that log-likelihood tasks need, and tokenizes as it does.

    Args:
        pretrained: The Hub id or directory of a causal model or of a PEFT adapter.
        revision: The branch, tag or commit of `pretrained`.
        peft: An adapter to apply to `pretrained`.
        tokenizer: A Hub id or directory. The default is the model's own.
        precision: As for `fairdyn.Scorer`.
        dtype: `float32` selects the precision `fp32`. Other values leave `precision` as it is.
        device: A torch device. The CPU is used if there is no GPU.
        max_length: The context length, if shorter than the model's.
        add_bos_token: Whether to add the start token. The default is the tokenizer's habit.
        batch_tokens: The most tokens in one forward pass.
        batch_size: Ignored, since batches are measured in tokens.
        max_batch_size: Ignored likewise.
    """

    def __init__(
        self,
        pretrained: str,
        revision: str | None = None,
        peft: str | None = None,
        tokenizer: str | None = None,
        precision: str = "auto",
        dtype: str = "auto",
        device: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        batch_tokens: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        if unsupported:
            raise InputError(f"the model fairdyn does not take {', '.join(unsupported)} in --model_args")
        with _open_revision(pretrained, revision) as source:
            self.scorer = Scorer(
                peft or source,
                "fp32" if precision == "auto" and dtype in ("float", "float32") else precision,
                base=source if peft else None,
                tokenizer=tokenizer or (source if peft else None),
                device=device if torch.cuda.is_available() else "cpu",
                batch_tokens=batch_tokens,
            )
        if not isinstance(self.scorer, Scorer):
            raise InputError(f"{pretrained} is a masked model, and lm-evaluation-harness needs a causal one")
        self.tokenizer = self.scorer.tokenizer
        self.max_length = min(max_length or self.scorer.context_length, self.scorer.context_length)
        self._tokenizer_source = tokenizer or pretrained
        if add_bos_token is not None:
            self.tokenizer.add_bos_token = add_bos_token

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer_source.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(self, requests: Sequence[_TokenizedRequest], **_: object) -> list[tuple[float, bool]]:
        scored = np.array([len(continuation) for _, _, continuation in requests], np.int32)
        if len(invalid := np.flatnonzero((scored == 0) | (scored > self.max_length))):
            index = int(invalid[0])
            raise InputError(
                f"the continuation of {requests[index][0]} has {scored[index]} tokens; it needs 1 to {self.max_length}"
            )
        sequences = [context + continuation for _, context, continuation in requests]
        encoded = Encoded(
            [np.array(tokens[-self.max_length - 1 :], TOKEN).tobytes() for tokens in sequences],
            scored,
            np.array([len(tokens) > self.max_length + 1 for tokens in sequences], bool),
        )
        scores = self.scorer.run(encoded)
        return list(zip(scores.logprob.tolist(), scores.greedy.tolist()))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = ([self.prefix_token_id, *self.tok_encode(request.args[0])] for request in requests)
        windows = split_into_windows(documents, self.max_length)
        return combine_windows(self.scorer.run(windows.encoded).get_columns(), windows.starts)["logprob"].tolist()

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        names = sorted({str(request.task_name) for request in requests})
        raise InputError(
            f"{', '.join(names)}: generation tasks (output_type generate_until) need --model hf; "
            "the model fairdyn scores log-likelihoods only"
        )


@contextmanager
def _open_revision(model: str, revision: str | None) -> Iterator[str]:
    """Yield a source that holds the revision's own weights, which `from_pretrained` does not find on every branch."""
    if revision in (None, "main"):
        yield model
        return
    sidecars: Sidecars = {}
    discovery = ModelDiscovery(Model(path=model, revisions=str(revision)), Access(), sidecars)
    checkpoint = discovery.list_checkpoints(model)[-1]
    if checkpoint.excluded or checkpoint.base:
        raise InputError(
            f"revision {revision} of {model} cannot be scored: {checkpoint.excluded or 'it is an adapter'}"
        )
    with write_sidecars(checkpoint, sidecars.__getitem__) as directory:
        for file in checkpoint.weights:
            path = file.path or hf_hub_download(checkpoint.origin, file.name, revision=checkpoint.commit)
            Path(directory, Path(file.name).name).symlink_to(path)
        yield directory


def main() -> None:
    """Run the harness's command line with the model `fairdyn` registered."""
    try:
        cli_evaluate()
    except FairdynError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
