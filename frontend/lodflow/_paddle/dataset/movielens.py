"""MovieLens 1M.

A sample is [user, gender, age, job, movie, category ids, title word ids, [rating from -3 to 5]].
"""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lodflow._paddle.dataset import common
from lodflow_core.errors import api

__all__ = [
    "age_table",
    "get_movie_title_dict",
    "max_job_id",
    "max_movie_id",
    "max_user_id",
    "movie_categories",
    "movie_info",
    "test",
    "train",
    "user_info",
]

URL = "https://dataset.bj.bcebos.com/movielens%2Fml-1m.zip"
MD5 = "c4d9eecfca2ab87c1945afe126590906"
age_table = [1, 18, 25, 35, 45, 50, 56]


class MovieInfo:
    """A film's id, the names of its categories, and its title without the year."""

    def __init__(self, index: int | str, categories: list[str], title: str) -> None:
        self.index, self.categories, self.title = int(index), categories, title

    def value(self) -> list[Any]:
        """The film's part of a sample."""
        return _catalog(fetch()).encode(self)

    def __repr__(self) -> str:
        return f"<MovieInfo id({self.index}), title({self.title}), categories({self.categories})>"


class UserInfo:
    """A user's id, gender, place in `age_table`, and job."""

    def __init__(self, index: int | str, gender: str, age: int | str, job_id: int | str) -> None:
        self.index, self.is_male = int(index), gender == "M"
        self.age, self.job_id = age_table.index(int(age)), int(job_id)

    def value(self) -> list[int]:
        """The user's part of a sample."""
        return [self.index, int(not self.is_male), self.age, self.job_id]

    def __repr__(self) -> str:
        gender, age = "M" if self.is_male else "F", age_table[self.age]
        return f"<UserInfo id({self.index}), gender({gender}), age({age}), job({self.job_id})>"


class _Catalog(NamedTuple):
    movies: dict[int, MovieInfo]
    users: dict[int, UserInfo]
    categories: dict[str, int]
    title_words: dict[str, int]

    def encode(self, movie: MovieInfo) -> list[Any]:
        words = [self.title_words[word] for word in movie.title.lower().split()]
        return [movie.index, [self.categories[name] for name in movie.categories], words]


# Programs ask for the catalog once a film, and the checksum reads the whole archive.
@functools.cache
def _checked(url: str, md5sum: str, home: str) -> str:
    return common.download(url, "movielens", md5sum)


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return _checked(URL, MD5, common.DATA_HOME)


def _rows(archive: str, table: str) -> Iterator[list[str]]:
    with zipfile.ZipFile(archive) as package, package.open(f"ml-1m/{table}.dat") as file:
        for line in file:
            yield line.decode("latin-1").strip().split("::")


def _numbered(words: Iterable[str]) -> dict[str, int]:
    return {word: index for index, word in enumerate(sorted(set(words)))}


@functools.cache
def _catalog(archive: str) -> _Catalog:
    movies = [
        MovieInfo(index, categories.split("|"), title.rpartition("(")[0])
        for index, title, categories in _rows(archive, "movies")
    ]
    return _Catalog(
        {movie.index: movie for movie in movies},
        {int(row[0]): UserInfo(*row[:4]) for row in _rows(archive, "users")},
        _numbered(name for movie in movies for name in movie.categories),
        _numbered(word for movie in movies for word in movie.title.lower().split()),
    )


def _reader(rand_seed: int, test_ratio: float, is_test: bool) -> common.Reader:
    archive = fetch()

    def read() -> Iterator[list[Any]]:
        # A generator of its own, so that the caller's draws cannot move ratings across the split.
        catalog, random = _catalog(archive), np.random.RandomState(rand_seed)
        for user, movie, stars, _ in _rows(archive, "ratings"):
            if (random.random_sample() < test_ratio) == is_test:
                film = catalog.encode(catalog.movies[int(movie)])
                yield [*catalog.users[int(user)].value(), *film, [2 * float(stars) - 5]]

    return read


@api
def train(rand_seed: int = 0, test_ratio: float = 0.1) -> common.Reader:
    """The ratings that `test` leaves, given the same arguments."""
    return _reader(rand_seed, test_ratio, is_test=False)


@api
def test(rand_seed: int = 0, test_ratio: float = 0.1) -> common.Reader:
    """A random share of the ratings."""
    return _reader(rand_seed, test_ratio, is_test=True)


@api
def movie_info() -> dict[int, MovieInfo]:
    """The films by id."""
    return _catalog(fetch()).movies


@api
def user_info() -> dict[int, UserInfo]:
    """The users by id."""
    return _catalog(fetch()).users


@api
def movie_categories() -> dict[str, int]:
    """The categories' ids, in alphabetical order."""
    return _catalog(fetch()).categories


@api
def get_movie_title_dict() -> dict[str, int]:
    """The ids of the titles' words, in lower case and in alphabetical order."""
    return _catalog(fetch()).title_words


@api
def max_movie_id() -> int:
    """The largest id of a film."""
    return max(movie_info())


@api
def max_user_id() -> int:
    """The largest id of a user."""
    return max(user_info())


@api
def max_job_id() -> int:
    """The largest id of a job."""
    return max(user.job_id for user in user_info().values())
