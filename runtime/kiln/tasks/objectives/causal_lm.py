"""Each token predicts the next."""

from torch import Tensor, nn

from kiln.settings.declaration import CAUSAL_LM
from kiln.tasks.objectives.base import Objective
from kiln.tasks.task import Tensors


class CausalLanguageModeling(Objective):
    """A sample's weight is its number of predicted tokens, so the loss is a mean over tokens."""

    name = CAUSAL_LM
    goal = ("min", "loss")
    metric_names = ("accuracy",)

    def loss(self, outputs: Tensor, batch: Tensors, *, training: bool) -> Tensor:
        # Shift the targets rather than the logits, which are far larger.
        losses = nn.functional.cross_entropy(
            outputs.flatten(0, 1).float(), _next_ids(batch).flatten(), reduction="none"
        )
        return _mean_over_tokens(losses.view(len(outputs), -1), batch)

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": _mean_over_tokens(outputs.argmax(2) == _next_ids(batch), batch)}


def _next_ids(batch: Tensors) -> Tensor:
    return batch["input_ids"].roll(-1, 1)


def _mean_over_tokens(values: Tensor, batch: Tensors) -> Tensor:
    has_next = batch["attention_mask"][:, 1:]
    return (values[:, :-1] * has_next).sum(1) / has_next.sum(1).clamp(min=1)
