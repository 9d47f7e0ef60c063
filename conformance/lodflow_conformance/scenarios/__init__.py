"""Mistakes that users make, one a file. Every file here is found and run on every backend.

A file's docstring tells the mistake and what must happen now. It defines two functions, each of
which is given an empty temporary folder:

- `mistake(folder)` makes the mistake, and checks what follows: an error, with
  `with refused(ErrorClass, "part of the message"):`, or a right result, with `expect_equal`.
- `corrected(folder)` is its twin without the mistake, and checks the result.
"""
