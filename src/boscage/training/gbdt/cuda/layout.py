"""The layouts of the int64 tables that the host and the device exchange. A float is stored as its bits."""

from boscage.numerics.fixed_point import NEG_GRADIENT
from boscage.training.gbdt.params import SKETCH_DIMENSIONS
from boscage.training.split_finder import BIN_SET_WORDS

MAX_BLOCK_THREADS = 256
MAX_CHANNELS = NEG_GRADIENT + SKETCH_DIMENSIONS
FEATURES_PER_WORD = 8  # the device stores each row's bins as consecutive bytes, and reads them as words
PARTITION_TILE_ROWS = 2048

# The feature table has a row for each non-constant feature. Its row index is the feature's *position* in a row's bins.
FEATURE_INDEX, BIN_COUNT, HISTOGRAM_OFFSET, IS_CATEGORICAL, MONOTONE_CONSTRAINT = range(FEATURE_WORDS := 5)

# The header of a batch.
(
    ENTRY_COUNT,
    FIRST_PAIR,  # the tree's first row of the gradient pairs
    HISTOGRAM_TILE_ROWS,
    COUNT_BITS,
    MIN_LEAF_ROWS,
    IS_CONSTRAINED,  # whether there is an L1 penalty or a monotone constraint
    L1,
    L2,
    HESSIAN_PER_THRESHOLD,
    CATEGORY_SMOOTHING,
    CATEGORY_GAIN_COST,
) = range(HEADER_WORDS := 11)

# An entry of a batch is a new node. Entry 2i is the smaller of two siblings, and entry 2i + 1 the larger. The root is
# paired with an empty entry. A node's rows are a range in one of two index buffers, by the parity of its depth.
(
    BUILD_METHOD,
    POOL_INDEX,
    ROW_BUFFER,
    ROW_START,
    ROW_COUNT,
    NEEDS_SEARCH,
    NODE_SEED,
    LOWER_BOUND,
    UPPER_BOUND,
    BEST_GAIN_KEY,  # written by the device
    # Even entries also describe how to partition the parent's rows.
    PARENT_ROW_START,
    PARENT_ROW_COUNT,
    LEFT_ROW_COUNT,
    LEFT_CURSOR,  # the rows written so far
    RIGHT_CURSOR,
    SPLIT_POSITION,  # `NONE` for the root, which is the left side of a split into sampled and unsampled rows
    SPLIT_BINS,
) = range(17)
FEATURE_MASK = SPLIT_BINS + BIN_SET_WORDS  # one bit for each position, up to the end of the entry

NOT_BUILT, FROM_ROWS, SUBTRACTION = range(3)

# A search result is the best gain key of an entry, and then the cumulative histogram of that key's feature.
RESULT_HISTOGRAM = 1

# A node of a finished tree. `NODE_POSITION` is that of its split's feature, or `NONE` in a leaf.
TREE_OUTPUT, TREE_COUNT_BITS = range(2)  # the header of its table; see `tree_kernels`
NODE_POSITION, NODE_LEFT, NODE_BINS = range(3)
NODE_VALUES = NODE_BINS + BIN_SET_WORDS  # one for each output of the tree, up to the end of the row
