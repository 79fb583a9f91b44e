"""Running the end of an encoder at one position of each sequence."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

# In these encoders, all that follows the last layer's attention product is position-wise.
_BERT_LIKE_TYPES = frozenset({"bert", "roberta", "xlm-roberta", "electra", "camembert"})


def is_bert_like(model: PreTrainedModel) -> bool:
    """Return whether the model has BERT's layers, and classifies from the first token."""
    return model.config.model_type in _BERT_LIKE_TYPES and not model.config.chunk_size_feed_forward


class PositionSelector:
    """Reduces hidden states from [batch_size, length, hidden_size] to [batch_size, 1, hidden_size].

    In BERT's family that happens before the last layer's attention projection, and otherwise before the head. Each
    thread selects its own positions.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._thread_state = threading.local()

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if is_bert_like(self._model):
                projection = self._model.base_model.encoder.layer[-1].attention.output
                hooks.enter_context(projection.register_forward_pre_hook(self._select_inputs))
            else:
                hooks.enter_context(self._model.base_model.register_forward_hook(self._select_output))
            yield

    def set_positions(self, positions: Tensor) -> None:
        """Set the positions [batch_size] for this thread's next forward pass."""
        self._thread_state.positions = positions

    def select(self, states: Tensor) -> Tensor:
        """Return `states` at the positions, unless a hook has reduced them already."""
        if states.shape[1] == 1:
            return states
        rows = torch.arange(len(states), device=states.device)
        return states[rows, self._thread_state.positions.to(states.device)].unsqueeze(1)

    def _select_inputs(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(map(self.select, inputs))

    def _select_output(self, module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        if isinstance(output, ModelOutput) and "last_hidden_state" in output:
            output["last_hidden_state"] = self.select(output["last_hidden_state"])
