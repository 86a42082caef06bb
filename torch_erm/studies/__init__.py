"""How far train risk is from true risk, and why."""

from torch_erm.studies.comparison import compare
from torch_erm.studies.cross_validation import cross_validate
from torch_erm.studies.curves import learning_curve
from torch_erm.studies.decomposition import bias_variance
from torch_erm.studies.deviation import uniform_deviation
from torch_erm.studies.excess import excess_risk
from torch_erm.studies.population import population_risk

__all__ = [
    "bias_variance",
    "compare",
    "cross_validate",
    "excess_risk",
    "learning_curve",
    "population_risk",
    "uniform_deviation",
]
