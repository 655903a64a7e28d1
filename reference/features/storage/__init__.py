"""Features that change how operands are stored or divided, and not what is computed."""
