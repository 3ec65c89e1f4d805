"""The releases of Transformer Engine whose source the adapters follow."""

import sys


def unknown_version() -> bool:
    version = getattr(sys.modules.get("transformer_engine"), "__version__", "")
    return not str(version).startswith("2.")
