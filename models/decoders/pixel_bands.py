"""How the ranks that share a sample split its pixels."""

from dataclasses import dataclass

from torch import Tensor

from ..parallel import Axis


@dataclass(frozen=True)
class PixelBands:
    """Bands of whole patches along an image's height, or a volume's frames. A row's columns split its band."""

    rows: Axis
    columns: Axis
    patches: int  # along that side
    patch_length: int

    @classmethod
    def whole(cls, length: int) -> "PixelBands":
        """Returns the one band of a rank that has all of the pixels."""
        return cls(Axis(), Axis(), 1, length)

    @property
    def own_patches(self) -> range:
        of_row = self.rows.span(self.patches)
        of_column = self.columns.span(len(of_row))
        return range(of_row.start + of_column.start, of_row.start + of_column.stop)

    def own(self, values: Tensor, dim: int, first_patch: int = 0) -> Tensor:
        """Returns this rank's band of `values`, which start at `first_patch` along `dim`."""
        own = self.own_patches
        return values.narrow(dim, (own.start - first_patch) * self.patch_length, len(own) * self.patch_length)

    def all_reduce(self, of_band: Tensor) -> Tensor:
        """Returns the sum over all bands."""
        return self.rows.all_reduce(self.columns.all_reduce_output(of_band))

    def all_gather(self, of_band: Tensor, dim: int) -> Tensor:
        """Joins all bands along `dim`."""
        by_patch = of_band.unflatten(dim, (len(self.own_patches), self.patch_length))
        # Every column computes the same from the result, so this all-gather's backward pass is a slice.
        of_row = self.columns.all_gather_output(by_patch.movedim(dim, -1), len(self.rows.span(self.patches)))
        return self.rows.all_gather(of_row.movedim(-1, dim), self.patches, dim=dim).flatten(dim, dim + 1)
