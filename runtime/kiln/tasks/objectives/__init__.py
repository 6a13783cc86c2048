"""The built-in objectives. `kiln.data.labels` has the layout of each one's labels, under the same name."""

from kiln.settings.objectives import CAUSAL_LM, CLASSIFICATION, DPO, MULTI_LABEL, REGRESSION, SFT
from kiln.tasks.objectives.base import Objective, ObjectiveTask
from kiln.tasks.objectives.causal_lm import CausalLanguageModeling, DirectPreferenceOptimization, SupervisedFineTuning
from kiln.tasks.objectives.classification import Classification
from kiln.tasks.objectives.multi_label import MultiLabel
from kiln.tasks.objectives.regression import Regression

OBJECTIVES: dict[str, type[Objective]] = {
    CLASSIFICATION: Classification,
    REGRESSION: Regression,
    MULTI_LABEL: MultiLabel,
    CAUSAL_LM: CausalLanguageModeling,
    SFT: SupervisedFineTuning,
    DPO: DirectPreferenceOptimization,
}

__all__ = ["OBJECTIVES", "Classification", "Objective", "ObjectiveTask"]
