"""The reference and its budget as Triton kernels. `docs/speed.md` says when they are trusted.

Its modules need Triton. They share no code with the Triton kernels that are tested.
"""
