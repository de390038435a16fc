"""The largest input that is read, and the most that is reported of it."""

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp")  # looked for in a folder
MAX_IMAGE_BYTES = 64 << 20
MAX_IMAGE_PIXELS = 50_000_000
MAX_IMAGE_SIDE = 16_384
MAX_RESULT_ITEMS = 1_000
