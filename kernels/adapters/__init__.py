"""Adapters for the libraries that people ship, on the contract that users have.

Each library has a folder, whose `TABLE` names its adapters and what they need. An adapter's file
imports its library at its top, and is itself imported only when it is asked for. Of ours it imports
only the public names, and names from other files under this folder, so that a reproducer can hold
it whole.
"""

import sys

from attncheck.kernels.adapters.moved import MovedAdapters

sys.meta_path.append(MovedAdapters())
