"""The masks and biases of a case: their values, and the forms in which the ops take them."""

import torch

MASK_LAYOUTS = ("contiguous", "transposed", "gaps", "expanded")


def mask_shape(case):
    sizes = {"b": case.batch, "h": case.heads, "q": case.len_q, "k": case.len_k}
    return [size if axis in case.mask_axes else 1 for axis, size in sizes.items()]


def _patches(values, side, shape):
    return values.repeat_interleave(side, 2).repeat_interleave(side, 3)[:, :, : shape[2], : shape[3]]


def draw_visible(case, normal):
    """Booleans. Unless the mask is "random", it has hidden, whole and partial squares, large and small."""
    shape = mask_shape(case)
    visible = normal(*shape) > -0.5
    if case.mask == "random":
        return visible
    for side, cut in ((64, 0.4), (128, 0.8)):
        draws = _patches(normal(*shape[:2], -(-shape[2] // side), -(-shape[3] // side)), side, shape)
        visible = (visible | (draws > cut)) & (draws > -cut)
    if shape[2] > 7:
        visible[:, :, 7] = False
    return visible


def draw_bias(case, normal):
    values = 2 * normal(*mask_shape(case))
    values[values < -3.5] = -torch.inf
    return values.to(torch.float32 if case.bias == "fp32" else case.torch_dtype)


def draw_qq_bias(case, normal):
    values = 2 * normal(case.qq_bias, case.qq_bias)
    return values.masked_fill(values < -1, -torch.inf)


def on_the_diagonal(qq_bias, len_q, len_k):
    """As a bias of all the scores."""
    side = min(len(qq_bias), len_q)
    among_queries = torch.nn.functional.pad(qq_bias[:side, :side], (0, len_q - side, 0, len_q - side))
    return torch.nn.functional.pad(among_queries, (len_k - len_q, 0))[None, None]


def laid_out(case, mask):
    """The same values with other strides."""
    if case.mask_layout == "transposed":
        return mask.mT.contiguous().mT
    if case.mask_layout == "gaps":
        return torch.nn.functional.pad(mask, (1, 2, 0, 1))[:, :, :-1, 1:-2]
    if case.mask_layout == "expanded":
        return mask.expand(case.batch, case.heads, case.len_q, case.len_k)
    return mask


def as_blocks(case, visible):
    """(block_mask, partial_blocks) for a mask of the kind "blocks"."""
    down, across = case.mask_block
    visible = visible.expand(-1, -1, case.len_q, case.len_k)
    padded = torch.nn.functional.pad(visible, (0, -case.len_k % across, 0, -case.len_q % down))
    blocks = padded.unflatten(3, (-1, across)).unflatten(2, (-1, down)).transpose(3, 4)
    table = blocks.flatten(4).all(-1).int()
    partial = blocks.flatten(4).any(-1) & (table == 0)
    table[partial] = torch.arange(2, 2 + int(partial.sum()), dtype=torch.int32, device=table.device)
    return table, blocks[partial]


def part_of(mask, sequences, len_q, len_k):
    """For some sequences' queries and keys in use."""
    return None if mask is None else (mask[sequences] if len(mask) > 1 else mask)[:, :, :len_q, :len_k]
