"""The options of a protected run, on their way from the user to the library."""

import dataclasses
import json
import os

from aegis_sdc import _native

#: Carries the launcher's settings to every interpreter under it.
ENVIRONMENT_VARIABLE = "AEGIS_SDC_SETTINGS"


@dataclasses.dataclass(frozen=True)
class Settings:
    out: str = "aegis-sdc-out"
    budget: str = "0.4%"
    on_sdc: str = "stop"
    inject: str = ""
    on_finding: str = ""
    gate: bool = False
    attention: str = "own"
    attempt: int | None = None

    def to_options(self) -> _native.Options:
        """Raise ValueError, naming the cause, if a setting is wrong."""
        if self.attention not in ("own", "fused"):
            raise ValueError(f"attention must be 'own' or 'fused'; got '{self.attention}'")
        options = _native.Options(self.out, self.budget, self.on_sdc, self.inject)
        options.on_finding = os.fsencode(self.on_finding)
        options.gate = self.gate
        options.attempt = self.attempt
        return options

    def to_environment(self) -> dict[str, str]:
        return {ENVIRONMENT_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(**json.loads(os.environ[ENVIRONMENT_VARIABLE]))
