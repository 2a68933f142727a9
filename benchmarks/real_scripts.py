"""Whole scripts beside their plain runs, on this machine's GPU: python benchmarks/real_scripts.py [SCRIPT ...]

The scripts are those of tests/libraries. A plain run only has a CUDA event recorded after each step. The last line is
for a live profile of a loop whose data loader falls behind.
"""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

SCRIPTS = Path(__file__).parents[1] / "tests" / "libraries" / "scripts"
DEFAULTS = [
    "trainer_lora.py",
    "accelerate_loop.py",
    "lightning_fit.py",
    "diffusers_training.py",
    "diffusers_pipeline.py",
]
MAX_MEMORY_ERROR = 0.03
MAX_TIME_ERROR = 0.10
COLD_STEPS = 6
STARVED = """
import time, torch, torchvision
class Images(torch.utils.data.Dataset):
    def __len__(self): return 128 * 66
    def __getitem__(self, index):
        time.sleep(0.003)  # as for a file on a network disk
        return torch.zeros(3, 224, 224, dtype=torch.uint8), index % 1000
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for images, labels in torch.utils.data.DataLoader(Images(), batch_size=128, num_workers=3, pin_memory=True):
    torch.nn.functional.cross_entropy(model(images.cuda().float()), labels.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def run_plainly(script):
    """In a process of its own. A script with no optimizer is a diffusion pipeline, whose step is its scheduler's."""
    events = []

    def after_step(*_):
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    register_optimizer_step_post_hook(after_step)
    if "Pipeline" in Path(script).read_text():
        from diffusers import DDIMScheduler

        step = DDIMScheduler.step
        DDIMScheduler.step = lambda *args, **kwargs: (step(*args, **kwargs), after_step())[0]
    sys.path.insert(0, "")
    runpy.run_path(script, run_name="__main__")
    torch.cuda.synchronize()
    warm = events[COLD_STEPS - 1 :]
    step_ms = warm[0].elapsed_time(warm[-1]) / (len(warm) - 1)
    Path("plain.json").write_text(json.dumps([step_ms, torch.cuda.max_memory_allocated()]))


def compare(script, folder, *options):
    """Prints one line, and returns whether the script has met its targets."""
    command = [sys.executable, "-m", "kerbitat", "predict", script, "--to", torch.cuda.get_device_name(), "--json"]
    answer = subprocess.run([*command, *options], cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run([sys.executable, __file__, "--plain", script], cwd=folder, stdout=sys.stderr, check=True)
    (predicted,) = json.loads(answer)["predictions"]
    step_ms, peak_bytes = json.loads(Path(folder, "plain.json").read_text())
    time_error, memory_error = predicted["step_ms"] / step_ms - 1, predicted["peak_memory_bytes"] / peak_bytes - 1
    print(
        f"| {script} | {step_ms:.1f} | {predicted['step_ms']:.1f} | {time_error:+.1%} | {predicted['bound']} | "
        f"{peak_bytes / 2**30:.2f} | {memory_error:+.1%} |",
        flush=True,
    )
    return abs(memory_error) <= MAX_MEMORY_ERROR and (abs(time_error) <= MAX_TIME_ERROR or predicted["bound"] == "host")


def main(scripts):
    print("| Script | Measured ms | Predicted ms | Error | Bound | Measured GiB | Error |")
    met = []
    for script in scripts:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
            Path(folder, "starved.py").write_text(STARVED)
            met.append(compare(script, folder, *([] if script == "starved.py" else ["--dry"])))
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        run_plainly(sys.argv[2])
    else:
        sys.exit(main(sys.argv[1:] or [*DEFAULTS, "starved.py"]))
