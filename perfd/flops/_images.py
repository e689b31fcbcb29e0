"""The work that a batch's images are for a vision tower."""

from functools import lru_cache
from typing import Any, NamedTuple

from perfd._interrupts import reraise_interrupt
from perfd.flops._numbers import is_on_a_device, whole_numbers, widened
from perfd.flops._training import Pass
from perfd.flops._vision import Tower

_NOT_A_NUMBER = "for this model, images must be the number of images"


class ImageWork(NamedTuple):
    tokens: Any  # that they take in the language model
    flops: Any
    recompute_flops: Any


@lru_cache(maxsize=4096)
def _checked_sizes(grid: tuple[Any, ...], merge: int, window: int) -> tuple[int, int, int]:
    frames, height, width = whole_numbers("a grid", grid)
    return _sizes(frames, height, width, merge, window)


def _sizes(frames: Any, height: Any, width: Any, merge: int, window: int) -> tuple[Any, Any, Any]:
    """A grid's merged tokens, and its pairs of patches within frames and within windows."""

    def along(side: Any) -> Any:
        return side // window * window**2 + (side % window) ** 2

    patches = height * width
    return frames * patches // merge**2, frames * patches**2, frames * along(height) * along(width)


class ImageCosts:
    def __init__(self, tower: Tower, vision_pass: Pass) -> None:
        self._tower = tower
        self._rates = [
            (cost.parts.total(), cost.pair, cost.windowed_pair)
            for cost in (vision_pass.model, vision_pass.recomputed)
        ]

    def work(self, images: Any) -> ImageWork:
        units, pairs, windowed = self._count(images) if self._tower.positions else self._add(images)
        flops = [a * units + b * pairs + c * windowed for a, b, c in self._rates]
        return ImageWork(units * self._tower.tokens, *flops)

    def _count(self, images: Any) -> tuple[Any, ...]:
        if is_on_a_device(images):
            if images.numel() != 1:
                raise TypeError(_NOT_A_NUMBER)
            images = widened(images)
        elif type(images) is not int or images < 0:
            try:
                (images,) = whole_numbers("images", [images])
            except TypeError as error:
                reraise_interrupt(error)
                raise TypeError(_NOT_A_NUMBER) from None
        return images, images * self._tower.positions**2, 0

    def _add(self, grids: Any) -> tuple[Any, ...]:
        merge, window = self._tower.merge, self._tower.window
        try:
            if is_on_a_device(grids):
                frames, height, width = grids.long().unbind(-1)
                return tuple(
                    widened(each.sum()) for each in _sizes(frames, height, width, merge, window)
                )
            grids = grids.tolist() if hasattr(grids, "tolist") else grids
            sizes = [_checked_sizes(tuple(grid), merge, window) for grid in grids]
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise TypeError(
                "for this model, images must have a (t, h, w) grid of patches for each image, as "
                "in image_grid_thw"
            ) from None
        return tuple(map(sum, zip(*sizes, strict=True))) if sizes else (0, 0, 0)
