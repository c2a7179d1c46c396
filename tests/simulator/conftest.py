"""Tests of the simulator itself: collected only under `ascend-backend simulate -m pytest`."""

from torch_ascend_backend.simulator import session

collect_ignore_glob = [] if session.is_simulated() else ["*"]
