"""Works out which job a process belongs to, from what its launcher has left for it."""

import multiprocessing
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

#: Names the job, where nothing else does.
JOB_VARIABLE = "AEGIS_SDC_JOB"

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_NODE_VARIABLES = ("PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX")
#: The options by which `torchrun` and `accelerate launch` find their other nodes.
_ADDRESS_OPTIONS = ("rdzv-endpoint", "master-addr", "main-process-ip")
_DETAIL_OPTIONS = ("rdzv-id", "master-port", "main-process-port", "nnodes", "num-machines")
_NODE_OPTIONS = ("node-rank", "machine-rank")


class Seat(NamedTuple):
    """The members of the library's `Seat`."""

    job: str
    name: str
    round: str = ""


def rank_in_environment() -> int | None:
    return _first_number(_RANK_VARIABLES)


def ranks_on_this_node() -> int | None:
    """How many ranks the launcher has started here, if it says so."""
    names = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"]
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        names.append("SLURM_STEP_NUM_TASKS")
    return _first_number(names)


def elastic_start() -> str:
    """Differs after each restart that follows a failure. Empty unless `torchrun` started this."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    return _values("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def is_elastic_restart() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def of_rank() -> Seat | None:
    """The seat of a process that a launcher started as one of many."""
    rank = f"rank {rank_in_environment()}"
    meeting = _values("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
    if elastic_start():
        # Without a rendezvous id, only the address tells jobs apart.
        named = os.environ["TORCHELASTIC_RUN_ID"] != "none"
        return Seat(
            _job("torchrun", _values("TORCHELASTIC_RUN_ID") if named else meeting), rank, meeting
        )
    if _is_above_one("SLURM_STEP_NUM_TASKS") and "SLURM_PROCID" in os.environ:
        return Seat(_job("srun", _values("SLURM_STEP_ID")), f"task {os.environ['SLURM_PROCID']}")
    if _is_above_one("WORLD_SIZE") and {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        return Seat(_job("rendezvous", meeting), f"task {os.environ['RANK']}")
    if _is_above_one("OMPI_COMM_WORLD_SIZE"):
        return Seat(_job("mpirun", _values("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")), rank)
    if os.environ.get(JOB_VARIABLE):
        return Seat(_job("named"), f"{_node({})} {rank}")
    return None


def of_sibling(rank: int) -> Seat | None:
    """The seat of a rank that `multiprocessing` started, as `torch.multiprocessing.spawn` does."""
    if (parent := multiprocessing.parent_process()) is None:
        return None
    return Seat(_job("siblings", socket.gethostname(), str(parent.pid)), f"rank {rank}")


def of_launcher(command: Sequence[str]) -> Seat | None:
    """The seat of an `aegis-sdc run` that is one of many: one per task, or one per node."""
    if seat := of_rank():
        return seat
    options = {
        name: os.environ.get("PET_" + name.upper().replace("-", "_"), "")
        for name in (*_ADDRESS_OPTIONS, *_DETAIL_OPTIONS)
    } | _options(command)
    if not any(options[name] for name in _ADDRESS_OPTIONS):
        return None
    if (options["nnodes"] or options["num-machines"] or "1") == "1":
        return None
    meeting = (options[name] for name in (*_ADDRESS_OPTIONS, *_DETAIL_OPTIONS))
    return Seat(_job("nodes", *meeting), _node(options))


def _options(command: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            found.setdefault(name.replace("_", "-"), value if equals else following)
    return found


def _node(options: dict[str, str]) -> str:
    numbers = (*map(options.get, _NODE_OPTIONS), *map(os.environ.get, _NODE_VARIABLES))
    return f"node {next(filter(None, numbers), socket.gethostname())!a}"


def _job(*parts: str) -> str:
    return ascii((*parts, _values(JOB_VARIABLE, "SLURM_JOB_ID", "SLURM_RESTART_COUNT")))


def _values(*names: str) -> str:
    return ascii([os.environ.get(name, "") for name in names])


def _is_above_one(name: str) -> bool:
    return (_first_number([name]) or 0) > 1


def _first_number(names: Sequence[str]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
