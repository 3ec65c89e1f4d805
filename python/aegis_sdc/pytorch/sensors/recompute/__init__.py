"""Maps activation checkpointing to the recompute sensor."""

from aegis_sdc.pytorch.sensors.recompute import non_reentrant, operators, repeats
from aegis_sdc.pytorch.sensors.recompute.passes import Sensor
from aegis_sdc.pytorch.session import Session


def attach(session: Session) -> Sensor:
    return Sensor(session, operators.pair_matmuls)


def install() -> None:
    non_reentrant.install()
    repeats.install()
    operators.install()
