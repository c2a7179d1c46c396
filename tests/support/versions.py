"""What older releases of torch lack. docs/conformance.md lists each reason."""

import pytest
import torch


def needs_torch(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=reason)
