"""`QuantLinear`: a linear layer over packed weights."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from warpwave.layers.autocast import followed
from warpwave.quant import ops, reference, stored
from warpwave.quant.formats import gptq
from warpwave.quant.packed import Packed, pack
from warpwave.runtime import backends


class QuantLinear(nn.Linear):
    """`x @ W.T + bias`, where W stays packed. Make one with `from_gptq`.

    x is float16, bfloat16 or float32, with any leading axes. Gradients flow to x, and to the bias if it is unfrozen.
    It is an `nn.Linear` so that PEFT will put adapters on it, but `weight` is the packed codes.
    """

    qweight: Tensor
    pairs: Tensor
    order: Tensor | None
    groups: Tensor | None

    def __init__(self, packed: Packed, bias: Tensor | None = None, backend: str | None = None) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate the dense matrix.
        backends.check_name(backend)
        self.backend = backend
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        self._hold(packed)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int = 128,
        format: str = "gptq",
        backend: str | None = None,
    ) -> "QuantLinear":
        """From one layer's tensors in a GPTQ checkpoint, on their device. The layer keeps none of them.

        `format` is "gptq", whose `qzeros` hold each zero point less one, or "gptq_v2". A `group_size` of -1 is one
        group for each output. `backend` is "hopper", "portable" or "reference": run there, or raise.
        """
        backends.check_name(backend)
        source = gptq.read(qweight, qzeros, scales, g_idx, bias, bits=bits, group_size=group_size, format=format)
        return cls(pack(source), None if bias is None else bias.clone(memory_format=torch.contiguous_format), backend)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"x must be a tensor, not {type(input).__name__}")
        if torch._C._is_any_autocast_enabled():
            input = followed(input)
        return ops.multiply(input, self.bias, self.packed, self.backend)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as a new (out_features, in_features) tensor. In float32 they are exact."""
        return reference.dequantize(self.packed, dtype)

    @property
    def packed(self) -> Packed:
        held: Any = self._buffers  # Each attribute would cost a microsecond.
        return Packed(held["qweight"], held["pairs"], held["order"], held["groups"], self.packing)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.qweight

    def reset_parameters(self) -> None:
        """Quantised weights have no initial value to go back to."""

    def extra_repr(self) -> str:
        packing = self.packing
        size = min(packing.group_size, packing.inputs) or "uneven"
        return f"{super().extra_repr()}, bits={packing.bits}, group_size={size}, act_order={self.order is not None}"

    def get_extra_state(self) -> Tensor:
        return stored.header(self.packing)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has read it."""

    def _hold(self, packed: Packed) -> None:
        self.packing = packed.packing
        self.in_features, self.out_features = packed.packing.inputs, packed.packing.outputs
        for name, tensor in zip(stored.NAMES, packed[:4], strict=True):
            self.register_buffer(name, tensor)

    def _load_from_state_dict(self, state_dict: MutableMapping[str, Any], prefix: str, *rest: Any) -> None:
        """Take the stored bits, groups and order, whatever this layer's own are. A bad entry changes nothing."""
        errors = rest[-1]
        try:
            saved = stored.read(state_dict, prefix, self.packing)
        except ValueError as error:
            errors.append(str(error))
            return
        if saved is not None:
            words, pairs, order, groups = self._room_for(saved)
            self._hold(Packed(words, pairs, order, groups, saved.packing))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _room_for(self, saved: Packed) -> Iterator[Any]:
        for own, theirs in zip(self.packed[:4], saved[:4], strict=True):
            if theirs is None:
                yield None
            elif own is not None and own.shape == theirs.shape:
                yield own
            else:
                yield torch.empty(theirs.shape, dtype=torch.int32, device=self.qweight.device)
