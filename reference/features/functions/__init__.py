"""The functions that a user builds into a kernel, with FlexAttention's signatures."""
