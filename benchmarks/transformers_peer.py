"""transformers, in a process of its own, on the model that the CPU benchmarks share."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CONFIG: dict[str, Any] = {
    "model_type": "kimi_linear",
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-5,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 4,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "intermediate_size": 768,
    "num_experts": 16,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 2.446,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}


@contextlib.contextmanager
def transformers_peer(torch_python: str, folder: Path) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Writes random weights to `folder`. Yields the versions, and a way to call the worker."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with subprocess.Popen(
        [torch_python, Path(__file__).with_name("transformers_worker.py"), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        text=True,
    ) as worker:
        requests, replies = worker.stdin, worker.stdout
        assert requests and replies
        if not (versions := replies.readline().strip()):
            sys.exit(f"{torch_python} cannot run the model; see docs/benchmarks.md.")

        def call(name: str, *arguments: Any) -> Any:
            print(json.dumps([name, *arguments]), file=requests, flush=True)
            return json.loads(replies.readline())

        yield versions, call
