"""Gather and quantise the targets of one CART node, and compute its value as a leaf.

The targets are quantised again in each node. Regression targets are scaled to the node's range, so that an outlier
elsewhere costs no precision. Classes that are absent from the node get no channel, and two classes need only one.

Each row has a fixed-point weight and, for each target, a weighted target and the channel to which it is added. If the
node has one target channel, they are also *packed* into a pair, as in `training.histogram_format`.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import broadcast_scalar, select_max, select_min, select_value, store_vector
from boscage.jit.structs import Floats, Floats2D, Indices, Int32s2D, Ints, Ints2D, Struct, allocate_aligned_zeros
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.numerics.rng import derive_seed
from boscage.training.cart.params import TargetMatrix
from boscage.training.tree_buffer import NOT_ONE_HOT, TreeBuffer, write_leaf

_MAX_TARGET_SUM = 2.0**61
_MAX_TARGET_SCALE = 1e300
_LEAF_SAMPLE_COUNTER = -4  # for `derive_seed`, distinct from those in `grower`


class NodeStatistics(Struct):
    """The targets and weights of all training rows, and those of the current node."""

    # The fields of `TargetMatrix`:
    values: Floats2D
    classes: Int32s2D
    class_offsets: Ints
    is_shift_invariant: bool  # whether the criterion allows a constant to be subtracted from `values`
    uses_hard_voting: bool  # whether a leaf outputs 1 for its majority class, instead of the class frequencies
    weights: Ints  # by row, in fixed point
    count_bits: int = 0  # of a packed pair, or 0 if the weights leave no room for a count
    # Set by `gather_node_targets`:
    n_rows: int = 0
    node_weights: Ints  # `quantize_node_targets` appends a vector of zeros
    node_classes: Int32s2D
    node_values: Floats2D
    total_weight: int = 0
    present_count: int = 0  # the length of `present_classes`
    present_classes: Ints
    class_totals: Ints  # by class: its weight in the node, which is 0 if it is absent
    class_channels: Ints  # by class; set by `quantize_node_targets`
    min_values: Floats  # by target
    max_values: Floats
    mean_values: Floats
    # Set by `quantize_node_targets`:
    is_packed: bool = False
    target_scale: float = 1.0  # converts a target's units to those of weighted target / weight
    first_target_sum: int = 0  # of `weighted_targets[0]`
    weighted_targets: Ints2D  # by target and row; a vector of zeros follows the first target's
    target_channels: Int32s2D  # by target and row
    packed_pairs: Ints


def create_node_statistics(
    n_rows: int, targets: TargetMatrix, is_shift_invariant: bool, uses_hard_voting: bool
) -> NodeStatistics:
    padded_length = n_rows + 4  # room for the vector of zeros
    return NodeStatistics(
        **targets._asdict(),
        is_shift_invariant=is_shift_invariant,
        uses_hard_voting=uses_hard_voting,
        weights=np.empty(n_rows, np.int64),
        present_classes=np.empty(targets.leaf_size + 1, np.int64),
        class_totals=np.zeros(targets.leaf_size, np.int64),
        class_channels=np.empty(targets.leaf_size, np.int64),
        min_values=np.empty(targets.n_targets),
        max_values=np.empty(targets.n_targets),
        mean_values=np.empty(targets.n_targets),
        node_weights=np.empty(padded_length, np.int64),
        node_classes=np.empty_like(targets.classes),
        node_values=np.empty_like(targets.values),
        weighted_targets=np.empty((targets.n_targets, padded_length), np.int64),
        target_channels=np.empty((targets.n_targets, padded_length), np.int32),
        packed_pairs=allocate_aligned_zeros(2 * n_rows, np.int64),
    )


@inline
def gather_node_targets(statistics: NodeStatistics, rows: Indices) -> bool:
    """Copy and summarise the weights and targets of `rows`. Return whether any target differs among them."""
    weights = statistics.node_weights
    present_classes = statistics.present_classes
    class_totals = statistics.class_totals
    statistics.n_rows = len(rows)
    total_weight = 0
    for index in range(len(rows)):  # each gather has a separate loop, so that many cache misses overlap
        weights[index] = load_unchecked(statistics.weights, rows[index])
        total_weight += weights[index]
    for index in range(statistics.present_count):
        store_unchecked(class_totals, load_unchecked(present_classes, index), 0)

    present_count = 0
    for target in range(len(statistics.classes)):
        classes = statistics.node_classes[target]
        all_classes = statistics.classes[target]
        for index in range(len(rows)):
            classes[index] = load_unchecked(all_classes, rows[index])
        if len(class_totals) == 2:  # sum in a register, since the general loop has a dependency chain through memory
            positive_weight = 0
            for index in range(len(rows)):
                positive_weight += weights[index] & -np.int64(classes[index])
            class_totals[0] = total_weight - positive_weight
            class_totals[1] = positive_weight
            present_classes[0] = positive_weight == total_weight  # class 1 if class 0 is absent
            present_classes[1] = 1
            present_count = 1 + (0 < positive_weight < total_weight)
            break
        for index in range(len(rows)):
            previous_total = load_unchecked(class_totals, classes[index])
            store_unchecked(present_classes, present_count, classes[index])
            store_unchecked(class_totals, classes[index], previous_total + weights[index])
            present_count += previous_total == 0

    values_differ = False
    for target in range(len(statistics.values)):
        values = statistics.node_values[target]
        all_values = statistics.values[target]
        min_value, max_value = np.inf, -np.inf
        weighted_sum = 0.0
        for index in range(len(rows)):
            value = load_unchecked(all_values, rows[index])
            values[index] = value
            min_value = select_min(min_value, value)
            max_value = select_max(max_value, value)
            weighted_sum += value * weights[index]
        statistics.min_values[target] = min_value
        statistics.max_values[target] = max_value
        statistics.mean_values[target] = min(max(weighted_sum / total_weight, min_value), max_value)
        values_differ |= min_value < max_value
    statistics.total_weight = total_weight
    statistics.present_count = present_count
    return values_differ or present_count > len(statistics.classes)


@inline
def quantize_node_targets(statistics: NodeStatistics) -> int:
    """Compute the fixed-point weighted targets of the gathered rows. Return the number of histogram channels."""
    n_targets = len(statistics.classes) + len(statistics.values)
    weights = statistics.node_weights
    n_rows = statistics.n_rows
    count_bits = statistics.count_bits
    target_channel_count = n_targets
    scale = 1.0
    explicit_class = 0
    if len(statistics.values):
        max_range = 0.0
        for target in range(n_targets):
            max_range = max(max_range, statistics.max_values[target] - get_target_origin(statistics, target))
        scale = min(_MAX_TARGET_SUM / statistics.total_weight / max_range, _MAX_TARGET_SCALE)
    elif statistics.present_count > 2:
        target_channel_count = statistics.present_count
        for index in range(target_channel_count):
            statistics.class_channels[statistics.present_classes[index]] = NEG_GRADIENT + index
    else:
        implicit_class = min(statistics.present_classes[0], statistics.present_classes[1])
        explicit_class = max(statistics.present_classes[0], statistics.present_classes[1])
        statistics.class_channels[implicit_class] = HESSIAN  # it has no target channel
        statistics.class_channels[explicit_class] = NEG_GRADIENT
    statistics.target_scale = scale
    statistics.is_packed = target_channel_count == 1 and count_bits > 0

    for target in range(n_targets):
        weighted_targets = statistics.weighted_targets[target]
        channels = statistics.target_channels[target]
        origin = get_target_origin(statistics, target)
        if len(statistics.values):
            values = statistics.node_values[target]
            for index in range(n_rows):
                weighted_targets[index] = int((values[index] - origin) * scale * weights[index])
                channels[index] = NEG_GRADIENT + target
        elif target_channel_count == 1:
            classes = statistics.node_classes[target]
            for index in range(n_rows):
                weighted_targets[index] = select_value(classes[index] == explicit_class, weights[index], 0)
                channels[index] = NEG_GRADIENT
        else:
            classes = statistics.node_classes[target]
            for index in range(n_rows):
                channel = load_unchecked(statistics.class_channels, classes[index])
                weighted_targets[index] = weights[index]
                channels[index] = channel

    weighted_targets = statistics.weighted_targets[0]
    store_vector(weights, n_rows, broadcast_scalar(0, 4))
    store_vector(weighted_targets, n_rows, broadcast_scalar(0, 4))
    first_target_sum = 0
    for index in range(n_rows):
        first_target_sum += load_unchecked(weighted_targets, index)
    statistics.first_target_sum = first_target_sum
    for index in range(n_rows if statistics.is_packed else 0):
        store_unchecked(statistics.packed_pairs, 2 * index, (weights[index] << count_bits) | 1)
        store_unchecked(statistics.packed_pairs, 2 * index + 1, weighted_targets[index])
    return NEG_GRADIENT + target_channel_count


@inline
def compute_noise_gain(statistics: NodeStatistics, is_squared_error: bool) -> float:
    """Return the expected gain of a split that is independent of the quantised targets."""
    weights = statistics.node_weights
    squared_weights = 0.0
    for index in range(statistics.n_rows):
        squared_weights += float(weights[index]) ** 2
    dispersion = 0.0
    for target in range(len(statistics.values)):
        mean = statistics.mean_values[target]
        variance = 0.0
        for index in range(statistics.n_rows):
            deviation = (statistics.node_values[target, index] - mean) * statistics.target_scale
            variance += deviation**2 / statistics.n_rows
        dispersion += variance if is_squared_error else variance / max(2 * mean * statistics.target_scale, 1.0)
    for class_index in statistics.present_classes[: statistics.present_count]:
        frequency = statistics.class_totals[class_index] / statistics.total_weight
        if is_squared_error:  # of two classes, only one has a channel
            dispersion += frequency * (1 - frequency) / (2 if statistics.present_count == 2 else 1)
        else:
            dispersion += (1 - frequency) / 2
    return dispersion * squared_weights / statistics.total_weight


@inline
def get_target_origin(statistics: NodeStatistics, target: int) -> float:
    """Return the value that is subtracted from the node's values of `target` before they are quantised."""
    return statistics.min_values[target] if statistics.is_shift_invariant else 0.0


