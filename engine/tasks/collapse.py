"""Telling from a run's validations that its features have collapsed."""

from collections.abc import Mapping

# A run has collapsed if it keeps less than this share of its best effective rank, or of its best kNN above chance.
_SHARE_OF_RANK = 0.2
_SHARE_OF_KNN = 0.5
_KNN_NOISE = 20  # points above chance, below which a fall may be luck
_STEPS_TO_SPREAD = 2000  # after which even features that began alike must have an effective rank of 2


class CollapseWatch:
    """Compares each validation with the best of the run. `record` is JSON, and is saved with the weights."""

    def __init__(self, record: dict[str, float], classes: int, starts_random: bool) -> None:
        self.record = record
        self._chance = 100 / max(1, classes)
        self._starts_random = starts_random

    def check(self, step: int, scores: Mapping[str, float]) -> str | None:
        """Returns the message for a collapse, or else notes these scores."""
        if "val_effective_rank" not in scores:
            return None
        record = self.record if step else {}  # at step 0, it is that of the run which made the first weights
        chance = self._chance
        rank = scores["val_effective_rank"]
        best_rank = record.get("effective_rank", rank)
        lead = scores.get("val_knn", chance) - chance
        best_lead = record.get("knn_lead", lead)
        if rank < _SHARE_OF_RANK * best_rank:
            cause = f"their effective rank fell from {best_rank:.1f} to {rank:.1f}"
        elif step >= _STEPS_TO_SPREAD and rank < min(2, scores["val_samples"] / 4):
            cause = f"their effective rank is only {rank:.2f}"
        elif best_lead > _KNN_NOISE and lead < _SHARE_OF_KNN * best_lead:
            cause = f"kNN fell from {chance + best_lead:.1f}% to {chance + lead:.1f}%"
        else:
            self.record = {"step": step}
            if step or not self._starts_random:  # random weights set no standard
                self.record |= {"effective_rank": max(rank, best_rank), "knn_lead": max(lead, best_lead)}
            return None
        return (
            f"the features have collapsed at step {step}: {cause}. They were last good at step "
            f"{record.get('step', 0)}. Start a new run with a lower optimizer.lr or a larger train.batch_size."
        )
