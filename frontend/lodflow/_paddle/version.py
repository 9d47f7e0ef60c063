"""The release of Paddle that lodflow stands in for."""

from lodflow._paddle import __version__ as full_version

major, minor, patch = full_version.split(".")
rc, istaged, commit, with_mkl = "0", True, "lodflow", "OFF"


def show() -> None:
    print("full_version:", full_version)
