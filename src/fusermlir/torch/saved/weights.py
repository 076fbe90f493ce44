"""A model's tensors in a file. Each storage is there once, so tied weights stay tied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusermlir.errors import FusionError
from fusermlir.runtime.saved.archive import Reader, Writer
from fusermlir.torch.saved.values import constant_named, device_of_type


def write_weights(writer: Writer, weights: Sequence[Tensor]) -> None:
    numbers: dict[tuple[torch.device, int], int] = {}
    entries = writer.manifest["weights"] = []
    for weight in weights:
        if type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout is not torch.strided:
            raise FusionError("a file cannot hold a weight of a tensor subclass, or a sparse one")
        weight = weight.detach().resolve_conj().resolve_neg()
        storage = weight.untyped_storage()
        if (key := (weight.device, storage._cdata)) not in numbers:
            numbers[key] = len(numbers)
            raw = weight.new_empty(0, dtype=torch.uint8).set_(storage).cpu().numpy()
            writer.add(f"weights/{numbers[key]}", raw.data, compress=False)
        entries.append(
            {
                "storage": numbers[key],
                "device": weight.device.type,
                "dtype": str(weight.dtype).removeprefix("torch."),
                "offset": weight.storage_offset(),
                "shape": list(weight.shape),
                "strides": list(weight.stride()),
            }
        )


def read_weights(reader: Reader) -> list[Tensor]:
    @cache
    def storage(number: int, device: torch.device) -> Any:
        raw = torch.empty(reader.size_of(f"weights/{number}"), dtype=torch.uint8, device="cpu")
        reader.read_into(f"weights/{number}", raw.numpy().data)
        return raw.to(device).untyped_storage()

    def weight(entry: dict[str, Any]) -> Tensor:
        device = device_of_type(entry["device"])
        whole = torch.empty(0, dtype=constant_named(entry["dtype"]), device=device)
        whole.set_(storage(entry["storage"], device))
        try:
            return whole.as_strided(entry["shape"], entry["strides"], entry["offset"])
        except RuntimeError as error:  # it lies outside its storage
            raise ValueError(error) from None

    return list(map(weight, reader.manifest["weights"]))
