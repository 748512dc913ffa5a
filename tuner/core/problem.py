"""An attention problem, and the part of it that is compiled into a kernel."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

from tuner.core.dtypes import BOOL, DTYPES, FP32, DType
from tuner.core.errors import UsageError, unknown

CHOICES = {
    "dtype": tuple(DTYPES),
    "align": ("top_left", "bottom_right"),
    "mask": ("none", "bias", "bool"),
    "layout": ("blhd", "bhld"),
    "operation": ("forward", "backward"),  # the names in `tuner.operations`
}
SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len")
HEAD_DIMS = ("head_dim", "v_head_dim")
MAX_DROPOUT = 0.999  # kernels take 1 - p in fp32
MAX_SIZE = 2**30  # kernels add two lengths in 32 bits

# What release 0.1 knew. Its files, users' templates and exported C++ know no more, so these two
# never grow.
RELEASED_FIELDS = (
    *("batch", "heads", "q_len", "head_dim", "kv_heads", "kv_len", "v_head_dim", "dtype", "causal"),
    *("align", "mask", "mask_shape", "window_left", "window_right", "softcap", "layout"),
)
RELEASED_FEATURES = frozenset(
    {"dtype=fp16", "dtype=bf16", "dtype=fp32", "mask=bias", "mask=bool", "mask_shape", "softcap"}
    | {"causal", "window_left", "window_right", "align=bottom_right", "layout=bhld"}
)

_SAME: Any = None  # a default that follows another field


@dataclass(frozen=True)
class Variant:
    """What a binary is specialised for. Sizes, strides and the band are run-time arguments."""

    dtype: str
    head_dim: int  # a multiple of 8; other sizes are padded before the launch
    v_head_dim: int
    mask: str  # none, bias, bias_fp32 or bool
    softcap: bool
    operation: str = "forward"
    mask_gradient: bool = False
    sinks: bool = False
    dropout: bool = False

    @property
    def element(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def mask_element(self) -> DType | None:
        return {"none": None, "bias": self.element, "bias_fp32": FP32, "bool": BOOL}[self.mask]

    @property
    def element_bytes(self) -> int:
        return self.element.bytes

    @property
    def mask_bytes(self) -> int:
        return self.mask_element.bytes if self.mask_element else 0

    def problem(self, **sizes_and_band: Any) -> "Problem":
        """A problem that has this variant."""
        return Problem(
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
            dtype=self.dtype,
            mask=self.mask.removesuffix("_fp32"),
            softcap=12.0 if self.softcap else None,
            operation=self.operation,
            mask_gradient=self.mask_gradient,
            sinks=self.sinks,
            dropout=0.3 if self.dropout else 0.0,
            **sizes_and_band,
        )

    @property
    def macros(self) -> dict[str, str | int]:
        """What a template sees of it; kernels/common/args.h has the named values."""
        return {
            "DTYPE": f"DTYPE_{self.dtype.upper()}",
            "MASK": f"MASK_{self.mask.upper()}",
            "HEAD_DIM": self.head_dim,
            "V_HEAD_DIM": self.v_head_dim,
            "SOFTCAP": self.softcap,
            **({"MASK_GRADIENT": self.mask_gradient} if self.operation == "backward" else {}),
            # A user's template gets no macro that the release did not give it.
            **({"WITH_SINKS": 1} if self.sinks else {}),
            **({"WITH_DROPOUT": 1} if self.dropout else {}),
        }


@dataclass(frozen=True)
class Problem:
    """One shape of attention call. Equal problems share a lookup entry.

    A new field needs a default that means "as before". With any other value it is one of the
    problem's `features`, which every family, baseline and older entry refuses until it lists it.
    """

    batch: int
    heads: int
    q_len: int
    head_dim: int
    kv_heads: int = _SAME
    kv_len: int = _SAME
    v_head_dim: int = _SAME
    dtype: str = "fp16"
    causal: bool = False
    align: str = "top_left"
    mask: str = "none"
    mask_shape: str = "bhqk"
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    layout: str = field(default="blhd", compare=False)
    operation: str = "forward"
    mask_gradient: bool = False  # the backward pass also gives the bias's gradient
    deterministic: bool = False  # the backward pass may not add in whatever order is fastest
    sinks: bool = False
    dropout: float = 0.0  # the probability

    def __post_init__(self) -> None:
        settle = object.__setattr__
        for name, leader in _FOLLOWS.items():
            if getattr(self, name) is _SAME:
                settle(self, name, getattr(self, leader))
        self._validate()
        # A field that cannot matter takes its default, so that equal calls have equal keys.
        if self.q_len == self.kv_len or not self.banded:
            settle(self, "align", "top_left")
        if self.mask == "none":
            settle(self, "mask_shape", "bhqk")
        if self.operation == "forward" or self.mask != "bias":
            settle(self, "mask_gradient", False)
        if self.operation == "forward":
            settle(self, "deterministic", False)

    def _validate(self) -> None:
        for name in (*SIZES, *HEAD_DIMS):
            if not 1 <= (size := getattr(self, name)) <= MAX_SIZE:
                raise UsageError(f"{name} must be from 1 to {MAX_SIZE}, not {size}")
        if self.heads % self.kv_heads:
            raise UsageError(f"kv_heads {self.kv_heads} does not divide heads {self.heads}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if not _MASK_SHAPE.fullmatch(self.mask_shape):
            raise UsageError(
                f"mask_shape {self.mask_shape!r} must be bhqk with 1 for each broadcast "
                "dimension, such as b11k"
            )
        for name in ("window_left", "window_right"):
            if (reach := getattr(self, name)) is not None and reach < 0:
                raise UsageError(f"{name} {reach} is negative; leave it out for no bound")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise UsageError(f"softcap must be above 0, not {self.softcap}; leave it out for none")
        if not 0 <= self.dropout <= MAX_DROPOUT:
            raise UsageError(f"dropout must be from 0 to {MAX_DROPOUT}, not {self.dropout}")

    @property
    def element(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def features(self) -> frozenset[str]:
        """What a kernel must know of to serve it, such as "causal" and "mask=bias"."""
        return frozenset(
            f"{name}={value}" if name in CHOICES else name
            for name, value in self.stated().items()
            if name not in SIZES and name not in HEAD_DIMS
        )

    @property
    def banded(self) -> bool:
        return self.causal or self.window_left is not None or self.window_right is not None

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees key j if first <= j - i <= last. An open side is -q_len or kv_len."""
        diagonal = self.kv_len - self.q_len if self.align == "bottom_right" else 0
        right = 0 if self.causal else self.window_right
        first = -self.q_len if self.window_left is None else diagonal - self.window_left
        last = self.kv_len if right is None else diagonal + right
        return max(first, -self.q_len), min(last, self.kv_len)

    @property
    def mask_sizes(self) -> tuple[int, ...]:
        full = (self.batch, self.heads, self.q_len, self.kv_len)
        return tuple(1 if dim == "1" else n for dim, n in zip(self.mask_shape, full, strict=True))

    def variant(self, fp32_bias: bool = False) -> Variant:
        wider = fp32_bias and self.mask == "bias" and self.element is not FP32
        return Variant(
            self.dtype,
            round_up(self.head_dim, 8),
            round_up(self.v_head_dim, 8),
            "bias_fp32" if wider else self.mask,
            self.softcap is not None,
            self.operation,
            self.mask_gradient,
            self.sinks,
            self.dropout > 0,
        )

    def stated(self) -> dict[str, Any]:
        """The dtype and every field that is not at its default."""
        followed = {name: getattr(self, leader) for name, leader in _FOLLOWS.items()}
        defaults = {f.name: f.default for f in fields(self)} | followed | {"dtype": None}
        return {n: value for n, usual in defaults.items() if (value := getattr(self, n)) != usual}

    def as_shape(self) -> str:
        """The text that `--shape` takes."""
        return ",".join(f"{name}={value}".lower() for name, value in self.stated().items())

    def __str__(self) -> str:
        def pair(first: int, second: int) -> str:
            return str(first) if first == second else f"{first}/{second}"

        words = [
            f"b{self.batch} h{pair(self.heads, self.kv_heads)} q{self.q_len} k{self.kv_len}",
            f"d{pair(self.head_dim, self.v_head_dim)} {self.dtype}",
        ]
        if self.causal:
            words.append("causal")
        if (self.window_left, self.window_right) != (None, None):
            words.append(f"window({self.window_left},{self.window_right})")
        if self.align != "top_left":
            words.append(self.align)
        if self.mask != "none":
            words.append(self.mask + ("" if self.mask_shape == "bhqk" else f":{self.mask_shape}"))
        if self.softcap is not None:
            words.append(f"softcap{self.softcap:g}")
        for name, value in self.stated().items():
            if name not in RELEASED_FIELDS:
                plain = value if name in CHOICES else name if value is True else None
                words.append(plain or f"{name}={value}")
        return " ".join(words)


_FOLLOWS = {"kv_heads": "heads", "kv_len": "q_len", "v_head_dim": "head_dim"}
_MASK_SHAPE = re.compile("[b1][h1][q1][k1]")


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
