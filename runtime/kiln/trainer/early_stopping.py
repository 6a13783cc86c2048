"""Early stopping: tracks the best validation score, and says when --patience has run out."""

from kiln.checkpoints.train_state import TrainState


def record_score(state: TrainState, score: list[float]) -> None:
    """Higher is better, and only a strict improvement counts."""
    if state.best_score is None or score > state.best_score:
        state.best_score, state.validations_since_best = score, 0
    else:
        state.validations_since_best += 1


def should_stop_early(state: TrainState, patience: int | None) -> bool:
    return patience is not None and state.validations_since_best >= patience
