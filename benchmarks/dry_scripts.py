"""What watching a whole script costs: python benchmarks/dry_scripts.py

Each time is that of the whole command, and the best of three.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_FOR_REPEATS = 2.0
MAX_FOR_WATCHING = 1.5

SCRIPT = """
import sys, torch, transformers
config = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, use_cache=False)
model = transformers.LlamaForCausalLM(config).cuda()
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(32000, (4, 1024), device="cuda")
with torch.no_grad():
    for _ in range(int(sys.argv[1])):
        model(ids, labels=ids).loss.item()
while True:
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def seconds(script, passes, *options):
    command = [sys.executable, "-m", "kerbitat", "predict", script, "--dry", "--to", "A100", *options, "--", passes]
    took = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        took.append(time.perf_counter() - start)
    return min(took)


def main():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        once, repeated = seconds(script, "1"), seconds(script, "400")
        three_steps, watched = seconds(script, "0", "--watch", "3"), seconds(script, "0")
    repeats, watching = repeated / once, watched / three_steps
    print(f"400 passes before the loop {repeated:.1f} s, one {once:.1f} s: {repeats:.2f} (under {MAX_FOR_REPEATS})")
    print(f"A plain loop {watched:.1f} s, three steps {three_steps:.1f} s: {watching:.2f} (under {MAX_FOR_WATCHING})")
    return 0 if repeats < MAX_FOR_REPEATS and watching < MAX_FOR_WATCHING else 1


if __name__ == "__main__":
    sys.exit(main())
