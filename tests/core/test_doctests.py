"""The examples in the docstrings of the main public names give what they show."""

import doctest
import sys

import pytest

import lodflow as lf


@pytest.mark.parametrize(
    "public",
    [lf.tensor, lf.LoD, lf.compile, lf.grad, lf.Program, lf.Executor, lf.nn.Module],
    ids=lambda public: public.__name__,
)
def test_docstring_example(public):
    namespace = dict(vars(sys.modules[public.__module__]))
    example = doctest.DocTestParser().get_doctest(
        public.__doc__, namespace, public.__name__, None, None
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
