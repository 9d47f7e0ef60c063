import pytest
import torch
from torch.nn.utils import rnn


@pytest.fixture(autouse=True)
def _same_torch_numbers():
    torch.manual_seed(0)


class Forms:
    """A list of sequences in each form that the layers take, and back."""

    NAMES = ("offsets", "jagged", "gaps", "packed", "padded", "scattered")

    def __init__(self, name, lengths):
        self.name, self.lengths = name, torch.tensor(lengths, dtype=torch.int64)
        self.offsets = torch.tensor([0, *self.lengths.cumsum(0)])
        steps, generator = max(lengths, default=0) + 2, torch.Generator().manual_seed(1)
        self.mask = torch.arange(steps) < self.lengths[:, None]
        if name == "scattered":
            self.mask = self.mask[:, torch.randperm(steps, generator=generator)]
        self.starts = torch.arange(len(lengths) + 1) * steps
        self.options = {"offsets": {"offsets": self.offsets}}.get(name, {})
        if name in ("padded", "scattered"):
            self.options = {"mask": self.mask}

    def of(self, rows):
        if self.name == "offsets":
            return rows
        if self.name == "jagged":
            return torch.nested.nested_tensor_from_jagged(rows, self.offsets)
        if self.name == "packed":
            return rnn.pack_sequence(self.split(rows), enforce_sorted=False)
        filler = torch.nan if rows.is_floating_point() else -100
        padded = rows.new_full((*self.mask.shape, *rows.shape[1:]), filler)
        padded = padded.index_put((self.mask,), rows)
        if self.name == "gaps":
            jagged = torch.nested.nested_tensor_from_jagged
            return jagged(padded.flatten(0, 1), self.starts, self.lengths)
        return padded

    def rows(self, x):
        if self.name == "packed":
            return torch.cat(rnn.unpack_sequence(x))
        if self.name == "gaps":
            return x.values()[self.mask.flatten()]
        if self.name in ("padded", "scattered"):
            return x[self.mask]
        return x.values() if self.name == "jagged" else x

    def split(self, rows):
        return list(rows.split(self.lengths.tolist()))


@pytest.fixture
def forms():
    return Forms


@pytest.fixture(params=Forms.NAMES)
def form(request):
    """Four sequences, one of them empty where the form allows it."""
    return Forms(request.param, [3, 1 if request.param == "packed" else 0, 4, 2])


def _assert_same(ours, theirs, our_sources, their_sources=None):
    """The results agree, and so do their gradients under one random cotangent."""
    torch.testing.assert_close(ours, theirs)
    cotangents = [torch.randn_like(y) for y in ours]
    expected = torch.autograd.grad(theirs, their_sources or our_sources, cotangents, True)
    torch.testing.assert_close(torch.autograd.grad(ours, our_sources, cotangents), expected)


@pytest.fixture
def assert_same():
    return _assert_same


@pytest.fixture
def gradcheck():
    """Finite differences for the inputs and every parameter of `call(module, *inputs)`."""

    def check(module, call, *inputs):
        names, weights = zip(*module.named_parameters(), strict=True)

        def function(*given):
            state = dict(zip(names, given, strict=False))

            def run(*args, **kwargs):
                return torch.func.functional_call(module, state, args, kwargs)

            return call(run, *given[len(names) :])

        given = [x.detach().clone().requires_grad_() for x in (*weights, *inputs)]
        assert torch.autograd.gradcheck(function, given, fast_mode=True)

    return check
