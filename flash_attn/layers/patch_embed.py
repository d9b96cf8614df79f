"""The input layer of a vision transformer."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn


def _height_and_width(name: str, size: int | Sequence[int]) -> tuple[int, ...]:
    pair = (size, size) if isinstance(size, int) else tuple(size)
    if len(pair) != 2 or min(pair) < 1:
        raise RuntimeError(f"{name} is {size}; it must be one positive number or two")
    return pair


class PatchEmbed(nn.Module):
    """Projects each patch of (batch, in_chans, height, width) images, with a linear layer in place of a convolution.

    The result is (batch, patches, embed_dim), or without `flatten` (batch, rows, columns, embed_dim). `fused_bias_fc`
    changes nothing: nn.Linear already fuses its bias.
    """

    def __init__(
        self,
        img_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        bias: bool = True,
        fused_bias_fc: bool = False,
    ) -> None:
        super().__init__()
        self.img_size = height, width = _height_and_width("img_size", img_size)
        self.patch_size = patch_height, patch_width = _height_and_width("patch_size", patch_size)
        if height % patch_height or width % patch_width:
            raise RuntimeError(f"patch_size is {patch_size}; it must divide img_size, {img_size}")
        self.grid_size = rows, columns = height // patch_height, width // patch_width
        self.in_chans, self.num_patches, self.flatten = in_chans, rows * columns, flatten
        self.proj = nn.Linear(in_chans * patch_height * patch_width, embed_dim, bias)
        self.norm = (norm_layer or nn.Identity)(embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (image := (self.in_chans, *self.img_size)):
            raise RuntimeError(f"x has shape {tuple(x.shape)}; it must be a batch of images of shape {image}")
        grid = x.unflatten(3, (-1, self.patch_size[1])).unflatten(2, (-1, self.patch_size[0]))
        tokens = self.proj(grid.permute(0, 2, 4, 1, 3, 5).flatten(3))
        return self.norm(tokens.flatten(1, 2) if self.flatten else tokens)
