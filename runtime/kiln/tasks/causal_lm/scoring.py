"""The log-probabilities of the trained tokens, computed in chunks so that the full logits never exist."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}
_FEWEST_TOKENS = 64


def chunk_size(vocab_size: int, device_type: str) -> int:
    return max(_FEWEST_TOKENS, 2 ** (_LOGITS_AT_ONCE[device_type] // vocab_size).bit_length() // 2)


class TokenScorer(nn.Module):
    """A module, so that `torch.compile` can treat it like a block."""

    compiles_alone = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._vocab_size = getattr(config, "vocab_size", None) or 2**16
        self._cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def score(self, head: nn.Module, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and in evaluation whether it is the likeliest token."""
        size = chunk_size(self._vocab_size, hidden.device.type)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        is_frozen = type(head) is nn.Linear and not any(weight.requires_grad for weight in head.parameters())
        if not torch.is_grad_enabled() or not is_frozen:
            # The backward pass computes each chunk's logits again.
            run = partial(checkpoint, self, use_reentrant=False) if torch.is_grad_enabled() else self
            scores, are_best = zip(*(run(head, *chunk) for chunk in chunks), strict=True)
            return torch.cat(scores), torch.cat(are_best)
        weight = head.get_parameter("weight").to(dtype)
        with torch.no_grad():
            scores, gradients = zip(*(self(head, part.detach(), own, weight) for part, own in chunks), strict=True)
        # This adds zero, and hands the gradients that are already known to the backward pass.
        attached = torch.cat(scores) + ((hidden - hidden.detach()).float() * torch.cat(gradients)).sum(1)
        return attached, torch.zeros_like(targets, dtype=torch.bool)

    def forward(
        self, head: Any, hidden: Tensor, targets: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One chunk. Given the frozen head's `weight`, the second result is each score's gradient by its `hidden`."""
        logits = self.transformed(head(hidden) if weight is None else nn.functional.linear(hidden, weight, head.bias))
        log_probabilities = logits.log_softmax(1)
        scores = log_probabilities.gather(1, targets[:, None])[:, 0]
        if weight is None:
            return scores, logits.argmax(1) == targets
        slopes = log_probabilities.exp_().scatter_(1, targets[:, None], scores.expm1()[:, None])
        if self._cap:
            slopes *= 1 - (logits / self._cap).square()
        return scores, (slopes.to(weight.dtype) @ weight).float() * -self._scale

    def transformed(self, logits: Tensor) -> Tensor:
        """As the model does after its head."""
        logits = logits.float() if self._scale == 1 else logits.float() * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits
