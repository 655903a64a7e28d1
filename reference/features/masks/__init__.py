"""Features that hide keys."""
