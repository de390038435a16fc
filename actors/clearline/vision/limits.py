"""The largest input that is read, and the most that is reported of it."""

MAX_IMAGE_BYTES = 64 << 20
MAX_IMAGE_PIXELS = 50_000_000
MAX_IMAGE_SIDE = 16_384
MAX_RESULT_ITEMS = 1_000
