"""How far train risk is from true risk, and why."""

from torch_erm.studies.comparison import compare
from torch_erm.studies.cross_validation import cross_validate
from torch_erm.studies.curves import learning_curve
from torch_erm.studies.population import population_risk

__all__ = ["compare", "cross_validate", "learning_curve", "population_risk"]
