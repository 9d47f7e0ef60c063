import pytest

import lodflow as lf


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """A decorator that leaves a function as it is, or compiles it."""
    return lf.compile if request.param == "compiled" else lambda function: function
