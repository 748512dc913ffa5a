"""Vector instructions and threads, on x86-64 and Arm."""

from collections.abc import Sequence

from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import LATENT_DIMS, RELEASED_FEATURES, Problem, Variant, round_up
from tuner.families.family import SERVING_FEATURES, Family, Parameter
from tuner.families.limits import MAX_HEAD_DIM, oversized_head

_MAX_THREADS = 1024
_MAX_TILE_BYTES = 512 * 1024  # a tile should stay in the L2 cache
_LANES = {"avx512_bf16": 16, "avx512": 16, "avx2": 8, "sse2": 4, "neon": 4}
_VECTOR_REGISTERS = {"avx512_bf16": 32, "avx512": 32, "avx2": 16, "sse2": 16, "neon": 32}
_PARAMETERS = {
    "nthreads": Parameter(range(1, _MAX_THREADS + 1), _MAX_THREADS, compiled=False),
    "tile_q": Parameter(range(16, 513, 16), 128),
    "nbatch_fa": Parameter(range(16, 513, 16), 64),
    "tiles": Parameter((2, 4, 8), 4),
    "q_vectors": Parameter(range(1, 7), 2),
    "dot_bf16": Parameter((False, True), False),
}


class Cpu(Family):
    name = "cpu"
    path = shipped("kernels") / "cpu" / "attention.cpp"
    features = RELEASED_FEATURES | SERVING_FEATURES | {"dropout"}
    parameters = _PARAMETERS
    entry = "attention_cpu"
    widest_heads = LATENT_DIMS

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if device.vendor != "cpu":
            return "it runs only on a CPU"
        return oversized_head(problem, *self.widest_heads)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        if config["dot_bf16"] and (variant.dtype, device.arch) != ("bf16", "avx512_bf16"):
            return "dot_bf16 needs bf16 inputs and a CPU with AVX512-BF16"
        if reason := too_few_registers(config["tiles"], config["q_vectors"], device):
            return reason
        if (rows := config["q_vectors"] * _LANES[device.arch]) > config["tile_q"]:
            return f"q_vectors takes {rows} rows, more than tile_q"
        is_wide = max(variant.head_dim, variant.v_head_dim) > MAX_HEAD_DIM
        limit = 2 * _MAX_TILE_BYTES if is_wide else _MAX_TILE_BYTES
        if (size := _tile_bytes(variant, config)) > limit:
            return f"a tile takes {size} bytes, over the limit of {limit}"
        return None

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        return Plan((Launch(self.entry, min(config["nthreads"], device.multiprocessors)),))

    def settled(
        self, points: Sequence[Config], problem: Problem, variant: Variant, device: Device
    ) -> list[Config]:
        """Each has the first of the space's thread counts that takes in all of this CPU's."""
        counts = map(int, self.space.parameters["nthreads"])
        nthreads = min((n for n in counts if n >= device.multiprocessors), default=_MAX_THREADS)
        configs = super().settled(points, problem, variant, device)
        return [Config(config, nthreads=nthreads) for config in configs]


def too_few_registers(rows: int, vectors: int, device: Device) -> str | None:
    """For a tile of sums, the vectors that its rows share, and one broadcast value."""
    needed, available = (rows + 1) * vectors + 1, _VECTOR_REGISTERS[device.arch]
    if needed > available:
        return f"it needs {needed} vector registers, and {device.arch} has {available}"
    return None


def _tile_bytes(variant: Variant, config: Config) -> int:
    """The queries and outputs of a tile, and a block of keys and values, all in fp32."""
    width = round_up(variant.head_dim, 16) + round_up(variant.v_head_dim, 16)
    return 4 * width * (config["tile_q"] + config["nbatch_fa"])


FAMILY = Cpu()
