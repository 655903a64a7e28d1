"""The pytest plugin, when xdist loses a machine: the others go on, and take over its case."""

import contextlib
import re
from typing import Any

import pytest

_OUR_ITEM = re.compile(r"\[(.*-)?\d+-dtype=")


class Machines:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._retried: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        """Let xdist go on when it cannot reconnect. It has no hook or option for that."""
        session: Any = self._config.pluginmanager.getplugin("dsession")
        is_ours = any(map(_OUR_ITEM.search, ids))
        if not is_ours or "_clone_node" in vars(session) or not hasattr(session, "_clone_node"):
            return
        from execnet import HostNotFound

        reconnect = session._clone_node

        def reconnect_if_it_is_there(node: Any) -> Any:
            try:
                return reconnect(node)
            except (HostNotFound, OSError, EOFError):
                session.report_line(f"cannot reach {node.gateway.spec}; going on without it")
                return None

        session._clone_node = reconnect_if_it_is_there

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """Run the case once more. Kernels run in workers, so it is seldom to blame for the loss."""
        if _OUR_ITEM.search(crashitem) and crashitem not in self._retried:
            self._retried.add(crashitem)
            with contextlib.suppress(NotImplementedError):  # not every --dist mode can
                sched.mark_test_pending(crashitem)
                report.outcome = "rerun"
