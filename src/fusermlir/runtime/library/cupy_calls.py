"""The library functions for CuPy, whose stream may be capturing a CUDA graph."""

from fusermlir.errors import FusionError
from fusermlir.runtime.arrays.cupy_arrays import capturing
from fusermlir.runtime.library.calls import Array, Calls

_latest: dict[int, Array] = {}  # for each GPU, the seed and stream that were last drawn


class CuPyCalls(Calls):
    def admit(self, function: str) -> None:
        """CuPy captures no cuBLAS call, and its sorts and uploads wait for the stream."""
        with capturing(self.device.id) as kept:
            if kept is not None and function != "rng_state":
                raise FusionError(
                    f"{function} is a call of CuPy's that cannot be captured in a CUDA graph:"
                    " run this fusion outside the capture"
                )

    def rng_state(self) -> list[Array]:
        """CuPy's generator would repeat itself in a graph, so each replay counts on the GPU."""
        with capturing(self.device.id) as kept:
            if kept is None:
                state = _latest[self.device.id] = self.random_integers(2)
            elif (state := _latest.get(self.device.id)) is None:
                raise FusionError(
                    "a seed cannot be drawn while a CUDA graph is captured:"
                    " call the fusion once before"
                )
            else:
                kept.append(state)
            stream = state[1:]
            self.xp.add(stream, 1, out=stream)
            return [state.copy()]
