import pytest

from lodflow_conformance import suite


@pytest.mark.parametrize(("configuration", "check"), suite.parameters(suite.configurations("toy")))
def test_conformance(configuration, check):
    configuration.run(check)
