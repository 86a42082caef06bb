"""`fit`, the driver loop behind it, and its result."""
