"""What lookup files and run folders may hold, beyond the limits on all of users' files."""

from dataclasses import replace

from tuner.core.limits import FILE_BYTES

JSON_NESTING = replace(FILE_BYTES, most=100, unit="levels of nesting")
# A trial takes about 500 bytes, and a row of a manifest about 450.
LOG_BYTES = replace(FILE_BYTES, most=4 * 2**30)
RECORD_BYTES = replace(FILE_BYTES, most=64 * 2**20)  # of a manifest, and of one line of a log
# Ratios and squares of such times, tolerances and metrics stay finite.
SMALLEST_FIGURE, LARGEST_FIGURE = 1e-30, 1e30
