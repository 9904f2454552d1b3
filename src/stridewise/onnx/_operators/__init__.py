"""ONNX's operators, one module a family. Importing a family enters it in the table."""

from stridewise.onnx._operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    fused,
    fused_attention,
    fused_norms,
    indexing,
    linear,
    ngrams,
    normalization,
    quantized,
    quantized_contrib,
    random,
    recurrent,
    reductions,
    regions,
    resampling,
    scattering,
    selection,
    sequences,
    shapes,
    sources,
    spectra,
    suppression,
    windows,
)
from stridewise.onnx._operators.table import OPERATORS

__all__ = ["OPERATORS"]
