"""Adapters for the libraries that people ship, each a file on the contract that users have.

A file imports its library at its top, and is itself imported only when it is asked for. It imports
nothing else of ours but the public names, so that a reproducer can hold it whole.
"""
