"""The part of a model that lies beside its ViT, such as a decoder or a head of the user's own."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..parallel import Slot, saved_buffers, slots
from .contents import LazyTensor


def load_beside(model: nn.Module, backbone_prefix: str | None, tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Loads the tensors that fit by name and shape. Returns the names of those that the model still lacks."""
    places: dict[str, Slot | Tensor] = {slot.name: slot for slot in slots(model)} | saved_buffers(model)
    lacking = []
    for name, place in places.items():
        if backbone_prefix is not None and name.startswith(backbone_prefix):
            continue
        shape = place.layout.shape if isinstance(place, Slot) else tuple(place.shape)
        if name not in tensors or tensors[name].shape != shape:
            # Fixed positions for another image size are already those that the model should have.
            is_fixed = isinstance(place, Slot) and place.attribute == "pos_embed" and not place.parameter.requires_grad
            if name not in tensors or not is_fixed:
                lacking.append(name)
        elif isinstance(place, Slot):
            place.write(tensors[name].load())
        else:
            place.detach().copy_(tensors[name].load())
    return lacking
