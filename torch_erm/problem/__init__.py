"""B objectives as one: value, gradient and curvature over stacked parameters."""
