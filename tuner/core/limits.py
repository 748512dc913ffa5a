"""The most that users' files may hold. The table in docs/formats.md states the same figures."""

from dataclasses import dataclass

from tuner.core.errors import UsageError

_MIB = 2**20


@dataclass(frozen=True)
class Limit:
    """An upper bound on something in a user's file. `mend` tells the user how to get under it."""

    most: int
    unit: str
    mend: str

    def check(self, amount: int, what: str) -> None:
        if amount > self.most:
            raise self.error(what)

    def error(self, what: str) -> UsageError:
        return UsageError(f"{what} is over the limit of {self.most:,} {self.unit}; {self.mend}")


_WRONG_FILE = "check that it is the right file"

# A lookup file of 100,000 entries has about 90 MB.
FILE_BYTES = Limit(256 * _MIB, "bytes", _WRONG_FILE)
# A trial takes about 500 bytes, and a row of a manifest about 450.
LOG_BYTES = Limit(4096 * _MIB, "bytes", _WRONG_FILE)
RECORD_BYTES = Limit(64 * _MIB, "bytes", _WRONG_FILE)  # of a manifest, and of one line of a log
JSON_NESTING = Limit(100, "levels of nesting", _WRONG_FILE)
# Ratios and squares of such times, tolerances and metrics stay finite.
SMALLEST_FIGURE, LARGEST_FIGURE = 1e-30, 1e30

WORKLOAD_BYTES = Limit(32 * _MIB, "bytes", _WRONG_FILE)
LINES = Limit(2**20, "lines", "give each shape one row, with a weight")
ROW_LENGTH = Limit(1_000_000, "characters", _WRONG_FILE)
TITLES = 10_000  # lines among which the header is sought
SHAPES = Limit(100_000, "different shapes", "keep those that are called most")
# A softcap must fit fp32, and weights are added up and multiplied by times.
CELL_NUMBER = 1e38

SPACE_BYTES = Limit(_MIB, "bytes", _WRONG_FILE)
NESTING = Limit(32, "levels of nesting", "a space needs only tables of plain lists")
STRING_LENGTH = Limit(100_000, "characters", "shorten it")
DIGITS = Limit(100, "digits", "write it as a string, in quotes")
PARAMETERS = Limit(1_000, "parameters", "leave out those that have one value")
VALUES = Limit(100_000, "values", "list fewer")
LISTED = Limit(1_000, "entries", "list fewer")
CONFIGS = Limit(1_000_000, "configs", "list fewer values, or add constraints")
CONFIG_VALUES = Limit(50_000_000, "values", "list fewer values or parameters")
STEPS = Limit(200_000_000, "steps", "list fewer values, or write fewer and shorter expressions")
PRUNING_STEPS = Limit(20_000_000, "steps", "put first the constraints that rule out the most")

EXPRESSION_DEPTH = Limit(200, "levels of nesting", "split it into several")
RESULT_DIGITS = Limit(1_500, "digits", "use smaller numbers")
RESULT_ITEMS = Limit(1_000, "items", "use a shorter one")

SOURCE_BYTES = Limit(64 * _MIB, "bytes", _WRONG_FILE)
COMPILER_LOG_CHARACTERS = 1_000_000  # that a trial keeps
COMMAND_LENGTH = Limit(2_000_000, "characters", "put the long part in a script")
PATTERN_LENGTH = Limit(2_000, "characters", "match only the text beside the number")
MATCH_SECONDS = 5  # of processor time, and one more for each million characters of output
