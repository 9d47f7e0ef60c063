"""Mistakes that users make, one a file. Every file here is found and run on every backend.

A file's docstring has these paragraphs, in this order:

    The mistake: what the user did.

    Before: what the original system (Fluid, MindSpore, ERNIE) did with it.

    Now: what must happen.

    Source: the address of a public report. Leave it out if there is none.

It defines two functions. Each gets an empty temporary folder, and Fluid's default programs, global
scope and generated names are fresh for it.

- `mistake(folder)` makes the mistake, and checks what follows: one of lodflow's errors, with
  `with refused(ErrorClass, "part of the message"):`, an exception of the user's own code, with
  `reaches_caller`, or a right result, with `expect_equal`.
- `corrected(folder)` is its twin without the mistake, and checks the result.

A file whose name starts with an underscore holds what several scenarios share.
"""
