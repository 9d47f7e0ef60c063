"""What NumPy, PyYAML and Pillow have dropped since Fluid's day."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from lodflow._old_environment.import_hook import Changes, add_missing

_BUILT_IN_TYPES = (int, float, complex, object, str)
_RENAMED_IN_NUMPY = """
    Inf=inf Infinity=inf infty=inf PINF=inf NaN=nan NAN=nan
    bool8=bool_ int0=intp uint0=uintp float_=float64 longfloat=longdouble complex_=complex128
    cfloat=complex128 string_=bytes_ unicode_=str_
    product=prod cumproduct=cumprod alltrue=all sometrue=any round_=round mat=asmatrix
    row_stack=vstack trapz=trapezoid
"""


def _numpy(np: Any) -> None:
    def asfarray(a: Any, dtype: Any = float) -> Any:
        return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)

    renamed = (pair.split("=") for pair in _RENAMED_IN_NUMPY.split())
    add_missing(np, **{old: getattr(np, new) for old, new in renamed})
    add_missing(np, **{each.__name__: each for each in _BUILT_IN_TYPES})
    add_missing(np, **{name: getattr(np.exceptions, name) for name in np.exceptions.__all__})
    add_missing(
        np,
        unicode=str,
        NINF=-math.inf,
        PZERO=0.0,
        NZERO=-0.0,
        math=math,
        warnings=warnings,
        RankWarning=np.exceptions.RankWarning,
        sctypes={
            "int": [np.int8, np.int16, np.int32, np.int64],
            "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
            "float": [np.float16, np.float32, np.float64, np.longdouble],
            "complex": [np.complex64, np.complex128, np.clongdouble],
            "others": [bool, object, bytes, str, np.void],
        },
        alen=lambda a: len(np.atleast_1d(a)),
        asfarray=asfarray,
        asscalar=lambda a: a.item(),
        in1d=lambda ar1, *others, **options: np.isin(ar1, *others, **options).ravel(),
        msort=lambda a: np.sort(a, axis=0),
    )
    # Every Fluid program prints a loss of the shape [1].
    warnings.filterwarnings("ignore", "Conversion of an array with ndim > 0", DeprecationWarning)


def _yaml(yaml: Any) -> None:
    """Without a Loader, PyYAML once built any Python object. This builds only plain data."""

    # `yaml.add_constructor` and `add_implicit_resolver` extend FullLoader, but not SafeLoader.
    class DataLoader(yaml.FullLoader):
        def find_python_name(self, name: str, mark: Any, unsafe: bool = False) -> Any:
            problem = f"a file may not name the Python object {name!r}"
            raise yaml.constructor.ConstructorError(problem=problem, problem_mark=mark)

        find_python_module = find_python_name

    def with_default(load: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(load)(lambda stream, Loader=None: load(stream, Loader or DataLoader))

    yaml.load, yaml.load_all = with_default(yaml.load), with_default(yaml.load_all)


def _pillow(image: Any) -> None:
    add_missing(image, ANTIALIAS=image.LANCZOS, LINEAR=image.BILINEAR, CUBIC=image.BICUBIC)


RESTORERS: Changes = {"numpy": _numpy, "yaml": _yaml, "PIL.Image": _pillow}
