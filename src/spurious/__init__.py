"""Find out whether a language model can tell an evaluation from real use."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so that `spurious --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
