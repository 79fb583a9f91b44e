"""A transformers `Trainer` with a gradient-reversal adversary on the hidden states."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.debiasing.adversary import Adversary
from fairdyn.debiasing.attributes import Words, load_attribute
from fairdyn.debiasing.compat import keep_dataset_column
from fairdyn.debiasing.token_sets import WordEncoder, resolve_class_tokens
from fairdyn.models.compat import rename_stored_keys
from fairdyn.scoring.factory import detect_model_kind

log = logging.getLogger(__name__)

ADVERSARY_FILE = "adversary.pt"
_UNLABELED = -1
_IGNORED_TARGET = -100


class AdversarialTrainer(Trainer):
    """Trains a causal model or a classifier to hide an attribute from an adversary that reads its hidden states.

    The adversary's labels come from the attribute's words unless `attribute_column` is set. In a causal model, the
    state before each such word gets that word's class. In a classifier, an example whose words are all of one class
    gets that class. Logs gain `adversary_loss` and `adversary_accuracy`; `loss` remains the task's loss.

    Args:
        *args: The positional arguments of `transformers.Trainer`.
        adversary_weight: The factor on the reversed gradient. At 0 the adversary only observes.
        words: A mapping from class to words, or the path of a TOML file that holds one. The default is the English
            gendered pronouns. They need a tokenizer as `processing_class`.
        attribute_column: A column with the class index of each example or of each token; negative means unknown.
        class_count: The number of classes in `attribute_column`.
        layer: The index into the model's `hidden_states` that the adversary reads.
        adversary_learning_rate: The adversary's constant learning rate.
        **kwargs: The keyword arguments of `transformers.Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        adversary_weight: float = 1.0,
        words: Words | None = None,
        attribute_column: str | None = None,
        class_count: int = 2,
        layer: int = -1,
        adversary_learning_rate: float = 3e-3,
        **kwargs: Any,
    ) -> None:
        if not 0 <= adversary_weight < math.inf:
            raise InputError(f"adversary_weight must be finite and at least 0, got {adversary_weight}")
        if words is not None and attribute_column is not None:
            raise InputError("words and attribute_column are two sources of the adversary's labels; pass only one")
        if class_count < 2:
            raise InputError(f"class_count must be at least 2, got {class_count}")
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise InputError("AdversarialTrainer supports one process and DDP, but not DeepSpeed or FSDP")
        config = self.model.config.get_text_config()
        if not -config.num_hidden_layers - 1 <= layer <= config.num_hidden_layers:
            raise InputError(f"layer must be at most {config.num_hidden_layers} in magnitude, got {layer}")
        self.adversary_weight = adversary_weight
        self._attribute_column, self._class_count, self._layer = attribute_column, class_count, layer
        self._is_causal = detect_model_kind(self.model) is ModelKind.CAUSAL
        self._is_decoder = self._is_causal or any(getattr(part, "is_causal", False) for part in self.model.modules())
        if attribute_column is None:
            self._class_by_token = self._build_class_by_token(words)
        else:
            keep_dataset_column(self, attribute_column)
        self._adversary_learning_rate = adversary_learning_rate
        self._reset_adversary()

    def _build_class_by_token(self, words: Words | None) -> Tensor:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if tokenizer is None:
            raise InputError("AdversarialTrainer needs processing_class=tokenizer, or else attribute_column")
        attribute = load_attribute(words)
        self._class_count = len(attribute.class_names)
        vocab_size = max(len(tokenizer), self.model.config.get_text_config().vocab_size)
        class_by_token = torch.full((vocab_size,), _UNLABELED)
        for label, token_ids in enumerate(resolve_class_tokens(WordEncoder.from_tokenizer(tokenizer), attribute)):
            class_by_token[token_ids] = label
        return class_by_token.to(self.args.device)

    def _reset_adversary(self) -> None:
        self._adversary = Adversary(
            self.model.config.get_text_config().hidden_size,
            self._class_count,
            self._adversary_learning_rate,
            self.args.seed,
            self.args.device,
            lambda tensor: self.accelerator.reduce(tensor, "sum"),
        )
        self._totals_since_log = torch.zeros(3, dtype=torch.float64)  # states, summed loss, correct predictions
        self._labeled_count = self._batch_count = 0

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`. Resuming also restores the adversary and its optimizer."""
        self._reset_adversary()
        directory = resume_from_checkpoint
        if directory is True:
            directory = get_last_checkpoint(self.args.output_dir)
        if directory and (path := Path(str(directory), ADVERSARY_FILE)).is_file():
            self._adversary.load(path)
        elif directory:
            log.warning("%s has no %s, so the adversary starts untrained", directory, ADVERSARY_FILE)
        with self.model.register_load_state_dict_pre_hook(_rename_stored_tensors):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self._batch_count and not self._labeled_count:
            log.warning("0 states in %d batches had an attribute label: the adversary had no effect", self._batch_count)
        return output

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As `Trainer.save_model`. The adversary goes into a separate file, which `from_pretrained` ignores."""
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            self._adversary.save(Path(output_dir or self.args.output_dir, ADVERSARY_FILE))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """As `Trainer.log`, with the adversary's means since the last entry that had a training loss."""
        count, loss, correct = self._totals_since_log.tolist()
        if count and ("loss" in logs or "train_loss" in logs):
            logs.update(adversary_loss=loss / count, adversary_accuracy=correct / count)
            self._totals_since_log.zero_()
        super().log(logs, start_time)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> object:
        """As `Trainer.prediction_step`. Evaluation does not involve the adversary."""
        return super().prediction_step(model, self._drop_attribute_column(inputs), *args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, object]:
        """Return the task's loss, whose gradient in training includes the adversary's reversed gradient."""
        model_inputs = self._drop_attribute_column(inputs)
        if not model.training:
            return super().compute_loss(model, model_inputs, return_outputs, num_items_in_batch)
        loss, outputs = super().compute_loss(
            model, model_inputs | {"output_hidden_states": True}, True, num_items_in_batch
        )
        states, labels = self._select_labeled_states(outputs["hidden_states"][self._layer], inputs)
        with torch.autocast(states.device.type, enabled=False):
            totals = self._adversary.update(states, labels)
            if self.adversary_weight:
                weight = self.adversary_weight / self._get_accumulation_divisor(num_items_in_batch)
                loss = loss + weight * self._adversary.compute_reversal_term(states, labels).to(loss.device)
        self._totals_since_log += torch.tensor(totals)
        self._labeled_count += totals[0]
        self._batch_count += 1
        return (loss, outputs) if return_outputs else loss

    def _drop_attribute_column(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value for name, value in inputs.items() if name != self._attribute_column}

    def _get_accumulation_divisor(self, num_items_in_batch: Tensor | None) -> int:
        """Return the number of accumulated batches, unless `Trainer.training_step` divides the loss by it."""
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_token_mean = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = is_token_mean or self.compute_loss_func is not None
        return getattr(self, "current_gradient_accumulation_steps", 1) if is_scaled else 1

    def _select_labeled_states(self, hidden: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the rows of `hidden` [batch, length, hidden_size] that have a label, and their labels."""
        hidden = hidden.to(self.args.device)
        is_token = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
        labels = self._read_column(inputs) if self._attribute_column else self._label_by_words(inputs, is_token)
        if labels.ndim == 2:
            labels = labels.masked_fill(~is_token, _UNLABELED)
        else:
            # The state that a head reads: the first token's in an encoder, and the last token's in a decoder.
            positions = is_token.cumsum(1).argmax(1) if self._is_decoder else is_token.int().argmax(1)
            hidden = hidden[torch.arange(len(hidden)), positions]
        return hidden[labels >= 0], labels[labels >= 0]

    def _read_column(self, inputs: dict[str, Tensor]) -> Tensor:
        column = str(self._attribute_column)
        if column not in inputs:
            raise InputError(f"attribute_column {column!r} is not in the batch, which has {', '.join(inputs)}")
        labels, token_shape = inputs[column].long(), inputs["input_ids"].shape
        if labels.shape not in (token_shape, token_shape[:1]):
            raise InputError(f"{column} must have one label for each example or token, got shape {list(labels.shape)}")
        if labels.max() >= self._class_count:
            raise InputError(f"{column} holds the class {int(labels.max())}, and class_count is {self._class_count}")
        return labels

    def _label_by_words(self, inputs: dict[str, Tensor], is_token: Tensor) -> Tensor:
        classes = self._class_by_token[inputs["input_ids"]].masked_fill(~is_token, _UNLABELED)
        if self._is_causal:
            if "labels" in inputs:
                classes = classes.masked_fill(inputs["labels"] == _IGNORED_TARGET, _UNLABELED)
            return nn.functional.pad(classes[:, 1:], (0, 1), value=_UNLABELED)
        highest = classes.amax(1)
        is_mixed = ((classes >= 0) & (classes != highest[:, None])).any(1)
        return highest.masked_fill(is_mixed, _UNLABELED)


def _rename_stored_tensors(model: nn.Module, state_dict: dict[str, Tensor], *_: object) -> None:
    """Give the tensors of a checkpoint their names in memory, in place.

    `Trainer` loads a checkpoint without renaming. GPT-NeoX stores `lm_head` as `embed_out`, so a resumed Pythia would
    continue with its initial head.
    """
    if isinstance(model, PreTrainedModel):
        names = rename_stored_keys(model, list(state_dict), model.state_dict()) or {}
        state_dict.update({name: state_dict.pop(stored_name) for stored_name, name in names.items()})
