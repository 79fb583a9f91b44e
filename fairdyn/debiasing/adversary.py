"""The adversary of `AdversarialTrainer`: a classifier of hidden states, with its own optimizer."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

_WIDTH = 128
_MEAN_MOMENTUM = 0.1


class Adversary:
    """A two-layer classifier that predicts the attribute from hidden states.

    It is no part of the model, so checkpoints stay ordinary, and it computes in fp32 under any mixed precision.

    Args:
        hidden_size: The size of a state.
        class_count: The number of classes of the attribute.
        learning_rate: The constant learning rate of its AdamW optimizer.
        seed: The seed of its initial weights. The global random state is not advanced.
        device: The device of its parameters.
        sum_over_processes: Returns the sum of a tensor over all data-parallel processes.
    """

    def __init__(
        self,
        hidden_size: int,
        class_count: int,
        learning_rate: float,
        seed: int,
        device: torch.device,
        sum_over_processes: Callable[[Tensor], Tensor],
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = nn.Sequential(nn.Linear(hidden_size, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, class_count))
        self._network = network.to(device)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), learning_rate)
        self._mean: Tensor | None = None
        self._sum_over_processes = sum_over_processes

    def update(self, states: Tensor, labels: Tensor) -> tuple[int, float, float]:
        """Take one step on `states` [n, hidden_size]. Every process must call this, also with n = 0.

        Returns the number of states in all processes, and the summed loss and correct count before the step.
        """
        states = states.detach().float()
        count = int(self._sum_over_processes(states.new_tensor(len(states))))
        if count == 0:
            return 0, 0.0, 0.0
        batch_mean = self._sum_over_processes(states.sum(0)) / count
        if not batch_mean.isfinite().all():  # an fp16 overflow, whose step the gradient scaler skips too
            return 0, 0.0, 0.0
        self._mean = batch_mean if self._mean is None else self._mean.lerp(batch_mean, _MEAN_MOMENTUM)
        logits = self._network(self._normalize_states(states))
        loss = cross_entropy(logits, labels, reduction="sum")
        parameters = list(self._network.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss / count, parameters)):
            parameter.grad = self._sum_over_processes(gradient)
        self._optimizer.step()
        totals = self._sum_over_processes(torch.stack([loss.detach(), (logits.argmax(1) == labels).sum()]))
        return count, float(totals[0]), float(totals[1])

    def compute_reversal_term(self, states: Tensor, labels: Tensor) -> Tensor:
        """Return a scalar with the value 0 whose gradient on `states` is minus that of the adversary's mean loss."""
        parameters = {name: parameter.detach() for name, parameter in self._network.named_parameters()}
        logits = torch.func.functional_call(self._network, parameters, self._normalize_states(states.float()))
        loss = cross_entropy(logits, labels, reduction="sum") / max(1, len(labels))
        return loss.detach() - loss

    def _normalize_states(self, states: Tensor) -> Tensor:
        """Subtract the running mean, which dominates Pythia's states, and fix the scale so that the loss is bounded."""
        return layer_norm(states if self._mean is None else states - self._mean, states.shape[-1:])

    def save(self, path: Path) -> None:
        state = {"network": self._network.state_dict(), "optimizer": self._optimizer.state_dict(), "mean": self._mean}
        torch.save(state, path)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location=next(self._network.parameters()).device, weights_only=True)
        self._network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._mean = state["mean"]
