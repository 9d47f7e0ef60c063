"""`layers.load`."""

from __future__ import annotations

import os

from lodflow.fluid.framework import Variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core import files
from lodflow_core.errors import api

__all__ = ["load"]


@api
def load(
    out: Variable, file_path: str | os.PathLike[str], load_as_fp16: bool | None = None
) -> None:
    """Give `out` the contents of a parameter file, which is read each time the program runs."""
    attrs = {"file_path": str(files.as_path("load: file_path", file_path))}
    helper = LayerHelper("load")
    # The file is read before the run, so an assignment makes it take effect at this point.
    read = helper.main_program.global_block().create_var(
        dtype="float16" if load_as_fp16 else out.dtype, shape=out.shape or None, stop_gradient=True
    )
    read.block.append_op("load", {}, {"Out": read}, {**attrs, "load_as_fp16": bool(load_as_fp16)})
    helper.append_op("assign", {"X": read}, {"Out": out})
