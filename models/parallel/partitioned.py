"""The base of all layers that are spread over a grid."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from .layout import Init, Layout
from .randomness import Place, in_backward_pass

if TYPE_CHECKING:
    from .grid import Grid


class PartitionedLayer(nn.Module):
    """Declares its parameters on the meta device; `Grid.shard` gives them memory and values.

    While `forward` runs, each parameter attribute is a plain tensor: this column's slice, whole along the rows.
    """

    # timm keeps some parameters, such as the class token, on the model itself.
    parameters_belong_to_parent = False

    def __init__(self, grid: "Grid") -> None:
        super().__init__()
        self.grid = grid
        self.columns = grid.column_axis
        self.layouts: dict[str, Layout] = {}
        self.inits: dict[str, Init] = {}
        self.identity: tuple[int, str] = (0, "")  # the seed and this layer's name, which key its random numbers
        self.saves_memory = False
        self._training_calls = 0

    def declare(self, name: str, layout: Layout, init: Init, dtype: torch.dtype | None = None) -> None:
        """Adds a parameter. One with a `dtype` of its own is frozen, and keeps that dtype."""
        self.layouts[name], self.inits[name] = layout, init
        outline = torch.empty(layout.stored_shape, dtype=dtype, device="meta")
        self.register_parameter(name, nn.Parameter(outline, requires_grad=dtype is None))

    def locate(self, batch: Tensor, step: int | None = None, first_sample: int | None = None) -> Place:
        """Fills in what the caller left out, by counting training calls and assuming equal shares."""
        if step is None:
            self._training_calls += self.training and not in_backward_pass()
            step = self._training_calls
        return Place(step, self.grid.batch_axis.index * len(batch) if first_sample is None else first_sample)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(parameter is not None and parameter.is_meta for parameter in self._parameters.values()):
            raise InputError(f"{type(self).__name__} has no weights yet: call grid.shard(model) after building it")
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # FSDP2 keeps the buffers of its first pass, and could not train with ones made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                return super().__call__(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which to multiply and send `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
