"""What each part runs by default, as arguments that the user's own override."""

from .cases import CHECKSUM_SITES

_CHECKSUMS = " ".join(CHECKSUM_SITES)
_SEGMENTS = "saved recompute:forward recompute:recompute"

#: Minutes on one core.
QUICK = {
    "drills": [
        "--models llama-128 --per-site 16",
        f"--models llama-64 --precision bf16 --per-site 24 --timings once --sites {_CHECKSUMS}",
        "--models gpt2 smollm2 --per-site 2 --timings once --patience 3"
        f" --sites {_CHECKSUMS} {_SEGMENTS}",
    ],
    "sizes": [
        "--models llama-8b-layer --train 0 --batches 1 --places 25 --verified 60",
        "--models llama-512 --train 10 --places 25 --verified 210",
    ],
    "loss": ["--models llama-64 --runs 20"],
    "latency": ["--models llama-64 --runs 5 --rates 0.1 0.02 --most-steps 1500"],
    "soak": ["--blocks 3e6 --run-seconds 3"],
}
#: Every case of every site. Days on one core.
THOROUGH = {
    "drills": ["--models llama-128 gpt2 smollm2"],
    "sizes": ["--models llama-8b-layer gpt2 smollm2 --places 100 --verified 100"],
    "loss": ["--models llama-128"],
    "latency": ["--models llama-128"],
    "soak": [""],
}
