import pytest

from exlkit.backends.cpu import _native


@pytest.fixture(scope="module", params=_native.instruction_sets())
def runtime(request):
    return _native.Runtime(3, request.param)
