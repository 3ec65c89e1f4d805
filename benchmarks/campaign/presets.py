"""What each part runs by default, as arguments that the user's own override."""

from .cases import CHECKSUM_SITES, SITES

_CHECKSUMS = " ".join(CHECKSUM_SITES)
_OTHERS = " ".join(site for site in SITES if site.startswith("other:"))
_SEGMENTS = "saved recompute:forward recompute:recompute"

#: Eight minutes on one core.
QUICK = {
    "drills": [
        f"--models llama-64 --per-site 20 --sites {_CHECKSUMS} {_SEGMENTS} weight",
        f"--models llama-64 --precision bf16 --per-site 20 --timings once --sites {_CHECKSUMS}",
        f"--models llama-64 --tag other --per-site 4 --patience 3 --sites {_OTHERS}",
        "--models llama-128 --per-site 4 --timings once --sites scores:forward scores:backward",
        "--models gpt2 smollm2 --per-site 1 --timings once --patience 3"
        f" --sites {_CHECKSUMS} {_SEGMENTS}",
    ],
    "sizes": [
        "--models llama-8b-layer --train 0 --batches 1 --places 20 --verified 10",
        "--models llama-512 --train 5 --places 10 --verified 240",
    ],
    "loss": ["--models llama-64 --runs 10"],
    "latency": ["--models llama-64 --runs 3 --rates 0.5 0.1 --most-steps 1000"],
    "soak": ["--blocks 1e6 --run-seconds 3"],
}
#: Every case of every site. Days on one core.
THOROUGH = {
    "drills": ["--models llama-128 gpt2 smollm2"],
    "sizes": ["--models llama-8b-layer gpt2 smollm2 --places 100 --verified 100"],
    "loss": ["--models llama-128"],
    "latency": ["--models llama-128"],
    "soak": [""],
}
