"""Others' timings of single operators. Each module reads one publisher's files."""

from collections.abc import Callable, Iterator
from pathlib import Path

from fit.observations import Observation, balance_gpus, runs_of
from fit.sources.operators import aiconfigurator, cudnn_frontend, deepbench, llmservingsim, neusight, pipeweave, vidur
from fit.sources.operators.timings import Timing
from kerbitat.record import Settings

_SETTINGS = Settings(cudnn_tf32=False)
_READER_OF_DATASET: dict[str, Callable[[Path], Iterator[Timing]]] = {
    "neusight": neusight.timings,
    "aiconfigurator": aiconfigurator.matmul_timings,
    "aiconfigurator attention": aiconfigurator.attention_timings,
    "pipeweave": pipeweave.timings,
    "vidur": vidur.timings,
    "llmservingsim": llmservingsim.timings,
    "cudnn-frontend": cudnn_frontend.timings,
}


def observations(data: Path) -> list[Observation]:
    folder = data / "public/operators"
    found = []
    for dataset, read in _READER_OF_DATASET.items():
        for timing in read(folder):
            if timing.time_us > 0:
                runs = runs_of([(call, 1) for call in timing.calls], timing.gpu, _SETTINGS)
                found.append(Observation(dataset, timing.gpu, runs, timing.time_us, weight=timing.weight))
    found += deepbench.observations(folder)
    balance_gpus(found)
    return found