@inline
def write_node_as_leaf(
    statistics: NodeStatistics, buffer: TreeBuffer, parent_child_offset: int, lower_bound: float, upper_bound: float
) -> None:
    """Append the gathered node to `buffer` as a leaf.

    The bounds apply to a regression value, or to the probability of the second of two classes.
    """
    class_totals = statistics.class_totals
    is_bounded = lower_bound > -np.inf or upper_bound < np.inf
    if (
        len(statistics.classes) == 1
        and not is_bounded
        and (statistics.present_count == 1 or statistics.uses_hard_voting)
    ):
        write_leaf(buffer, parent_child_offset, statistics.total_weight, _find_majority_class(statistics, 0))
        return

    leaf_values = buffer.values[write_leaf(buffer, parent_child_offset, statistics.total_weight, NOT_ONE_HOT)]
    for target in range(len(statistics.values)):
        leaf_values[target] = min(max(statistics.mean_values[target], lower_bound), upper_bound)
    for target in range(len(statistics.classes)):
        majority_class = _find_majority_class(statistics, target)
        for class_index in range(statistics.class_offsets[target], statistics.class_offsets[target + 1]):
            if statistics.uses_hard_voting:
                leaf_values[class_index] = class_index == majority_class
            else:
                leaf_values[class_index] = class_totals[class_index] / statistics.total_weight
    if is_bounded and len(statistics.classes):
        probability = min(max(class_totals[1] / statistics.total_weight, lower_bound), upper_bound)
        leaf_values[1] = probability > 0.5 if statistics.uses_hard_voting else probability
        leaf_values[0] = 1 - leaf_values[1]


@inline
def _find_majority_class(statistics: NodeStatistics, target: int) -> int:
    """Return the class of `target` with the largest weight in the node, and among equals the lowest."""
    class_totals = statistics.class_totals
    majority_class = statistics.class_offsets[target]
    for class_index in statistics.present_classes[: statistics.present_count]:
        is_larger = (class_totals[class_index], -class_index) > (class_totals[majority_class], -majority_class)
        if is_larger and statistics.class_offsets[target] <= class_index < statistics.class_offsets[target + 1]:
            majority_class = class_index
    return majority_class


@inline
def draw_leaf_sample(statistics: NodeStatistics, node_seed: int) -> float:
    """Return the first target of one of the gathered rows, drawn with probability proportional to its weight."""
    remaining_weight = 0
    if statistics.n_rows > 1:
        remaining_weight = derive_seed(node_seed, _LEAF_SAMPLE_COUNTER) % statistics.total_weight
    index = 0
    while remaining_weight >= statistics.node_weights[index]:
        remaining_weight -= statistics.node_weights[index]
        index += 1
    return statistics.node_values[0, index]
