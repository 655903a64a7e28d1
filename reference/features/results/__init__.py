"""Features that change which results a kernel gives, or how they are stored."""
