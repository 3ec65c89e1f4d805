"""Maps FP8, grouped and mixed-type matmuls, and Transformer Engine's, to the matmul sensor."""

from aegis_sdc._native import product as native
from aegis_sdc.pytorch.sensors.products import aten, transformer_engine
from aegis_sdc.pytorch.session import Session


def attach(session: Session) -> native.Sensor:
    return native.Sensor(session.native)


def install() -> None:
    aten.install()
    transformer_engine.install()
