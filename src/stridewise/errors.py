"""The errors that bad arguments raise. Each is raised before anything is written."""


class ShapeError(ValueError):
    """Shapes, axes or sizes that do not fit together."""


class DTypeError(TypeError):
    """An array whose kind or element type is not supported where it was passed."""


class TracingError(TypeError):
    """Something that needs values was asked of a traced array, which has none yet."""


class DeviceError(ValueError):
    """Arrays on different devices, or a device that is missing or cannot do what is asked."""
