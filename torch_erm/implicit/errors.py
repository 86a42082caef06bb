"""Why a minimiser cannot be differentiated."""


class DerivativeError(RuntimeError):
    """The minimiser has no derivative here, or none that can be trusted."""


SINGULAR = (
    "the Hessian at the fit is singular, so the minimiser is not unique and has no derivative. "
    "Add a penalty such as penalties.L2(1e-3), remove dependent features, or centre them with "
    "erm.Standardize."
)
INDEFINITE = (
    "the Hessian at the fit is indefinite, so the fit is a saddle point and not a minimiser. "
    "Start elsewhere with init='fresh' or restarts=, or add a penalty such as penalties.L2(1e-3)."
)
NO_SECOND_DERIVATIVE = (
    "autograd gives no correct second derivative of the loss or the model. Write them with "
    "twice-differentiable torch operations and without detach(), or use one of erm.losses."
)
ON_A_KINK = (
    "the fit did not converge to a point where the optimality condition holds. It may lie on a "
    "kink of the model or of your own loss, as fits of ReLU networks on noisy data do. Use a "
    "smooth activation such as nn.Tanh, a loss from erm.losses, or a smaller tol=."
)
DEGENERATE = (
    "no one set of kinks and bounds could be confirmed at the fit. This happens where more of them "
    "meet than there are parameters, as when every weight of an SVM is zero, and there the "
    "minimiser has no derivative. Change the strength or the radius, or use a smooth loss."
)
