"""How much the client accepts from a server. Each limit is above what a real cluster sends."""

# The server takes bodies of 3 MiB, and its JSON spells some characters with six bytes.
MAX_EVENT_BYTES = 32 * 2**20

# One page or any other reply, as sent and after decompression.
MAX_PAGE_BYTES = 256 * 2**20

# Objects nested this deep always decode. Deeper ones do as far as Python's recursion limit
# allows, and past it fail alone with a DecodeError. Counting levels would slow every read.
MAX_DEPTH = 256

# A command's standard output and error together, which are held in memory.
MAX_OUTPUT_BYTES = 16 * 2**20

# One line of a container's log.
MAX_LINE_BYTES = 2**20

# An error's body is cut here, since some errors quote the whole object.
MAX_ERROR_BYTES = 8 * 2**20
