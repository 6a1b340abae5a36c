"""The code that runs beside a fork, in the user's own Python.

That may be Python 3.8 with PyTorch 1.10, and hold neither edgeattn nor onnx. So these files import only each other,
the standard library, PyTorch and numpy. Our own tracing uses the same exporter and the same mends.
"""

LATE_DOMAIN = "edgeattn"
"""Where an old PyTorch puts the standard operators that its opset lacks."""
