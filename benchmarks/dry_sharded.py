"""A 70B Llama's step under FSDP2 in a dry run, as a rank of 8 and of 4,096: python benchmarks/dry_sharded.py

Each is a whole command, with its imports and its prediction.
"""

import os
import subprocess
import sys
import time

MAX_SECONDS = 60
MAX_RAM_BYTES = 3e9
MAX_RATIO = 1.1  # of many GPUs to few: the noise between two runs


def dry_run(gpus):
    import torch
    import transformers
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    import kerbitat

    def build():
        torch.distributed.init_process_group("nccl")
        config = transformers.LlamaConfig(
            vocab_size=128256, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
            num_key_value_heads=8, max_position_embeddings=8192, use_cache=False,
        )  # fmt: skip
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        model.to_empty(device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.randint(128256, (1, 8192), device="cuda")

        def step():
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    prediction = kerbitat.predict(kerbitat.dry_run(build, gpus=gpus), "H200")
    print(f"{prediction.step_ms:.0f} ms and {prediction.peak_memory_bytes / 2**30:.0f} GiB on each H200", end=": ")


def measured(gpus):
    """Seconds, and the most bytes that it has held."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, __file__, str(gpus)]) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The dry run on {gpus} GPUs failed.")
    seconds = time.perf_counter() - start
    ram_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{gpus:,} GPUs, {seconds:.0f} s and {ram_bytes / 1e9:.2f} GB", flush=True)
    return seconds, ram_bytes


def main():
    few, many = measured(8), measured(4096)
    ratios = [of_many / of_few for of_few, of_many in zip(few, many, strict=True)]
    print(f"Many against few: {ratios[0]:.2f} times as long, and {ratios[1]:.2f} times the memory")
    print(f"At most {MAX_SECONDS} s, {MAX_RAM_BYTES / 1e9:.0f} GB and {MAX_RATIO} times")
    is_small = all(seconds < MAX_SECONDS and ram_bytes < MAX_RAM_BYTES for seconds, ram_bytes in (few, many))
    return 0 if is_small and max(ratios) < MAX_RATIO else 1


if __name__ == "__main__":
    sys.exit(dry_run(int(sys.argv[1])) if sys.argv[1:] else main())
