"""What can be wrong with a model."""


class ModelError(ValueError):
    """A model that is damaged, breaks ONNX's rules or holds a tensor past the size limit."""


class ParseError(ModelError):
    """A file that is truncated, or is no ONNX model at all."""


class UnsupportedError(ModelError):
    """A model that needs operators, attributes or types which Stridewise does not have."""


class TerminatedError(RuntimeError):
    """A run was ended by `RunOptions.terminate`."""
