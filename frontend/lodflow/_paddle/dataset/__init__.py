"""`paddle.dataset`: readers of the data sets in Paddle's book, and helpers for images."""

__all__ = [
    "cifar",
    "conll05",
    "image",
    "imdb",
    "imikolov",
    "mnist",
    "movielens",
    "uci_housing",
    "wmt14",
    "wmt16",
]
