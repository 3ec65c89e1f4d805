"""Our own attention kernels, which check their scores. PyTorch is left alone unless asked."""

import os

from aegis_sdc._native import scores as native
from aegis_sdc.pytorch.session import Session
from aegis_sdc.settings import ENVIRONMENT_VARIABLE, Settings


def _route_if_asked(settings: Settings) -> None:
    if settings.attention == "fused":
        from aegis_sdc.pytorch.sensors.scores import routing

        routing.install()


def attach(session: Session) -> native.Kernels:
    _route_if_asked(session.settings)
    return native.Kernels(session.native)


def install() -> None:
    # Under the launcher, attention may be called or compiled before anything starts the session.
    if ENVIRONMENT_VARIABLE in os.environ:
        _route_if_asked(Settings.from_environment())
