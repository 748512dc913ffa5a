"""Leela Chess Zero's 768x15x24h network with random weights, under three kinds of attention.

    python -m tuner --quick --workload lc0
    python examples/chess_network.py --batch 16 64 256

NPS is positions a second through the whole network. On a GPU each pass is one CUDA graph.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import tuner

SQUARES, WIDTH, HEADS, HEAD_DIM = 64, 768, 24, 32
INPUT_PLANES = 112

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def unfused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    scores = torch.add(bias, query @ key.mT, alpha=HEAD_DIM**-0.5)
    return scores.softmax(-1) @ value


ATTENTIONS: dict[str, Attend] = {
    "unfused": unfused,
    "pytorch": functional.scaled_dot_product_attention,
    "tuner": functools.partial(tuner.attention, kernel="own"),
}


class Layer(nn.Module):
    def __init__(self, shared_bias: nn.Linear) -> None:
        super().__init__()
        self.bias_generator = nn.Sequential(
            *(nn.Linear(WIDTH, 32, bias=False), nn.Flatten()),
            *(nn.Linear(SQUARES * 32, 256), nn.SiLU(), nn.LayerNorm(256)),
            *(nn.Linear(256, HEADS * 256), nn.SiLU(), nn.LayerNorm(HEADS * 256)),
            *(nn.Unflatten(1, (HEADS, 256)), shared_bias, nn.Unflatten(2, (SQUARES, SQUARES))),
        )
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.output = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Mish(), nn.Linear(1024, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, squares: Tensor, attend: Attend) -> Tensor:
        query, key, value = (
            project(squares).unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)
            for project in self.projections
        )
        attended = attend(query, key, value, self.bias_generator(squares))
        squares = self.norms[0](squares + self.output(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](squares + self.feed_forward(squares))


class Network(nn.Module):
    def __init__(self, layers: int = 15) -> None:
        super().__init__()
        shared_bias = nn.Linear(256, SQUARES * SQUARES, bias=False)
        self.embedding = nn.Linear(INPUT_PLANES, WIDTH)
        self.layers = nn.ModuleList(Layer(shared_bias) for _ in range(layers))

    def forward(self, planes: Tensor, attend: Attend) -> Tensor:
        squares = self.embedding(planes)
        for layer in self.layers:
            squares = layer(squares, attend)
        return squares


def one_pass(network: Network, planes: Tensor, attend: Attend) -> Callable[[], object]:
    """A function that evaluates the positions and returns when they are done."""
    network(planes, attend)  # loads the kernel, which a capture cannot do
    if not planes.is_cuda:
        return lambda: network(planes, attend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(planes, attend)
    return lambda: (graph.replay(), torch.cuda.synchronize())


@torch.no_grad()
def measure(network: Network, batch: int, repeats: int) -> dict[str, list[float]]:
    """The seconds of each pass, for each attention. They take turns, so drift favours none."""
    planes = network.embedding.weight.new_empty(batch, SQUARES, INPUT_PLANES).normal_()
    passes = {name: one_pass(network, planes, attend) for name, attend in ATTENTIONS.items()}
    seconds: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(1 + repeats):
        for name, run in passes.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def statistics_line(name: str, batch: int, seconds: list[float]) -> str:
    mean_s, sdev_s = statistics.mean(seconds), statistics.stdev(seconds)
    rates = [batch / s for s in seconds]
    best, median, worst = max(rates), statistics.median(rates), min(rates)
    return (
        f"{name:>9} {batch:5} {batch / mean_s:9.0f} {1e3 * mean_s:9.3f} {1e3 * sdev_s:8.3f} "
        f"{sdev_s / mean_s:7.4f} {best:9.0f} {median:9.0f} {worst:9.0f}"
    )


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[1, 16, 64, 256] if on_gpu else [1, 4]
    )
    parser.add_argument("--layers", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=50 if on_gpu else 5)
    options = parser.parse_args(arguments)

    with torch.device("cuda" if on_gpu else "cpu"):
        network = Network(options.layers).to(torch.float16 if on_gpu else torch.float32)
    print("attention  size  mean nps   mean ms     sdev      cv   max nps    median   min nps")
    for batch in options.batch:
        for name, seconds in measure(network, batch, max(options.repeats, 2)).items():
            print(statistics_line(name, batch, seconds), flush=True)


if __name__ == "__main__":
    main()
